#include "vmm/monitor/disks.h"

#include "vmm/base/fd.h"
#include "vmm/monitor/saved.h"

int disks_init(const struct monitor_config *config, struct virtio_block *root,
               struct virtio_block *scratch, struct error *err)
{
    const bool in_template = config->mode == MONITOR_TEMPLATE || config->mode == MONITOR_CLONE;
    const int base = in_template ? MONITOR_FD_TEMPLATE : MONITOR_FD_SCRATCH;
    const int overlay = config->mode == MONITOR_CLONE ? MONITOR_FD_SCRATCH : base;

    if (virtio_block_init(root, config->root_size, MONITOR_FD_ROOT, -1, err) < 0 ||
        virtio_block_init(scratch, config->disk, base, overlay, err) < 0)
        return -1;
    if (saved_root.count)
        root->read_base = saved_read_root;
    if (config->has_snapshot)
        scratch->read_base = saved_read_disk;
    else if (config->can_save && saved_list_disk(base, config->disk) < 0)
        return fail_errno(err, "cannot find the scratch disk's blocks");
    return 0;
}

int disks_take_volume(struct events *events, struct virtio_volumes *volumes, struct error *err)
{
    if (events->volume < 0)
        return 0;
    return virtio_volumes_attach(volumes, fd_take(&events->volume),
                                 (events->volume_size & ~MONITOR_VOLUME_READ_ONLY) * MIB,
                                 events->volume_size & MONITOR_VOLUME_READ_ONLY, err);
}
