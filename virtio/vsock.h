/*
 * The socket device (virtio 1.2, section 5.10). The host opens every connection. The guest's own
 * dials are all refused, and the first of them says that it is ready to be connected to.
 */
#pragma once

#include "virtio/device.h"
#include "virtio/vsock_stream.h"

#define VSOCK_HOST_CID 2
#define VSOCK_GUEST_CID 3
#define VSOCK_FIRST_HOST_PORT (1U << 30)
#define VSOCK_STREAMS_MAX 2048
#define VSOCK_RESETS_MAX 2048

/* A connection for which the guest is owed a reset. */
struct vsock_reset {
    uint32_t host_port;
    uint32_t guest_port;
};

struct virtio_vsock {
    struct virtio_device device;
    bool guest_ready;

    uint32_t opened;    /* connections so far, from which host ports are made */
    unsigned slots;     /* streams from this one on are free, and cost no time or memory */
    unsigned next_slot; /* whose turn it is to send */
    struct vsock_stream streams[VSOCK_STREAMS_MAX];
    uint8_t *backlogs; /* untouched until a host falls behind */

    unsigned reset_count;
    struct vsock_reset resets[VSOCK_RESETS_MAX];
};

/* What a snapshot keeps of the device. Only the first `reset_count` resets are ever read. */
struct virtio_vsock_state {
    uint32_t opened; /* the guest may still remember those connections' ports */
    uint32_t reset_count;
    struct vsock_reset resets[VSOCK_RESETS_MAX];
};

/* `vsock` must be all zeros. */
MUST_CHECK int virtio_vsock_init(struct virtio_vsock *vsock, struct error *err);
void virtio_vsock_destroy(struct virtio_vsock *vsock);

/*
 * Takes a non-blocking stream socket, and joins it to a port of the guest. SIGPIPE must be
 * ignored. Returns the connection's host port, or 0, with the socket closed, if there are too many.
 */
uint32_t virtio_vsock_connect(struct virtio_vsock *vsock, int fd, uint32_t guest_port);

/* Notes edge-triggered epoll events on a connection's socket, unless the connection has gone. The
 * caller runs the device after these two. */
void virtio_vsock_notice(struct virtio_vsock *vsock, uint32_t host_port, uint32_t events);

/* A save leaves every connection as it is. A device that is restored from `state`, which may be
 * hostile, resets them all before it sends the guest anything else. */
void virtio_vsock_save(const struct virtio_vsock *vsock, struct virtio_vsock_state *state);
void virtio_vsock_restore(struct virtio_vsock *vsock, const struct virtio_vsock_state *state);

/* No connection is open and no packet is owed. */
bool virtio_vsock_is_idle(const struct virtio_vsock *vsock);
