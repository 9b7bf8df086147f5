/* What the monitor waits for on the host's side, in every mode. */
#pragma once

#include <sys/epoll.h>

#include "virtio/vsock.h"

#define EVENTS_MAX 32

/* A vsock connection's tag is its host port, which is far above these. */
enum event_tag {
    EVENT_CONTROL,
    EVENT_KICK,
    EVENT_CONSOLE,
    EVENT_VHOST_USER, /* plus an enum device_index */
};

struct events {
    int epoll;
    struct epoll_event ready[EVENTS_MAX];
    int count;
    int save_to; /* the socket of a MONITOR_SAVE that is still pending; otherwise -1 */
    bool save_disk_only;
    int volume; /* the same for a MONITOR_VOLUME */
    uint32_t volume_size;
};

/* Starts by watching the control socket. */
MUST_CHECK int events_open(struct events *events, struct error *err);
MUST_CHECK int events_watch(struct events *events, int fd, enum event_tag tag, struct error *err);

/* Returns how many events came, which may be none. `timeout` is epoll's. */
MUST_CHECK int events_wait(struct events *events, int timeout, struct error *err);

/* Tells vsock of its sockets' events and the supervisor's requests, and passes over other events.
 * The caller holds the device, and runs it afterwards. Fails if the supervisor has gone. */
MUST_CHECK int events_feed_vsock(struct events *events, struct virtio_vsock *vsock,
                                 struct error *err);
