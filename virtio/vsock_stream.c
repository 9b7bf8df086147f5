#include "virtio/vsock_stream.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"

#define NO_RECEIVE VIRTIO_VSOCK_SHUTDOWN_RCV
#define NO_SEND VIRTIO_VSOCK_SHUTDOWN_SEND
#define CLOSED (NO_RECEIVE | NO_SEND)

_Static_assert(powerof2(VSOCK_CREDIT) && powerof2(VSOCK_SMALL_CREDIT),
               "wrapping byte counts index the backlog");

void vsock_stream_open(struct vsock_stream *stream, int fd, uint32_t host_port, uint32_t guest_port,
                       uint8_t *backlog, uint32_t credit)
{
    *stream = (struct vsock_stream){
        .state = VSOCK_WAITING,
        .fd = fd,
        .host_port = host_port,
        .guest_port = guest_port,
        .readable = true,
        .writable = true,
        .credit = credit,
        .backlog = backlog,
    };
}

void vsock_stream_close(struct vsock_stream *stream)
{
    if (stream->state != VSOCK_FREE)
        fd_close(&stream->fd);
    stream->state = VSOCK_FREE;
}

void vsock_stream_notice(struct vsock_stream *stream, uint32_t events)
{
    if (events & (EPOLLIN | EPOLLHUP | EPOLLERR))
        stream->readable = true;
    if (events & (EPOLLOUT | EPOLLHUP | EPOLLERR))
        stream->writable = true;
    if (events & EPOLLHUP)
        stream->hung_up = true;
}

static uint32_t backlog_size(const struct vsock_stream *stream)
{
    return stream->received - stream->forwarded;
}

/* Returns how many bytes are dealt with. Those for a host that no longer reads are dropped. */
static size_t forward(struct vsock_stream *stream, struct virtio_span bytes)
{
    size_t done = bytes.size;

    if (!(stream->host_shutdown & NO_RECEIVE)) {
        /* The same as writev(), by a call that the monitor's filter allows for its disk. */
        /* cppcheck-suppress invalidFunctionArg ; -1 is the current position */
        ssize_t count = pwritev2(stream->fd, bytes.parts, (int)bytes.count, -1, 0);

        if (count >= 0) {
            done = (size_t)count;
        } else if (errno == EAGAIN) {
            stream->writable = false;
            done = 0;
        } else {
            stream->host_shutdown |= NO_RECEIVE;
        }
    }
    stream->forwarded += (uint32_t)done;
    return done;
}

void vsock_stream_flush(struct vsock_stream *stream)
{
    if (stream->state != VSOCK_OPEN && stream->state != VSOCK_DRAINING)
        return;

    while (backlog_size(stream) > 0 && stream->writable) {
        size_t start = stream->forwarded % stream->credit;
        struct iovec run = {stream->backlog + start,
                            MIN(backlog_size(stream), stream->credit - start)};
        forward(stream, (struct virtio_span){&run, 1, run.iov_len});
    }
    bool drained = backlog_size(stream) == 0;
    if (stream->state == VSOCK_DRAINING && drained) {
        vsock_stream_close(stream);
        return;
    }
    uint32_t news = stream->guest_shutdown & ~stream->told_host & (drained ? CLOSED : NO_RECEIVE);
    if (news & NO_RECEIVE)
        shutdown(stream->fd, SHUT_RD);
    if (news & NO_SEND)
        shutdown(stream->fd, SHUT_WR);
    stream->told_host |= news;
}

static bool take_payload(struct vsock_stream *stream, struct virtio_span payload)
{
    if ((stream->guest_shutdown & NO_SEND) || payload.size > stream->credit - backlog_size(stream))
        return false;
    bool direct = backlog_size(stream) == 0 && stream->writable && payload.size > 0;
    size_t done = direct ? forward(stream, payload) : 0;

    stream->received += (uint32_t)done;
    while (done < payload.size) {
        size_t start = stream->received % stream->credit;
        size_t run = MIN(payload.size - done, stream->credit - start);

        virtio_span_read(payload, done, stream->backlog + start, run);
        stream->received += (uint32_t)run;
        done += run;
    }
    return true;
}

