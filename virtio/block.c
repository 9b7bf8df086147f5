#include "virtio/block.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/virtio_ids.h>
#include <string.h>
#include <sys/vfs.h>

#include "vmm/base/room.h"

#define SECTOR_SIZE 512
#define BLOCK_WORDS (VIRTIO_BLOCK_SIZE / sizeof(uint64_t))

static bool is_written(const struct virtio_block *block, uint64_t offset)
{
    uint64_t index = offset / VIRTIO_BLOCK_SIZE;

    return block->written && (block->written[index / 8] & (1U << (index % 8)));
}

uint64_t virtio_block_next_written(const struct virtio_block *block, uint64_t offset, uint64_t end)
{
    const uint64_t stride = 8 * VIRTIO_BLOCK_SIZE; /* a byte of the map */

    while (offset < end && !is_written(block, offset))
        offset += block->written[offset / stride] ? VIRTIO_BLOCK_SIZE : stride - offset % stride;
    return MIN(offset, end);
}

int virtio_block_transfer(int fd, bool writing, uint64_t offset, struct virtio_span data)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];

    for (size_t done = 0; done < data.size;) {
        const int count = (int)virtio_span_slice(data, done, SIZE_MAX, parts).count;
        const off_t at = (off_t)(offset + done);
        const ssize_t moved =
            writing ? pwritev2(fd, parts, count, at, 0) : preadv(fd, parts, count, at);

        if (moved == 0)
            errno = ENODATA;
        if (moved <= 0 && errno != EINTR)
            return -1;
        done += (size_t)MAX(moved, 0);
    }
    return 0;
}

/* The host also writes in the background, and drops what it fails to store. Waiting for a range
 * past the end of the file waits for nothing, but reports such a failure anywhere in the file. */
static int check_writeback(const struct virtio_block *block)
{
    if (block->overlay < 0)
        return 0;
    return sync_file_range(block->overlay, (off_t)block->size, 1, SYNC_FILE_RANGE_WAIT_BEFORE);
}

/* overlayfs and FUSE keep the data in another file, whose failures check_writeback() cannot see. */
static bool hides_failures(int fd)
{
    struct statfs info;

    return fstatfs(fd, &info) < 0 || info.f_type == OVERLAYFS_SUPER_MAGIC ||
           info.f_type == FUSE_SUPER_MAGIC;
}

/* Tells a block from the zeros or the older data that a lost write leaves. It need not resist the
 * guest, which could only hide damage to its own data. */
static uint32_t checksum(const uint64_t words[BLOCK_WORDS])
{
    uint64_t sum = 0;

    for (size_t i = 0; i < BLOCK_WORDS; i++)
        sum = ((sum ^ sum >> 32) + words[i]) * UINT64_C(0x9e3779b97f4a7c15);
    return (uint32_t)(sum >> 32);
}

/* virtio_block_transfer() for the overlay. Checksums are taken of a copy, since the guest can
 * change its memory meanwhile. Only one disk has an overlay, so one buffer is enough. */
static int transfer_overlay(struct virtio_block *block, bool writing, uint64_t offset,
                            struct virtio_span data)
{
    static uint64_t copy[64][BLOCK_WORDS];

    if (!block->checksums)
        return virtio_block_transfer(block->overlay, writing, offset, data);
    for (size_t done = 0; done < data.size; done += sizeof(copy)) {
        const size_t size = MIN(sizeof(copy), data.size - done);
        uint32_t *kept = &block->checksums[(offset + done) / VIRTIO_BLOCK_SIZE];

        if (writing)
            virtio_span_read(data, done, copy, size);
        if (virtio_block_transfer(block->overlay, writing, offset + done,
                                  (struct virtio_span){&(struct iovec){copy, size}, 1, size}) < 0)
            return -1;
        for (size_t i = 0; i < size / VIRTIO_BLOCK_SIZE; i++) {
            const uint32_t sum = checksum(copy[i]);

            if (!writing && sum != kept[i]) {
                errno = EIO;
                return -1;
            }
            kept[i] = sum;
        }
        if (!writing)
            virtio_span_write(data, done, copy, size);
    }
    return 0;
}

static int record_failure(struct virtio_block *block)
{
    block->failure = errno;
    return -1;
}

static int read_base(const struct virtio_block *block, uint64_t offset, struct virtio_span data)
{
    return block->read_base ? block->read_base(offset, data)
                            : virtio_block_transfer(block->base, false, offset, data);
}

int virtio_block_read(struct virtio_block *block, uint64_t offset, struct virtio_span data)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];

    for (size_t done = 0, run; done < data.size; done += run) {
        bool written = is_written(block, offset + done);

        run = VIRTIO_BLOCK_SIZE;
        while (done + run < data.size && is_written(block, offset + done + run) == written)
            run += VIRTIO_BLOCK_SIZE;
        const struct virtio_span slice = virtio_span_slice(data, done, run, parts);
        if ((written ? transfer_overlay(block, false, offset + done, slice)
                     : read_base(block, offset + done, slice)) < 0)
            return record_failure(block);
    }
    return check_writeback(block) < 0 ? record_failure(block) : 0;
}

/* Returns the size of those blocks that had not been written before. */
static uint64_t mark_written(struct virtio_block *block, uint64_t offset, size_t size)
{
    uint64_t added = 0;

    for (uint64_t at = offset; at < offset + size; at += VIRTIO_BLOCK_SIZE) {
        uint64_t index = at / VIRTIO_BLOCK_SIZE;

        added += is_written(block, at) ? 0 : VIRTIO_BLOCK_SIZE;
        block->written[index / 8] |= (uint8_t)(1U << (index % 8));
    }
    return added;
}

