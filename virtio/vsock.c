#include "virtio/vsock.h"

#include <linux/virtio_ids.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    TO_GUEST,
    FROM_GUEST,
    EVENTS,
    QUEUE_COUNT
};

#define HEADER_SIZE sizeof(struct virtio_vsock_hdr)
#define BACKLOGS_SIZE (VSOCK_STREAMS_MAX * VSOCK_CREDIT)

/* A guest that floods us with bad packets, and offers no room for the answers, loses some. */
static void owe_reset(struct virtio_vsock *vsock, const struct virtio_vsock_hdr *header)
{
    if (header->op == VIRTIO_VSOCK_OP_RST || vsock->reset_count == VSOCK_RESETS_MAX)
        return;
    vsock->resets[vsock->reset_count].host_port = header->dst_port;
    vsock->resets[vsock->reset_count++].guest_port = header->src_port;
}

static void deliver(struct virtio_vsock *vsock, const struct virtio_vsock_hdr *header,
                    struct virtio_span payload)
{
    struct vsock_stream *stream = &vsock->streams[header->dst_port % VSOCK_STREAMS_MAX];

    if (header->src_cid != VSOCK_GUEST_CID || header->dst_cid != VSOCK_HOST_CID)
        return;
    if (header->op == VIRTIO_VSOCK_OP_REQUEST)
        vsock->guest_ready = true;
    if (header->type != VIRTIO_VSOCK_TYPE_STREAM || stream->host_port != header->dst_port ||
        stream->guest_port != header->src_port || vsock_stream_receive(stream, header, payload))
        owe_reset(vsock, header);
}

static int receive_all(struct virtio_vsock *vsock, struct error *err)
{
    struct virtio_queue *queue = &vsock->device.queues[FROM_GUEST];
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];
    struct virtio_vsock_hdr header;
    struct virtio_chain chain;

    while (!virtio_queue_is_empty(queue)) {
        if (virtio_queue_peek(queue, &chain, err) < 0)
            return -1;
        if (!virtio_span_read(chain.readable, 0, &header, HEADER_SIZE) ||
            header.len > chain.readable.size - HEADER_SIZE)
            return guest_fault(err, "a vsock packet is shorter than it says");
        deliver(vsock, &header, virtio_span_slice(chain.readable, HEADER_SIZE, header.len, parts));
        virtio_queue_complete(queue, &chain, 0);
    }
    return 0;
}

/* Streams take turns, a packet each, so that a busy one cannot starve the others. */
static struct vsock_stream *next_sender(struct virtio_vsock *vsock)
{
    for (unsigned tried = 0; vsock->guest_ready && tried < vsock->slots; tried++) {
        struct vsock_stream *stream = &vsock->streams[vsock->next_slot];

        if (++vsock->next_slot == vsock->slots)
            vsock->next_slot = 0;
        if (vsock_stream_has_packet(stream))
            return stream;
    }
    return NULL;
}

static struct virtio_vsock_hdr take_reset(struct virtio_vsock *vsock)
{
    vsock->reset_count--;
    return (struct virtio_vsock_hdr){
        .src_port = vsock->resets[vsock->reset_count].host_port,
        .dst_port = vsock->resets[vsock->reset_count].guest_port,
        .type = VIRTIO_VSOCK_TYPE_STREAM,
        .op = VIRTIO_VSOCK_OP_RST,
    };
}

static int send_all(struct virtio_vsock *vsock, struct error *err)
{
    struct virtio_queue *queue = &vsock->device.queues[TO_GUEST];
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];
    struct virtio_vsock_hdr header;
    struct virtio_chain chain;

    while (!virtio_queue_is_empty(queue)) {
        struct vsock_stream *stream = vsock->reset_count ? NULL : next_sender(vsock);

        if (!stream && !vsock->reset_count)
            break;
        if (virtio_queue_peek(queue, &chain, err) < 0)
            return -1;
        struct virtio_span room = virtio_span_slice(chain.writable, HEADER_SIZE, SIZE_MAX, parts);
        if (room.size == 0)
            return guest_fault(err, "a vsock receive buffer is too small");
        if (!stream)
            header = take_reset(vsock);
        else if (!vsock_stream_send(stream, &header, room))
            continue;
        header.src_cid = VSOCK_HOST_CID;
        header.dst_cid = VSOCK_GUEST_CID;
        virtio_span_write(chain.writable, 0, &header, HEADER_SIZE);
        virtio_queue_complete(queue, &chain, HEADER_SIZE + header.len);
    }
    return 0;
}

static void shrink_slots(struct virtio_vsock *vsock)
{
    while (vsock->slots > 0 && vsock->streams[vsock->slots - 1].state == VSOCK_FREE)
        vsock->slots--;
    if (vsock->next_slot >= vsock->slots)
        vsock->next_slot = 0;
}

