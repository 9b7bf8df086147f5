/*
 * One vsock connection, joined to a stream socket on the host (virtio 1.2, section 5.10.6).
 *
 *   FREE -> WAITING -> CONNECTING -> OPEN -> DRAINING -> FREE
 *
 * WAITING: the request has not been sent. CONNECTING: it has. DRAINING: the guest has gone, and
 * its last bytes have yet to reach the host. Any illegal packet resets the connection. No wait here
 * has a deadline: the supervisor keeps the deadlines, and ends a VM that misses one.
 */
#pragma once

#include <linux/virtio_vsock.h>

#include "virtio/queue.h"

/* The most that the guest may send ahead of the host, and so the size of the backlog. */
#define VSOCK_CREDIT (128 * KIB)
/* A backlog's pages stay with the monitor once they are used. So only the streams in the first
 * slots get the full credit, and all the backlogs together are at most 60 MiB. */
#define VSOCK_FULL_CREDIT_SLOTS 256
#define VSOCK_SMALL_CREDIT (16 * KIB)

enum vsock_stream_state {
    VSOCK_FREE,
    VSOCK_WAITING,
    VSOCK_CONNECTING,
    VSOCK_OPEN,
    VSOCK_DRAINING,
};

struct vsock_stream {
    enum vsock_stream_state state;
    int fd;
    uint32_t host_port;
    uint32_t guest_port;

    /* Whether the socket is worth trying: set by events, cleared by EAGAIN. */
    bool readable;
    bool writable;
    bool hung_up;
    bool credit_requested;

    /* VIRTIO_VSOCK_SHUTDOWN_* bits: each side's, and those passed on to the other so far. */
    uint32_t host_shutdown;
    uint32_t guest_shutdown;
    uint32_t told_guest;
    uint32_t told_host;

    /* Byte counts, which wrap. Towards the guest: */
    uint32_t sent;
    uint32_t guest_consumed;
    uint32_t guest_window;
    /* Towards the host. The backlog holds those from `forwarded` to `received`. */
    uint32_t received;
    uint32_t forwarded;
    uint32_t reported;
    uint32_t credit;
    uint8_t *backlog;
};

/* Takes `fd`. `backlog` has `credit` bytes. */
void vsock_stream_open(struct vsock_stream *stream, int fd, uint32_t host_port, uint32_t guest_port,
                       uint8_t *backlog, uint32_t credit);
void vsock_stream_close(struct vsock_stream *stream);

/* Notes epoll events on the socket. */
void vsock_stream_notice(struct vsock_stream *stream, uint32_t events);

/* Acts on a packet from the guest. Returns true if the guest must be sent a reset. */
bool vsock_stream_receive(struct vsock_stream *stream, const struct virtio_vsock_hdr *header,
                          struct virtio_span payload);

/* Passes the backlog and the guest's shutdowns on to the host, as far as the socket allows. */
void vsock_stream_flush(struct vsock_stream *stream);

/* Whether vsock_stream_send() is worth calling. */
bool vsock_stream_has_packet(const struct vsock_stream *stream);
/* Makes the next packet for the guest, with its payload in `room`, which is not empty. The
 * header's context ids are left to the caller. Returns false if there is none after all. */
bool vsock_stream_send(struct vsock_stream *stream, struct virtio_vsock_hdr *header,
                       struct virtio_span room);
