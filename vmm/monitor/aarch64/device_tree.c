#include "vmm/monitor/aarch64/device_tree.h"

#include <inttypes.h>
#include <libfdt.h>
#include <stdio.h>

#include "vmm/monitor/aarch64/gic.h"
#include "vmm/monitor/aarch64/layout.h"

#define GIC_HANDLE 1

/* The first and last of an interrupt's three cells */
#define SHARED 0
#define PRIVATE 1
#define RISING_EDGE 1
#define HIGH_LEVEL 4

struct writer {
    void *tree;
    int status; /* libfdt's first error */
};

static void check(struct writer *writer, int status)
{
    if (writer->status == 0)
        writer->status = status;
}

static void begin(struct writer *writer, const char *name)
{
    check(writer, fdt_begin_node(writer->tree, name));
}

static void begin_at(struct writer *writer, const char *kind, uint64_t address)
{
    char name[48];

    snprintf(name, sizeof(name), "%s@%" PRIx64, kind, address);
    begin(writer, name);
}

static void end(struct writer *writer)
{
    check(writer, fdt_end_node(writer->tree));
}

static void put_text(struct writer *writer, const char *name, const char *text)
{
    check(writer, fdt_property(writer->tree, name, text, (int)strlen(text) + 1));
}

static void put_flag(struct writer *writer, const char *name)
{
    check(writer, fdt_property(writer->tree, name, "", 0));
}

static void put_cells(struct writer *writer, const char *name, const uint32_t *cells, size_t count)
{
    void *value;

    check(writer,
          fdt_property_placeholder(writer->tree, name, (int)(count * sizeof(*cells)), &value));
    for (size_t i = 0; i < count && writer->status == 0; i++)
        fdt32_st((fdt32_t *)value + i, cells[i]);
}
#define PUT(writer, name, ...)                                                                     \
    put_cells(writer, name, (const uint32_t[]){__VA_ARGS__},                                       \
              ARRAY_LEN(((const uint32_t[]){__VA_ARGS__})))
/* An address or a size, as two cells. */
#define WIDE(number) (uint32_t)((uint64_t)(number) >> 32), (uint32_t)(number)

static void describe_boot(struct writer *writer, const struct monitor_config *config,
                          const struct guest_region *initramfs)
{
    begin(writer, "chosen");
    put_text(writer, "bootargs", config->command_line);
    if (initramfs->size > 0) {
        PUT(writer, "linux,initrd-start", WIDE(initramfs->start.value));
        PUT(writer, "linux,initrd-end", WIDE(initramfs->start.value + initramfs->size));
    }
    end(writer);

    begin_at(writer, "memory", RAM_ADDRESS);
    put_text(writer, "device_type", "memory");
    PUT(writer, "reg", WIDE(RAM_ADDRESS), WIDE(config->memory));
    end(writer);
}

static void describe_processors(struct writer *writer, unsigned cpus)
{
    begin(writer, "cpus");
    PUT(writer, "#address-cells", 1);
    PUT(writer, "#size-cells", 0);
    for (unsigned i = 0; i < cpus; i++) {
        begin_at(writer, "cpu", gic_affinity(i));
        put_text(writer, "device_type", "cpu");
        put_text(writer, "compatible", "arm,armv8");
        put_text(writer, "enable-method", "psci");
        PUT(writer, "reg", gic_affinity(i));
        end(writer);
    }
    end(writer);

    /* KVM answers these calls: they start the other vCPUs, and stop the machine. */
    begin(writer, "psci");
    put_text(writer, "compatible", "arm,psci-0.2");
    put_text(writer, "method", "hvc");
    end(writer);

    /* KVM's default lines for the secure, physical, virtual and hypervisor timers */
    begin(writer, "timer");
    put_text(writer, "compatible", "arm,armv8-timer");
    PUT(writer, "interrupts", PRIVATE, 13, HIGH_LEVEL, PRIVATE, 14, HIGH_LEVEL, PRIVATE, 11,
        HIGH_LEVEL, PRIVATE, 10, HIGH_LEVEL);
    put_flag(writer, "always-on");
    end(writer);
}

/* The serial port is not here: only the early console uses it, by the command line. */
static void describe_devices(struct writer *writer, unsigned cpus)
{
    begin_at(writer, "interrupt-controller", GIC_DISTRIBUTOR_ADDRESS);
    put_text(writer, "compatible", "arm,gic-v3");
    put_flag(writer, "interrupt-controller");
    PUT(writer, "#interrupt-cells", 3);
    PUT(writer, "#address-cells", 0);
    PUT(writer, "reg", WIDE(GIC_DISTRIBUTOR_ADDRESS), WIDE(GIC_DISTRIBUTOR_SIZE),
        WIDE(GIC_REDISTRIBUTORS_ADDRESS), WIDE(cpus * GIC_REDISTRIBUTOR_SIZE));
    PUT(writer, "phandle", GIC_HANDLE);
    end(writer);

    for (unsigned i = 0; i < DEVICE_COUNT; i++) {
        uint32_t address = DEVICE_ADDRESS + i * VIRTIO_MMIO_WINDOW;

        begin_at(writer, "virtio", address);
        put_text(writer, "compatible", "virtio,mmio");
        PUT(writer, "reg", WIDE(address), WIDE(VIRTIO_MMIO_WINDOW));
        PUT(writer, "interrupts", SHARED, i, RISING_EDGE);
        /* The monitor reads and writes the guest's memory through the same caches. */
        put_flag(writer, "dma-coherent");
        end(writer);
    }
}

int device_tree_write(void *tree, const struct monitor_config *config,
                      const struct guest_region *initramfs, struct error *err)
{
    struct writer writer = {tree, fdt_create(tree, DEVICE_TREE_SIZE_MAX)};

    check(&writer, fdt_finish_reservemap(tree));
    begin(&writer, "");
    put_text(&writer, "compatible", "linux,dummy-virt");
    put_text(&writer, "model", "mayfly");
    PUT(&writer, "#address-cells", 2);
    PUT(&writer, "#size-cells", 2);
    PUT(&writer, "interrupt-parent", GIC_HANDLE);
    describe_boot(&writer, config, initramfs);
    describe_processors(&writer, config->cpus);
    describe_devices(&writer, config->cpus);
    end(&writer);
    check(&writer, fdt_finish(tree));
    if (writer.status < 0)
        return fail(err, ERROR_INTERNAL, "cannot make the device tree: %s",
                    fdt_strerror(writer.status));
    return 0;
}