static int write_blocks(struct virtio_block *block, uint64_t offset, struct virtio_span data)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];

    for (size_t done = 0; done < data.size; done += ROOM_STEP) {
        const struct virtio_span step = virtio_span_slice(data, done, ROOM_STEP, parts);
        const uint64_t added = mark_written(block, offset + done, step.size);

        if ((added && room_check(block->overlay, block->held, added) < 0) ||
            transfer_overlay(block, true, offset + done, step) < 0)
            return record_failure(block);
        block->held += added;
    }
    return check_writeback(block) < 0 ? record_failure(block) : 0;
}

int virtio_block_check(const struct virtio_block *block, struct error *err)
{
    if (!block->failure)
        return 0;
    errno = block->failure;
    return fail(err, ERROR_DISK_FAILED, "the host could not read or write a disk");
}

static bool is_whole_blocks(const struct virtio_block *block, uint64_t sector, size_t size)
{
    return sector <= block->size / SECTOR_SIZE && size <= block->size - sector * SECTOR_SIZE &&
           (sector * SECTOR_SIZE) % VIRTIO_BLOCK_SIZE == 0 && size % VIRTIO_BLOCK_SIZE == 0;
}

/* Flush is not offered: nothing on this disk outlives the VM. */
static int serve(struct virtio_block *block, uint32_t type, uint64_t offset,
                 struct virtio_span data)
{
    if (type == VIRTIO_BLK_T_IN)
        return virtio_block_read(block, offset, data);
    return block->overlay < 0 ? VIRTIO_BLK_S_IOERR : write_blocks(block, offset, data);
}

static uint8_t take_request(struct virtio_block *block, virtio_block_server *server,
                            const struct virtio_blk_outhdr *request,
                            const struct virtio_chain *chain)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];
    const bool reading = request->type == VIRTIO_BLK_T_IN;
    const bool flushing =
        request->type == VIRTIO_BLK_T_FLUSH && block->device.features >> VIRTIO_BLK_F_FLUSH & 1;

    if (!reading && !flushing && request->type != VIRTIO_BLK_T_OUT)
        return VIRTIO_BLK_S_UNSUPP;
    struct virtio_span data =
        reading ? virtio_span_slice(chain->writable, 0, chain->writable.size - 1, parts)
                : virtio_span_slice(chain->readable, sizeof(*request), SIZE_MAX, parts);
    if (block->failure || !is_whole_blocks(block, request->sector, data.size))
        return VIRTIO_BLK_S_IOERR;
    const int status = server(block, request->type, request->sector * SECTOR_SIZE, data);
    if (status < 0)
        record_failure(block);
    return status < 0 ? VIRTIO_BLK_S_IOERR : (uint8_t)status;
}

int virtio_block_process(struct virtio_block *block, virtio_block_server *server, struct error *err)
{
    struct virtio_queue *queue = &block->device.queues[0];
    struct virtio_blk_outhdr request;
    struct virtio_chain chain;

    while (!virtio_queue_is_empty(queue)) {
        if (virtio_queue_peek(queue, &chain, err) < 0)
            return -1;
        if (!virtio_span_read(chain.readable, 0, &request, sizeof(request)) ||
            chain.writable.size == 0)
            return guest_fault(err, "a block request lacks its header or its status byte");
        uint8_t status = take_request(block, server, &request, &chain);
        if (virtio_block_check(block, err) < 0)
            return -1;
        virtio_span_write(chain.writable, chain.writable.size - 1, &status, 1);
        bool filled = status == VIRTIO_BLK_S_OK && request.type == VIRTIO_BLK_T_IN;
        virtio_queue_complete(queue, &chain, filled ? chain.writable.size : 1);
    }
    return 0;
}

static int process(struct virtio_device *device, struct error *err)
{
    return virtio_block_process(CONTAINER_OF(device, struct virtio_block, device), serve, err);
}

static const struct virtio_device_ops ops = {
    .id = VIRTIO_ID_BLOCK,
    .queue_count = 1,
    .process = process,
};

int virtio_block_init(struct virtio_block *block, uint64_t size, int base, int overlay,
                      struct error *err)
{
    *block = (struct virtio_block){
        .device.ops = &ops,
        .device.features = 1U << VIRTIO_BLK_F_SEG_MAX | 1U << VIRTIO_BLK_F_BLK_SIZE |
                           (overlay < 0 ? 1U << VIRTIO_BLK_F_RO : 0),
        .size = size - size % VIRTIO_BLOCK_SIZE,
        .base = base,
        .overlay = overlay,
    };
    const struct virtio_blk_config config = {
        .capacity = block->size / SECTOR_SIZE,
        .seg_max = VIRTIO_CHAIN_PARTS_MAX - 2, /* the header and the status take one each */
        .blk_size = VIRTIO_BLOCK_SIZE,
    };
    memcpy(block->device.config, &config, sizeof(block->device.config));

    if (overlay >= 0) {
        block->written = calloc(size / VIRTIO_BLOCK_SIZE / 8 + 1, 1);
        if (!block->written)
            return fail_errno(err, "cannot allocate a disk's block map");
    }
    if (overlay >= 0 && hides_failures(overlay)) {
        block->checksums = calloc(size / VIRTIO_BLOCK_SIZE + 1, sizeof(*block->checksums));
        if (!block->checksums)
            return fail_errno(err, "cannot allocate a disk's checksums");
    }
    return 0;
}

void virtio_block_destroy(struct virtio_block *block)
{
    free(TAKE(block->written));
    free(TAKE(block->checksums));
}
