/* The virtqueue over arbitrary memory, against a second reading of the rules in wide integers. */
#include <linux/virtio_ring.h>

#include "tests/fuzz/fuzz.h"
#include "virtio/queue.h"

/* Two regions that touch, which the input fills, and a large one that is never read. */
#define SMALL 256
#define LARGE_ADDRESS (4 * GIB)
#define LARGE (40 * MIB)

typedef unsigned __int128 wide;

static struct guest_memory memory = {
    .regions = {{{0}, SMALL}, {{SMALL}, SMALL}, {{LARGE_ADDRESS}, LARGE}}, .count = 3};

void fuzz_set_up(void)
{
    for (unsigned i = 0; i < memory.count; i++)
        memory.regions[i].host = calloc(memory.regions[i].size, 1);
}

static uint8_t *locate(wide address, wide size)
{
    for (unsigned i = 0; i < memory.count; i++) {
        wide start = memory.regions[i].start.value;
        wide end = start + memory.regions[i].size;

        if (address >= start && address < end && address + size <= end)
            return memory.regions[i].host + (address - start);
    }
    return NULL;
}

static bool is_legal_layout(const struct virtio_queue_layout *layout)
{
    wide size = layout->size;

    return __builtin_popcount(layout->size) == 1 && size <= VIRTIO_QUEUE_SIZE_MAX &&
           locate(layout->descriptors.value, 16 * size) && layout->descriptors.value % 16 == 0 &&
           locate(layout->available.value, 6 + 2 * size) && layout->available.value % 2 == 0 &&
           locate(layout->used.value, 6 + 8 * size) && layout->used.value % 4 == 0;
}

/* Returns how many parts the next chain has, or 0 if it is illegal. */
static unsigned expect_chain(const struct virtio_queue *queue, struct iovec *parts,
                             unsigned *readable)
{
    uint16_t index = queue->available->ring[queue->next & (queue->size - 1)];
    wide bytes = 0;

    *readable = 0;
    for (unsigned count = 1; count <= queue->size && count <= VIRTIO_CHAIN_PARTS_MAX; count++) {
        if (index >= queue->size)
            return 0;
        struct vring_desc part = queue->descriptors[index];
        parts[count - 1] = (struct iovec){locate(part.addr, part.len), part.len};
        bytes += part.len;
        if (!parts[count - 1].iov_base || bytes > VIRTIO_CHAIN_BYTES_MAX ||
            (part.flags & VRING_DESC_F_INDIRECT) ||
            (!(part.flags & VRING_DESC_F_WRITE) && ++*readable != count))
            return 0;
        if (!(part.flags & VRING_DESC_F_NEXT))
            return count;
        index = part.next;
    }
    return 0;
}

/* A range of a span reads as the same range of its parts laid end to end. */
static void check_span(struct virtio_span span, const struct iovec *parts, unsigned count,
                       size_t offset, size_t size)
{
    uint8_t flat[2 * SMALL];
    uint8_t got[UINT8_MAX];
    size_t total = 0;

    require(span.count == count && memcmp(span.parts, parts, count * sizeof(*parts)) == 0);
    for (unsigned i = 0; i < count; total += parts[i++].iov_len) {
        if (total < sizeof(flat))
            memcpy(flat + total, parts[i].iov_base, MIN(parts[i].iov_len, sizeof(flat) - total));
    }
    bool fits = size == 0 || offset + size <= total;
    require(span.size == total && virtio_span_read(span, offset, got, size) == fits);
    require(!fits || memcmp(got, flat + offset, size) == 0);
}

static bool serve(struct virtio_queue *queue, size_t offset, size_t size)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];
    struct virtio_chain chain;
    struct error err = {0};
    unsigned readable;
    unsigned count = expect_chain(queue, parts, &readable);

    require((virtio_queue_peek(queue, &chain, &err) == 0) == (count > 0));
    if (count == 0)
        return refused(&err, ERROR_GUEST_FAULT);
    check_span(chain.readable, parts, readable, offset, size);
    check_span(chain.writable, parts + readable, count - readable, offset, size);
    virtio_queue_complete(queue, &chain, size);
    require(queue->used->ring[(queue->next - 1) & (queue->size - 1)].id == chain.head);
    return true;
}

bool fuzz_one(struct input *input)
{
    struct virtio_queue_layout layout;
    struct virtio_queue queue;
    struct error err = {0};
    uint16_t next = take16(input);
    size_t offset = take8(input);
    size_t size = take8(input);

    take_copy(input, &layout, sizeof(layout));
    take_copy(input, memory.regions[0].host, SMALL);
    take_copy(input, memory.regions[1].host, SMALL);
    if (layout.used.value - LARGE_ADDRESS < LARGE)
        return false; /* it would carry over to the next input */
    require((virtio_queue_start(&queue, &memory, &layout, next, &err) == 0) ==
            is_legal_layout(&layout));
    if (err.code || virtio_queue_refresh(&queue, &err) < 0)
        return refused(&err, ERROR_GUEST_FAULT);
    for (unsigned served = 0; !virtio_queue_is_empty(&queue); served++) {
        require(served < layout.size);
        if (!serve(&queue, offset, size))
            return false;
    }
    virtio_queue_publish(&queue);
    require(queue.next == next || queue.used->idx == queue.next);
    return queue.next != next;
}

void fuzz_seed(void)
{
    const struct virtio_queue_layout layout = {8, {0}, {128}, {SMALL}};
    const struct vring_desc descriptors[8] = {
        {SMALL + 128, 5, VRING_DESC_F_NEXT, 1},
        {200, 30, VRING_DESC_F_NEXT, 2},
        {SMALL + 200, 56, VRING_DESC_F_WRITE, 0},
        {LARGE_ADDRESS, LARGE, VRING_DESC_F_NEXT, 4},
        {LARGE_ADDRESS, VIRTIO_CHAIN_BYTES_MAX - LARGE, VRING_DESC_F_WRITE, 0},
    };
    /* Flags, the index, and the ring. Two chains are offered, across the wrap. */
    const uint16_t available[] = {0, 1, 3, 0, 0, 0, 0, 0, 0, 0};

    seed_number(UINT16_MAX, 2);
    seed_number(2, 1);
    seed_number(20, 1);
    seed_bytes(&layout, sizeof(layout));
    seed_bytes(descriptors, sizeof(descriptors));
    seed_bytes(available, sizeof(available));
    seed_end();
}
