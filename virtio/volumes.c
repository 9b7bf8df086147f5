#include "virtio/volumes.h"

#include <linux/virtio_ids.h>
#include <unistd.h>

#include "vmm/base/room.h"

/* The guest waits for a flush, so none is left with more than this to write. */
#define UNFLUSHED_MAX (64 * MIB)

static int flush(struct virtio_volume *volume)
{
    if (volume->unflushed && fdatasync(volume->fd) < 0)
        return -1;
    volume->unflushed = 0;
    return 0;
}

static int write_volume(struct virtio_volume *volume, uint64_t offset, struct virtio_span data)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];

    for (size_t done = 0; done < data.size; done += ROOM_STEP) {
        const struct virtio_span step = virtio_span_slice(data, done, ROOM_STEP, parts);

        if (room_check(volume->fd, MIN(volume->written, volume->size), step.size) < 0 ||
            virtio_block_transfer(volume->fd, true, offset + done, step) < 0)
            return -1;
        volume->written += step.size;
        volume->unflushed += step.size;
    }
    return volume->unflushed < UNFLUSHED_MAX ? 0 : flush(volume);
}

static int serve(struct virtio_block *block, uint32_t type, uint64_t place, struct virtio_span data)
{
    struct virtio_volumes *volumes = CONTAINER_OF(block, struct virtio_volumes, block);
    const uint64_t offset = place % VIRTIO_VOLUME_STRIDE;
    int status = 0;

    if (type == VIRTIO_BLK_T_FLUSH) {
        for (unsigned i = 0; i < volumes->count && status == 0; i++)
            status = flush(&volumes->attached[i]);
        return status;
    }
    if (place / VIRTIO_VOLUME_STRIDE >= volumes->count)
        return VIRTIO_BLK_S_IOERR;
    struct virtio_volume *volume = &volumes->attached[place / VIRTIO_VOLUME_STRIDE];
    if (offset + data.size > volume->size || (type == VIRTIO_BLK_T_OUT && volume->read_only))
        return VIRTIO_BLK_S_IOERR;
    return type == VIRTIO_BLK_T_OUT ? write_volume(volume, offset, data)
                                    : virtio_block_transfer(volume->fd, false, offset, data);
}

static int process(struct virtio_device *device, struct error *err)
{
    struct virtio_volumes *volumes = CONTAINER_OF(device, struct virtio_volumes, block.device);

    return volumes->count < volumes->awaited ? 0
                                             : virtio_block_process(&volumes->block, serve, err);
}

int virtio_volumes_init(struct virtio_volumes *volumes, unsigned awaited, struct error *err)
{
    static const struct virtio_device_ops ops = {
        .id = VIRTIO_ID_BLOCK, .queue_count = 1, .process = process};

    *volumes = (struct virtio_volumes){.awaited = awaited};
    if (virtio_block_init(&volumes->block, VIRTIO_VOLUMES_MAX * VIRTIO_VOLUME_STRIDE, -1, -1, err) <
        0)
        return -1;
    volumes->block.device.ops = &ops;
    volumes->block.device.features &= ~(UINT64_C(1) << VIRTIO_BLK_F_RO);
    volumes->block.device.features |= UINT64_C(1) << VIRTIO_BLK_F_FLUSH;
    return 0;
}

int virtio_volumes_attach(struct virtio_volumes *volumes, int fd, uint64_t size, bool read_only,
                          struct error *err)
{
    if (volumes->count == VIRTIO_VOLUMES_MAX || size > VIRTIO_VOLUME_STRIDE / 2)
        return fail(err, ERROR_HOST_ERROR, "the monitor was given a volume that does not fit");
    volumes->attached[volumes->count++] =
        (struct virtio_volume){.fd = fd, .read_only = read_only, .size = size};
    return 0;
}
