#include "vmm/monitor/bus.h"

#include "vmm/monitor/arch.h"
#include "vmm/monitor/disks.h"

int bus_add_devices(struct machine *machine, struct error *err)
{
    if (disks_init(machine->config, &machine->root, &machine->scratch, err) < 0 ||
        virtio_volumes_init(&machine->volumes, machine->config->awaited_volumes, err) < 0 ||
        virtio_vsock_init(&machine->vsock, err) < 0)
        return -1;

    struct virtio_device *const devices[DEVICE_COUNT] = {
        [DEVICE_ROOT] = &machine->root.device,
        [DEVICE_SCRATCH] = &machine->scratch.device,
        [DEVICE_VSOCK] = &machine->vsock.device,
        [DEVICE_VOLUMES] = &machine->volumes.block.device,
    };
    for (unsigned i = 0; i < DEVICE_COUNT; i++) {
        pthread_mutex_init(&machine->devices[i].lock, NULL);
        machine->devices[i].mmio.device = devices[i];
        machine->devices[i].mmio.memory = &machine->memory;
    }
    return 0;
}

int bus_access(struct machine *machine, struct kvm_run *run, struct error *err)
{
    uint64_t index = (run->mmio.phys_addr - arch_device_base.value) / VIRTIO_MMIO_WINDOW;
    uint64_t offset = run->mmio.phys_addr % VIRTIO_MMIO_WINDOW;

    if (index >= DEVICE_COUNT)
        return 0;
    struct device *device = &machine->devices[index];

    pthread_mutex_lock(&device->lock);
    int status = run->mmio.is_write
                     ? virtio_mmio_write(&device->mmio, offset, run->mmio.data, run->mmio.len, err)
                     : virtio_mmio_read(&device->mmio, offset, run->mmio.data, run->mmio.len, err);
    pthread_mutex_unlock(&device->lock);
    if (status > 0)
        arch_interrupt(machine, (enum device_index)index);
    return status < 0 ? -1 : 1;
}

static int take_volume(struct machine *machine, struct events *events, struct error *err)
{
    struct device *device = &machine->devices[DEVICE_VOLUMES];

    pthread_mutex_lock(&device->lock);
    int status = disks_take_volume(events, &machine->volumes, err);
    if (status == 0)
        status = virtio_mmio_run(&device->mmio, err);
    pthread_mutex_unlock(&device->lock);
    if (status > 0)
        arch_interrupt(machine, DEVICE_VOLUMES);
    return MIN(status, 0);
}

int bus_feed_vsock(struct machine *machine, struct events *events, struct error *err)
{
    struct device *device = &machine->devices[DEVICE_VSOCK];

    pthread_mutex_lock(&device->lock);
    int status = events_feed_vsock(events, &machine->vsock, err);
    if (status == 0)
        status = virtio_mmio_run(&device->mmio, err);
    pthread_mutex_unlock(&device->lock);
    if (status > 0)
        arch_interrupt(machine, DEVICE_VSOCK);
    return status < 0 || events->volume < 0 ? MIN(status, 0) : take_volume(machine, events, err);
}

bool bus_guest_is_idle(struct machine *machine)
{
    struct device *device = &machine->devices[DEVICE_VSOCK];

    pthread_mutex_lock(&device->lock);
    bool idle = machine->vsock.guest_ready && virtio_vsock_is_idle(&machine->vsock);
    pthread_mutex_unlock(&device->lock);
    return idle;
}