/* Returns whether the connection goes on. */
static bool take_packet(struct vsock_stream *stream, const struct virtio_vsock_hdr *header,
                        struct virtio_span payload)
{
    stream->guest_window = header->buf_alloc;
    stream->guest_consumed = header->fwd_cnt;
    if (stream->state == VSOCK_CONNECTING) {
        stream->state = VSOCK_OPEN;
        return header->op == VIRTIO_VSOCK_OP_RESPONSE;
    }
    switch (header->op) {
    case VIRTIO_VSOCK_OP_RW:
        return take_payload(stream, payload);
    case VIRTIO_VSOCK_OP_CREDIT_REQUEST:
        stream->credit_requested = true;
        return true;
    case VIRTIO_VSOCK_OP_CREDIT_UPDATE:
        return true;
    case VIRTIO_VSOCK_OP_SHUTDOWN:
        stream->guest_shutdown |= header->flags & CLOSED;
        return stream->guest_shutdown != CLOSED;
    default:
        return false;
    }
}

bool vsock_stream_receive(struct vsock_stream *stream, const struct virtio_vsock_hdr *header,
                          struct virtio_span payload)
{
    if (stream->state == VSOCK_CONNECTING || stream->state == VSOCK_OPEN) {
        if (take_packet(stream, header, payload))
            return false;
        stream->state = VSOCK_DRAINING;
        stream->guest_shutdown = CLOSED;
    }
    return true;
}

/* Section 5.10.6.3. A guest that claims more than was sent gets nothing. */
static uint32_t guest_credit(const struct vsock_stream *stream)
{
    uint32_t in_flight = stream->sent - stream->guest_consumed;

    return in_flight < stream->guest_window ? stream->guest_window - in_flight : 0;
}

static bool may_read(const struct vsock_stream *stream)
{
    return stream->readable && !(stream->host_shutdown & NO_SEND) &&
           !(stream->guest_shutdown & NO_RECEIVE) && guest_credit(stream) > 0;
}

/* A host that has hung up reads no more, but its last bytes are delivered before it is closed. */
static uint32_t host_shutdown(const struct vsock_stream *stream)
{
    if (!stream->hung_up || backlog_size(stream) > 0)
        return stream->host_shutdown;
    return stream->host_shutdown | NO_RECEIVE | (stream->guest_shutdown & NO_RECEIVE ? NO_SEND : 0);
}

/* Linux sends no further ahead than its own window, so the smaller of the two counts. */
static bool owes_credit(const struct vsock_stream *stream)
{
    return stream->credit_requested ||
           stream->forwarded - stream->reported > MIN(stream->credit, stream->guest_window) / 4;
}

bool vsock_stream_has_packet(const struct vsock_stream *stream)
{
    if (stream->state != VSOCK_OPEN)
        return stream->state == VSOCK_WAITING;
    return may_read(stream) || host_shutdown(stream) != stream->told_guest || owes_credit(stream);
}

static uint32_t read_host(struct vsock_stream *stream, struct virtio_span room)
{
    struct iovec parts[VIRTIO_CHAIN_PARTS_MAX];
    size_t most = MIN(guest_credit(stream), 64 * KIB);
    struct msghdr message = {
        .msg_iov = parts,
        .msg_iovlen = virtio_span_slice(room, 0, most, parts).count,
    };
    ssize_t count = recvmsg(stream->fd, &message, MSG_DONTWAIT);

    if (count < 0 && errno == EAGAIN)
        stream->readable = false;
    else if (count <= 0)
        stream->host_shutdown |= NO_SEND;
    return (uint32_t)MAX(count, 0);
}

bool vsock_stream_send(struct vsock_stream *stream, struct virtio_vsock_hdr *header,
                       struct virtio_span room)
{
    *header = (struct virtio_vsock_hdr){
        .src_port = stream->host_port,
        .dst_port = stream->guest_port,
        .len = stream->state == VSOCK_OPEN && may_read(stream) ? read_host(stream, room) : 0,
        .type = VIRTIO_VSOCK_TYPE_STREAM,
        .buf_alloc = stream->credit,
        .fwd_cnt = stream->forwarded,
    };
    if (stream->state == VSOCK_WAITING) {
        header->op = VIRTIO_VSOCK_OP_REQUEST;
        stream->state = VSOCK_CONNECTING;
    } else if (header->len > 0) {
        header->op = VIRTIO_VSOCK_OP_RW;
        stream->sent += header->len;
    } else if (host_shutdown(stream) != stream->told_guest) {
        header->op = VIRTIO_VSOCK_OP_SHUTDOWN;
        header->flags = stream->told_guest = host_shutdown(stream);
        /* Ports are not reused, so there is no need to wait for the guest's reset. */
        if (stream->told_guest == CLOSED)
            vsock_stream_close(stream);
    } else if (owes_credit(stream)) {
        header->op = VIRTIO_VSOCK_OP_CREDIT_UPDATE;
    } else {
        return false;
    }
    stream->reported = stream->forwarded;
    stream->credit_requested = false;
    return true;
}
