#include "vmm/engine/libvirt/xml.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/qemu.h"

/* A value to substitute for {name} in the XML template. */
struct placeholder {
    const char *name;
    const char *text;
    enum {
        TEXT,
        OPTION_VALUE, /* within one of QEMU's options, where a comma is written twice */
        MARKUP,       /* a constant of this file */
    } kind;
};

#define ARGUMENTS(option, value) "<qemu:arg value='" option "'/><qemu:arg value='" value "'/>"

/*
 * The console and the devices dial one socket, because libvirt gives QEMU access only to the paths
 * that it knows of. Of two -cpu options the later wins, and -machine options add up.
 */
/* clang-format off */
static const char template[] =
    "<domain type='{type}' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>"
      "<name>{name}</name>"
      "<uuid>{uuid}</uuid>"
      "<title>A sandbox of mayfly, process {supervisor}</title>"
      "<memory unit='MiB' dumpCore='off'>{memory}</memory>"
      "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>"
      "<vcpu>{cpus}</vcpu>"
      "<os>"
        "<type machine='{machine}'>hvm</type>"
        "<kernel>{folder}/" FOLDER_KERNEL "</kernel>"
        "<initrd>{folder}/" FOLDER_INITRAMFS "</initrd>"
        "<cmdline>{command line}</cmdline>"
      "</os>"
      "{features}"
      "<on_poweroff>destroy</on_poweroff><on_reboot>destroy</on_reboot><on_crash>destroy</on_crash>"
      "<devices>"
        "<controller type='usb' model='none'/>"
        "<memballoon model='none'/>"
        "<serial type='unix'><source mode='connect' path='{folder}/" FOLDER_SOCKET "'/></serial>"
      "</devices>"
      "<qemu:commandline>"
        ARGUMENTS("-machine", "{machine options}")
        ARGUMENTS("-cpu", "{cpu}")
        ARGUMENTS("-global", "virtio-mmio.force-legacy=false")
        ARGUMENTS("-chardev", "socket,id=root,path={folder in option}/" FOLDER_SOCKET)
        ARGUMENTS("-chardev", "socket,id=scratch,path={folder in option}/" FOLDER_SOCKET)
        ARGUMENTS("-chardev", "socket,id=vsock,path={folder in option}/" FOLDER_SOCKET)
        ARGUMENTS("-chardev", "socket,id=volumes,path={folder in option}/" FOLDER_SOCKET)
        ARGUMENTS("-device", "{first disk}")
        ARGUMENTS("-device", "{second disk}")
        ARGUMENTS("-device", "{third disk}")
        ARGUMENTS("-device", QEMU_VSOCK)
      "</qemu:commandline>"
    "</domain>";
/* clang-format on */

/* Limits QEMU's cache of translated code. The default is 1024 MiB. */
static const char translation_limit[] =
    "<features><tcg><tb-cache unit='MiB'>128</tb-cache></tcg></features>";

static int append_text(struct buffer *xml, const struct placeholder *placeholder, struct error *err)
{
    for (const char *at = placeholder->text; *at;) {
        uint32_t point;
        const size_t size = unicode_decode(at, strlen(at), &point);

        if (size == 0 || point < ' ' || point == 0xfffe || point == 0xffff)
            return fail(err, ERROR_BAD_USAGE,
                        "libvirt cannot be given '%s': it must be UTF-8, with no control character",
                        placeholder->text);
        if (placeholder->kind != MARKUP && strchr("<>&'\"", *at))
            buffer_printf(xml, "&#%d;", *at);
        else if (*at == ',' && placeholder->kind == OPTION_VALUE)
            buffer_append(xml, ",,", 2);
        else
            buffer_append(xml, at, size);
        at += size;
    }
    return 0;
}

/* `placeholders` must include every name that the template uses. */
static int fill(struct buffer *xml, const struct placeholder *placeholders, struct error *err)
{
    for (const char *at = template;;) {
        const char *open = strchrnul(at, '{');
        const struct placeholder *placeholder = placeholders;

        buffer_append(xml, at, (size_t)(open - at));
        if (!*open)
            return 0;
        const size_t length = strcspn(++open, "}");
        while (strlen(placeholder->name) != length || strncmp(placeholder->name, open, length) != 0)
            placeholder++;
        if (append_text(xml, placeholder, err) < 0)
            return -1;
        at = open + length + 1;
    }
}

/* Splits a -machine value into its type, which stays in `type`, and its options. Drops
 * memory-backend, since libvirt creates and names the memory itself. */
static void split_machine(char *type, struct buffer *options)
{
    char *rest = strchr(type, ',');

    if (rest)
        *rest++ = '\0';
    for (const char *option; (option = strsep(&rest, ","));) {
        if (strncmp(option, "memory-backend=", strlen("memory-backend=")) != 0)
            buffer_printf(options, "%s,", option);
    }
    buffer_printf(options, "usb=off");
}

int xml_describe_domain(struct buffer *xml, const char *name, const struct libvirt_request *request,
                        struct error *err)
{
    SCOPED_FREE char *machine = text_copy(arch_qemu.machine);
    SCOPED_BUFFER struct buffer options = {0};
    const struct folder_uuid uuid = folder_uuid(request->folder);
    char supervisor[16];
    char memory[24];
    char cpus[16];

    split_machine(machine, &options);
    snprintf(supervisor, sizeof(supervisor), "%d", request->supervisor);
    snprintf(memory, sizeof(memory), "%" PRIu64, request->memory / MIB);
    snprintf(cpus, sizeof(cpus), "%u", request->cpus);
    const struct placeholder placeholders[] = {
        {"type", request->accelerated ? "kvm" : "qemu", TEXT},
        {"name", name, TEXT},
        {"uuid", uuid.text, TEXT},
        {"features", request->accelerated ? "" : translation_limit, MARKUP},
        {"supervisor", supervisor, TEXT},
        {"memory", memory, TEXT},
        {"cpus", cpus, TEXT},
        {"machine", machine, TEXT},
        {"machine options", options.data, TEXT},
        {"cpu", request->accelerated ? arch_qemu.kvm_cpu : arch_qemu.cpu, TEXT},
        {"first disk", qemu_disk(0), TEXT},
        {"second disk", qemu_disk(1), TEXT},
        {"third disk", qemu_disk(2), TEXT},
        {"command line", request->command_line, TEXT},
        {"folder", request->folder, TEXT},
        {"folder in option", request->folder, OPTION_VALUE},
    };
    return fill(xml, placeholders, err);
}
