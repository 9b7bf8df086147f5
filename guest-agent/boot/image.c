/* The image's disk: one SquashFS, or a table and a SquashFS for each layer (layer_table.h). */
#include <fcntl.h>
#include <linux/blkpg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/layer_table.h"

#define DISK "/dev/vda"
#define IMAGE "/image"
/* It is short, since all the layers' folders must fit in one page of mount options. */
#define LAYER_FOLDER "/layer%d"

static int mount_read_only(const char *source, const char *target, const char *type,
                           const char *options, struct error *err)
{
    if (mkdir(target, 0755) < 0 || mount(source, target, type, MS_RDONLY, options) < 0)
        return fail_errno(err, "cannot mount %s (%s)", source, type);
    return 0;
}

/* Layers are numbered from 1, as partitions are. */
static int mount_layer(int disk, int number, uint64_t start, uint64_t size, struct error *err)
{
    struct blkpg_partition partition = {
        .start = (long long)start, .length = (long long)size, .pno = number};
    struct blkpg_ioctl_arg add = {BLKPG_ADD_PARTITION, 0, sizeof(partition), &partition};
    char device[32];
    char folder[32];

    if (ioctl(disk, BLKPG, &add) < 0)
        return fail_errno(err, "cannot make a partition for the image's layer %d", number);
    snprintf(device, sizeof(device), DISK "%d", number);
    snprintf(folder, sizeof(folder), LAYER_FOLDER, number);
    return mount_read_only(device, folder, "squashfs", NULL, err);
}

static int mount_layers(int disk, const struct layer_table *table, struct buffer *folders,
                        struct error *err)
{
    uint64_t start = LAYER_BLOCK_SIZE;

    if (table->count < 2 || table->count > LAYERS_MAX)
        return fail(err, ERROR_BAD_IMAGE, "the image's table of layers is damaged");
    for (int i = 0; i < (int)table->count; start += table->sizes[i++]) {
        if (mount_layer(disk, i + 1, start, table->sizes[i], err) < 0)
            return -1;
    }
    for (int number = (int)table->count; number > 0; number--)
        buffer_printf(folders, LAYER_FOLDER "%s", number, number > 1 ? ":" : "");
    /* This overlay is only for looking at the image. The root's takes the layers themselves, since
     * the kernel stacks overlays only two deep, and container engines need the second. */
    SCOPED_FREE char *options = text_format("lowerdir=%s", folders->data);
    return mount_read_only("overlay", IMAGE, "overlay", options, err);
}

static int mount_disk(struct buffer *folders, struct error *err)
{
    SCOPED_FD int disk = open(DISK, O_RDONLY | O_CLOEXEC);
    struct layer_table table;

    /* Reading ahead would only fetch blocks that are never read through this descriptor. */
    if (disk < 0 || posix_fadvise(disk, 0, 0, POSIX_FADV_RANDOM) != 0 ||
        fd_read_at(disk, &table, sizeof(table), 0) < 0)
        return fail_errno(err, "cannot read " DISK);
    if (!memcmp(table.magic, LAYER_TABLE_MAGIC, sizeof(LAYER_TABLE_MAGIC)))
        return mount_layers(disk, &table, folders, err);
    buffer_printf(folders, IMAGE);
    return mount_read_only(DISK, IMAGE, "squashfs", NULL, err);
}

char *image_mount(struct error *err)
{
    SCOPED_BUFFER struct buffer folders = {0};

    return mount_disk(&folders, err) < 0 ? NULL : text_copy(folders.data);
}
