/*
 * The back end of the vhost-user transport (QEMU's docs/interop/vhost-user.rst). The front end is
 * as hostile as its guest. It can stall or crash this process, which serves only that one VM.
 */
#pragma once

#include "virtio/device.h"

struct vhost_user {
    struct virtio_device *device;
    int socket;
    int epoll;
    uint64_t kick_tag;

    /* Regions are mapped at their guest addresses within one window, and never unmapped. */
    uint8_t *window;
    uint64_t window_size;
    struct guest_memory memory;
    uint64_t front_end_addresses[GUEST_REGIONS_MAX];

    struct vhost_user_ring {
        struct virtio_queue_layout layout;
        uint16_t next;
        int kick;
        int call;
    } rings[VIRTIO_QUEUES_MAX];
};

/*
 * Serves `device` on the borrowed `socket`, for a guest whose addresses are below `address_limit`.
 * The guest's notifications will show in `epoll` under `kick_tag`: answer with vhost_user_run().
 */
MUST_CHECK int vhost_user_init(struct vhost_user *vhost, struct virtio_device *device, int socket,
                               uint64_t address_limit, int epoll, uint64_t kick_tag,
                               struct error *err);
/* Serves another device of the same guest. `first` has had no message yet. They share its window,
 * so that a page of the guest is mapped once, and only `first` may be destroyed. */
void vhost_user_init_like(struct vhost_user *vhost, const struct vhost_user *first,
                          struct virtio_device *device, int socket);
void vhost_user_destroy(struct vhost_user *vhost);

/* Handles one message from a socket that is readable. Returns 0 if the front end has gone. */
MUST_CHECK int vhost_user_serve(struct vhost_user *vhost, struct error *err);

/* Lets the device work, and interrupts the guest if need be. */
MUST_CHECK int vhost_user_run(struct vhost_user *vhost, struct error *err);
