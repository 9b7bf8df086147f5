#include "vmm/monitor/dump.h"

#include <errno.h>
#include <unistd.h>

#include "vmm/base/sparse.h"

/* Copies the disk wherever its base has data or the guest has written. The overlay's holes are no
 * guide, since a write that the host has lost leaves one. */
static int dump_disk(struct virtio_block *disk, struct sparse_writer *writer)
{
    static uint8_t chunk[256 * KIB];

    for (uint64_t at = 0; at < disk->size; at += sizeof(chunk)) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        const off_t found = lseek(disk->base, (off_t)at, SEEK_DATA);

        if (found < 0 && errno != ENXIO)
            return -1;
        const uint64_t data = found < 0 ? disk->size : MIN((uint64_t)found, disk->size);
        at = virtio_block_next_written(disk, at, data - data % VIRTIO_BLOCK_SIZE);
        struct iovec part = {chunk, MIN(sizeof(chunk), disk->size - at)};
        if (virtio_block_read(disk, at, (struct virtio_span){&part, 1, part.iov_len}) < 0 ||
            sparse_write(writer, chunk, part.iov_len, at, SPARSE_PAGE) < 0)
            return -1;
    }
    return 0;
}

int dump_guest(struct machine *machine, int file, struct error *err)
{
    struct sparse_writer writer = {.fd = file};

    /* The regions of memory are one mapping, in order. */
    if (dump_disk(&machine->scratch, &writer) < 0 ||
        sparse_write(&writer, machine->memory.regions[0].host, machine->config->memory,
                     machine->config->disk, sparse_unit_for_mapping(&writer, TEMPLATE_GRAIN)) < 0)
        return fail_errno(err, "cannot write the snapshot");
    return 0;
}
