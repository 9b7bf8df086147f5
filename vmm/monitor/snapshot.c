#include "vmm/monitor/snapshot.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/arch.h"
#include "vmm/monitor/saved.h"

#define MAGIC UINT64_C(0x01796c6679616d00)

struct header {
    uint64_t magic;
    uint64_t memory;
    uint64_t disk;
    uint16_t cpus;
    /* A later release that has more devices can tell from these two where the rest is. */
    uint16_t device_count;
    uint32_t size; /* of this structure */
    struct virtio_mmio_state devices[DEVICE_COUNT];
    struct virtio_vsock_state vsock;
};
_Static_assert(sizeof(struct header) + ARCH_STATE_MAX <= SNAPSHOT_STATE_MAX, "the state fits");

ssize_t snapshot_capture(struct machine *machine, const uint8_t **state, struct error *err)
{
    static uint8_t buffer[SNAPSHOT_STATE_MAX];
    const struct monitor_config *config = machine->config;
    struct header header = {.magic = MAGIC,
                            .memory = config->memory,
                            .disk = config->disk,
                            .cpus = (uint16_t)config->cpus,
                            .device_count = DEVICE_COUNT,
                            .size = sizeof(header)};

    for (unsigned i = 0; i < DEVICE_COUNT; i++)
        virtio_mmio_save(&machine->devices[i].mmio, &header.devices[i]);
    virtio_vsock_save(&machine->vsock, &header.vsock);
    memcpy(buffer, &header, sizeof(header));
    *state = buffer;
    const ssize_t size = arch_save(machine, buffer + sizeof(header), err);
    return size < 0 ? -1 : (ssize_t)sizeof(header) + size;
}

int snapshot_save(struct machine *machine, int file, struct error *err)
{
    const uint8_t *state;
    const ssize_t size = snapshot_capture(machine, &state, err);

    if (size < 0)
        return -1;
    if (fd_write_at(file, state, (size_t)size, machine->config->disk + machine->config->memory) < 0)
        return fail_errno(err, "cannot write the template");
    return 0;
}

int snapshot_restore(struct machine *machine, struct error *err)
{
    const struct monitor_config *config = machine->config;
    const size_t resets = offsetof(struct header, vsock.resets);
    static struct header header;

    /* A template owes no resets, so its clones leave those pages untouched. */
    if (saved_read_state(config, &header, resets, 0, err) < 0 ||
        (header.vsock.reset_count &&
         saved_read_state(config, header.vsock.resets, sizeof(header.vsock.resets), resets, err) <
             0))
        return -1;
    if (header.magic != MAGIC || header.memory != config->memory || header.disk != config->disk ||
        header.cpus != config->cpus || header.device_count != DEVICE_COUNT ||
        header.size != sizeof(header))
        return fail_template(err);
    if (arch_restore(machine, sizeof(header), err) < 0)
        return -1;
    for (unsigned i = 0; i < DEVICE_COUNT; i++) {
        if (virtio_mmio_restore(&machine->devices[i].mmio, &header.devices[i], err) < 0)
            return -1;
    }
    virtio_vsock_restore(&machine->vsock, &header.vsock);
    return 0;
}
