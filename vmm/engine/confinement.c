#include "vmm/engine/confinement.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/jail/jail.h"

/* Indexed by bit number in enum confinement_layer. */
static const char *const layer_names[] = {"apparmor", "selinux", "namespaces", "user", "seccomp"};

/* The first number of a field in a process's status, or -1. */
static long status_number(int process, const char *field)
{
    char status[8 * KIB];
    const char *line =
        fd_read_text(process, "status", status, sizeof(status)) > 0 ? strstr(status, field) : NULL;

    return line ? strtol(line + strlen(field), NULL, 10) : -1;
}

unsigned confinement_of_label(const char *label, bool selinux_enforces)
{
    if (!fnmatch("libvirt-* (enforce)", label, 0))
        return CONFINED_BY_APPARMOR;
    const bool svirt =
        !fnmatch("*:*:svirt_t:*", label, 0) || !fnmatch("*:*:svirt_tcg_t:*", label, 0);
    return svirt && selinux_enforces ? CONFINED_BY_SELINUX : 0;
}

static unsigned measure_label(int process, const char *file)
{
    char label[256] = "";
    char enforce[4] = "";

    fd_read_text(process, file, label, sizeof(label));
    fd_read_text(AT_FDCWD, "/sys/fs/selinux/enforce", enforce, sizeof(enforce));
    label[strcspn(label, "\n")] = '\0';
    return confinement_of_label(label, *enforce == '1');
}

/* Checks for QEMU's -sandbox option too, since a seccomp filter alone may just be inherited from a
 * container or from the daemon's service. */
static bool has_own_filter(int process)
{
    static const char option[] = "\0-sandbox\0on";
    char arguments[16 * KIB];
    const ssize_t size = fd_read_text(process, "cmdline", arguments, sizeof(arguments));

    return size > 0 && memmem(arguments, (size_t)size, option, sizeof(option) - 1) &&
           status_number(process, "\nSeccomp_filters:") > 0;
}

void confinement_measure(struct confinement *confinement, enum libvirt_driver driver, pid_t qemu)
{
    static const char *const names[] = {[LIBVIRT_SYSTEM] = "system",
                                        [LIBVIRT_SESSION] = "session",
                                        [LIBVIRT_EMBEDDED] = "embedded"};
    char path[32];

    snprintf(path, sizeof(path), "/proc/%d", qemu);
    SCOPED_FD int process = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    const long user = status_number(process, "\nUid:");

    confinement->driver = names[driver];
    confinement->layers =
        measure_label(process, "attr/current") | measure_label(process, "attr/apparmor/current");
    if (driver == LIBVIRT_EMBEDDED)
        confinement->layers |= CONFINED_BY_NAMESPACES;
    if (driver != LIBVIRT_SESSION && user > 0 && user != (long)geteuid())
        confinement->layers |= CONFINED_BY_USER;
    if (has_own_filter(process))
        confinement->layers |= CONFINED_BY_SECCOMP;
}

bool confinement_is_boundary(const struct confinement *confinement)
{
    return confinement->accelerated || confinement->layers & (CONFINED_APART | CONFINED_BY_USER);
}

int confinement_require(const struct confinement *confinement, unsigned jail, struct error *err)
{
    const unsigned missing = jail & ~confinement->jail;

    if (!missing)
        return 0;
    return fail(err, ERROR_WEAK_JAIL,
                "the policy's \"jail\" requires %s, which this engine's VMs do not have: use the "
                "kvm or qemu engine",
                jail_layer_names[__builtin_ctz(missing)]);
}

static json_object *names_of_bits(unsigned bits, const char *const *names, size_t count)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < count; i++) {
        if (bits & 1U << i)
            json_append_text(list, names[i]);
    }
    return list;
}

void confinement_report(const struct confinement *confinement, json_object *object)
{
    json_set(object, "jail", names_of_bits(confinement->jail, jail_layer_names, JAIL_LAYER_COUNT));
    if (!confinement->driver)
        return;
    json_object *layers = names_of_bits(confinement->layers, layer_names, ARRAY_LEN(layer_names));
    json_set_text(object, "accelerator", confinement->accelerated ? "kvm" : "tcg");
    json_set(object, "confinement", layers);
    json_set_text(object, "driver", confinement->driver);
    json_set_text(object, "domain", confinement->domain);
}

static const char *risk_note(const struct confinement *confinement)
{
    if (confinement->layers & CONFINED_APART)
        return confinement->accelerated ? "" : ". That is the only boundary";
    if (confinement->layers & CONFINED_BY_USER)
        return ". With no AppArmor or SELinux, a guest that takes QEMU over has the network, and "
               "libvirt's other VMs";
    return confinement->accelerated
               ? ". With no AppArmor or SELinux, a guest that takes QEMU over has all of its "
                 "user's "
                 "files"
               : ". That is no boundary: turn on AppArmor or SELinux in libvirt, or use "
                 "--connect qemu:///embed";
}

struct confinement_text confinement_describe(const struct confinement *confinement)
{
    struct confinement_text described;
    char layers[64] = "";
    size_t length = 0;

    for (size_t i = 0; i < ARRAY_LEN(layer_names); i++) {
        if (confinement->layers & 1U << i)
            length += (size_t)snprintf(layers + length, sizeof(layers) - length, "%s%s",
                                       length ? ", " : "", layer_names[i]);
    }
    snprintf(described.text, sizeof(described.text), "the %s driver, %s; confinement: %s%s",
             confinement->driver, confinement->accelerated ? "on KVM" : "emulated",
             length ? layers : "none", risk_note(confinement));
    return described;
}
