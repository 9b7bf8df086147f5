/*
 * The block device for volumes. Every guest has it, empty, so that a clone of a template can be
 * given volumes after it has started. Its size never changes: the Nth volume that is attached
 * appears at N * VIRTIO_VOLUME_STRIDE, and a request for any other place is an I/O error.
 *
 * A flush completes only when the host's disk has the data. As for every block device (block.h),
 * a request that the host cannot carry out ends the VM.
 */
#pragma once

#include "virtio/block.h"

#define VIRTIO_VOLUMES_MAX 8
/* Twice the largest volume, so that a guest never merges requests for two of them. */
#define VIRTIO_VOLUME_STRIDE (2048 * GIB)

struct virtio_volumes {
    struct virtio_block block; /* it has no file of its own */
    unsigned count;
    unsigned awaited; /* requests wait until this many are attached */
    struct virtio_volume {
        int fd;
        bool read_only;
        uint64_t size;
        uint64_t written;   /* by this VM */
        uint64_t unflushed; /* of those bytes */
    } attached[VIRTIO_VOLUMES_MAX];
};

/* A guest that was saved with volumes mounted may use them at once, so it has some `awaited`. */
MUST_CHECK int virtio_volumes_init(struct virtio_volumes *volumes, unsigned awaited,
                                   struct error *err);
/* Keeps `fd`. Run the device afterwards. */
MUST_CHECK int virtio_volumes_attach(struct virtio_volumes *volumes, int fd, uint64_t size,
                                     bool read_only, struct error *err);
