/*
 * The block device (virtio 1.2, section 5.2). It moves bytes, and never interprets them.
 *
 * A request that the host cannot carry out is never completed, nor is any later one: the device
 * fails, which ends the VM. An I/O error would not do. A guest writes in the background, long after
 * write() has returned, so its programs would carry on, and read zeros where their data was.
 */
#pragma once

#include <linux/virtio_blk.h>

#include "virtio/device.h"

#define VIRTIO_BLOCK_SIZE 4096

struct virtio_block {
    struct virtio_device device;
    uint64_t size;
    int base;
    /* If not NULL, reads in the place of `base`. Fails with -1 and errno. */
    int (*read_base)(uint64_t offset, struct virtio_span data);
    int overlay;
    uint8_t *written;    /* a bit for each block; NULL if the disk is read-only */
    uint64_t held;       /* the size of those blocks */
    uint32_t *checksums; /* of those blocks; NULL if the file system reports lost writes */
    int failure;         /* the errno of the first host read or write that failed; otherwise 0 */
};

/*
 * A disk of `size` bytes that starts as `base`. Writes go to `overlay`, at the same offsets: -1
 * makes the disk read-only, and `base` itself makes it an ordinary file. Both are borrowed.
 */
MUST_CHECK int virtio_block_init(struct virtio_block *block, uint64_t size, int base, int overlay,
                                 struct error *err);
void virtio_block_destroy(struct virtio_block *block);

/* The offset of the first block from `offset` that the guest has written, or `end` if there is none
 * before it. Both are multiples of the block size, within the disk. */
uint64_t virtio_block_next_written(const struct virtio_block *block, uint64_t offset, uint64_t end);

/* Reads whole blocks within the disk, as the guest would see them. Fails with -1 and errno. */
MUST_CHECK int virtio_block_read(struct virtio_block *block, uint64_t offset,
                                 struct virtio_span data);
/* Fails with ERROR_DISK_FAILED if a host read or write ever has, and leaves its cause in errno. */
MUST_CHECK int virtio_block_check(const struct virtio_block *block, struct error *err);

/* The rest is shared with volumes.c. */

/* Carries out a read, write or flush of whole blocks within the disk. Returns a VIRTIO_BLK_S_
 * status, or -1 with errno if the host has failed. */
typedef int virtio_block_server(struct virtio_block *block, uint32_t type, uint64_t offset,
                                struct virtio_span data);
/* Checks each request in the queue, and has `server` carry it out. */
MUST_CHECK int virtio_block_process(struct virtio_block *block, virtio_block_server *server,
                                    struct error *err);
/* Moves all of `data`, however few bytes each call takes. Fails with -1 and errno. */
MUST_CHECK int virtio_block_transfer(int fd, bool writing, uint64_t offset,
                                     struct virtio_span data);