static int process(struct virtio_device *device, struct error *err)
{
    struct virtio_vsock *vsock = CONTAINER_OF(device, struct virtio_vsock, device);

    if (receive_all(vsock, err) < 0)
        return -1;
    for (unsigned slot = 0; slot < vsock->slots; slot++)
        vsock_stream_flush(&vsock->streams[slot]);
    shrink_slots(vsock);
    return send_all(vsock, err);
}

/* Connections that the guest has not heard of outlive the resets with which its driver starts. */
static void reset(struct virtio_device *device)
{
    struct virtio_vsock *vsock = CONTAINER_OF(device, struct virtio_vsock, device);

    vsock->reset_count = 0;
    for (unsigned slot = 0; slot < vsock->slots; slot++) {
        if (vsock->streams[slot].state != VSOCK_WAITING)
            vsock_stream_close(&vsock->streams[slot]);
    }
}

static const struct virtio_device_ops ops = {
    .id = VIRTIO_ID_VSOCK,
    .queue_count = QUEUE_COUNT,
    .process = process,
    .reset = reset,
};

int virtio_vsock_init(struct virtio_vsock *vsock, struct error *err)
{
    const struct virtio_vsock_config config = {.guest_cid = VSOCK_GUEST_CID};
    void *backlogs = mmap(NULL, BACKLOGS_SIZE, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (backlogs == MAP_FAILED)
        return fail_errno(err, "cannot reserve vsock buffers");
    vsock->backlogs = backlogs;
    vsock->device.ops = &ops;
    memcpy(vsock->device.config, &config, sizeof(config));
    return 0;
}

void virtio_vsock_destroy(struct virtio_vsock *vsock)
{
    for (unsigned slot = 0; slot < vsock->slots; slot++)
        vsock_stream_close(&vsock->streams[slot]);
    if (vsock->backlogs)
        munmap(TAKE(vsock->backlogs), BACKLOGS_SIZE);
}

uint32_t virtio_vsock_connect(struct virtio_vsock *vsock, int fd, uint32_t guest_port)
{
    for (unsigned slot = 0; slot < VSOCK_STREAMS_MAX; slot++) {
        if (vsock->streams[slot].state != VSOCK_FREE)
            continue;
        /* The port names the slot, and comes round again only after 2^19 connections. */
        uint32_t port =
            VSOCK_FIRST_HOST_PORT + (vsock->opened++ * VSOCK_STREAMS_MAX) % VSOCK_FIRST_HOST_PORT;
        vsock_stream_open(&vsock->streams[slot], fd, port + slot, guest_port,
                          vsock->backlogs + slot * VSOCK_CREDIT,
                          slot < VSOCK_FULL_CREDIT_SLOTS ? VSOCK_CREDIT : VSOCK_SMALL_CREDIT);
        vsock->slots = MAX(vsock->slots, slot + 1);
        return port + slot;
    }
    close(fd);
    return 0;
}

void virtio_vsock_notice(struct virtio_vsock *vsock, uint32_t host_port, uint32_t events)
{
    struct vsock_stream *stream = &vsock->streams[host_port % VSOCK_STREAMS_MAX];

    if (stream->host_port == host_port)
        vsock_stream_notice(stream, events);
}

_Static_assert(VSOCK_RESETS_MAX >= VSOCK_STREAMS_MAX, "every connection can be reset");

void virtio_vsock_save(const struct virtio_vsock *vsock, struct virtio_vsock_state *state)
{
    *state = (struct virtio_vsock_state){.opened = vsock->opened};
    for (unsigned slot = 0; slot < vsock->slots; slot++) {
        const struct vsock_stream *stream = &vsock->streams[slot];

        if (stream->state == VSOCK_CONNECTING || stream->state == VSOCK_OPEN)
            state->resets[state->reset_count++] =
                (struct vsock_reset){stream->host_port, stream->guest_port};
    }
    for (unsigned i = 0; i < vsock->reset_count && state->reset_count < VSOCK_RESETS_MAX; i++)
        state->resets[state->reset_count++] = vsock->resets[i];
}

void virtio_vsock_restore(struct virtio_vsock *vsock, const struct virtio_vsock_state *state)
{
    vsock->guest_ready = true;
    vsock->opened = state->opened;
    vsock->reset_count = MIN(state->reset_count, VSOCK_RESETS_MAX);
    memcpy(vsock->resets, state->resets, vsock->reset_count * sizeof(*state->resets));
}

bool virtio_vsock_is_idle(const struct virtio_vsock *vsock)
{
    for (unsigned slot = 0; slot < vsock->slots; slot++) {
        if (vsock->streams[slot].state != VSOCK_FREE)
            return false;
    }
    return vsock->reset_count == 0;
}
