#include "vmm/monitor/dump.h"

#include <errno.h>
#include <unistd.h>

#include "vmm/base/sparse.h"

/* Copies the disk wherever `layer`, one of its two files, may have data. */
static int dump_layer(struct virtio_block *disk, int layer, struct sparse_writer *writer)
{
    static uint8_t chunk[256 * KIB];

    for (uint64_t at = 0; at < disk->size;) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        off_t data = lseek(layer, (off_t)at, SEEK_DATA);

        if (data < 0)
            return errno == ENXIO ? 0 : -1;
        at = (uint64_t)data - (uint64_t)data % VIRTIO_BLOCK_SIZE;
        struct iovec part = {chunk, at < disk->size ? MIN(sizeof(chunk), disk->size - at) : 0};
        if (virtio_block_read(disk, at, (struct virtio_span){&part, 1, part.iov_len}) < 0 ||
            sparse_write(writer, chunk, part.iov_len, at, SPARSE_PAGE) < 0)
            return -1;
        at += sizeof(chunk);
    }
    return 0;
}

int dump_guest(struct machine *machine, int file, struct error *err)
{
    struct virtio_block *disk = &machine->scratch;
    struct sparse_writer writer = {.fd = file};

    /* The regions of memory are one mapping, in order. */
    if (dump_layer(disk, disk->base, &writer) < 0 ||
        (disk->overlay != disk->base && dump_layer(disk, disk->overlay, &writer) < 0) ||
        sparse_write(&writer, machine->memory.regions[0].host, machine->config->memory,
                     machine->config->disk, sparse_unit_for_mapping(&writer, TEMPLATE_GRAIN)) < 0)
        return fail_errno(err, "cannot write the snapshot");
    return 0;
}
