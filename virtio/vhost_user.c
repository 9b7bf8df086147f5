#include "virtio/vhost_user.h"

#include <errno.h>
#include <linux/virtio_config.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"

enum request {
    GET_FEATURES = 1,
    SET_FEATURES = 2,
    SET_OWNER = 3,
    SET_MEM_TABLE = 5,
    SET_VRING_NUM = 8,
    SET_VRING_ADDR = 9,
    SET_VRING_BASE = 10,
    GET_VRING_BASE = 11,
    SET_VRING_KICK = 12,
    SET_VRING_CALL = 13,
    SET_VRING_ERR = 14,
    GET_PROTOCOL_FEATURES = 15,
    SET_PROTOCOL_FEATURES = 16,
    SET_VRING_ENABLE = 18,
    GET_CONFIG = 24,
};

#define FLAG_VERSION 1U
#define FLAG_REPLY 4U
#define FEATURE_PROTOCOL (UINT64_C(1) << 30)
#define PROTOCOL_CONFIG (UINT64_C(1) << 9)
#define RING_INDEX_MASK 0xffU
/* QEMU reads a whole configuration structure, with the fields of features that are not offered. */
#define CONFIG_READ_MAX 256

struct header {
    uint32_t request;
    uint32_t flags;
    uint32_t size;
};

struct region {
    uint64_t guest_address;
    uint64_t size;
    uint64_t front_end_address;
    uint64_t file_offset;
};

/* Whatever a message leaves out reads as zero. */
union payload {
    struct {
        uint32_t count;
        uint32_t padding;
        struct region regions[GUEST_REGIONS_MAX];
    } table;
    uint64_t number;
    struct {
        uint32_t index;
        uint32_t number;
        uint64_t descriptors;
        uint64_t used;
        uint64_t available;
    } ring;
    struct {
        uint32_t offset;
        uint32_t size;
        uint32_t flags;
        uint8_t bytes[CONFIG_READ_MAX];
    } config;
};

struct message {
    struct header header;
    union payload payload;
    struct message_fds *fds;
};

static int reply(struct vhost_user *vhost, const struct message *message, size_t size,
                 struct error *err)
{
    const struct header header = {message->header.request, FLAG_VERSION | FLAG_REPLY,
                                  (uint32_t)size};
    char bytes[sizeof(header) + sizeof(message->payload)];

    memcpy(mempcpy(bytes, &header, sizeof(header)), &message->payload, size);
    if (fd_write_all(vhost->socket, bytes, sizeof(header) + size) < 0)
        return fail_errno(err, "cannot answer QEMU");
    return 0;
}

static int reply_number(struct vhost_user *vhost, struct message *message, uint64_t number,
                        struct error *err)
{
    message->payload.number = number;
    return reply(vhost, message, sizeof(number), err);
}

static int get_config(struct vhost_user *vhost, struct message *message, struct error *err)
{
    uint8_t config[CONFIG_READ_MAX] = {0};
    uint32_t offset = message->payload.config.offset;
    uint32_t size = message->payload.config.size;

    if (offset > CONFIG_READ_MAX || size > CONFIG_READ_MAX - offset)
        return guest_fault(err, "QEMU read outside a device's configuration");
    memcpy(config, vhost->device->config, VIRTIO_CONFIG_MAX);
    memcpy(message->payload.config.bytes, config + offset, size);
    return reply(vhost, message, offsetof(union payload, config.bytes) + size, err);
}

static int set_memory(struct vhost_user *vhost, const struct message *message, struct error *err)
{
    uint32_t count = message->payload.table.count;

    vhost->memory.count = 0;
    if (count > GUEST_REGIONS_MAX || count != message->fds->count)
        return guest_fault(err, "QEMU's memory table does not match its descriptors");
    for (uint32_t i = 0; i < count; i++) {
        const struct region *region = &message->payload.table.regions[i];

        if (region->guest_address > vhost->window_size ||
            region->size > vhost->window_size - region->guest_address)
            return guest_fault(err, "QEMU's memory is outside the guest's address space");
        uint8_t *host = vhost->window + region->guest_address;
        /* cppcheck-suppress leakReturnValNotUsed ; the address is fixed */
        if (mmap(host, region->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                 message->fds->fds[i], (off_t)region->file_offset) == MAP_FAILED)
            return fail_errno(err, "cannot map QEMU's memory");
        vhost->memory.regions[i] =
            (struct guest_region){{region->guest_address}, region->size, host};
        vhost->front_end_addresses[i] = region->front_end_address;
    }
    vhost->memory.count = count;
    return 0;
}

/* Rings are named by their addresses in QEMU. An unknown one becomes an address outside memory. */
static struct guest_address from_front_end(const struct vhost_user *vhost, uint64_t address)
{
    for (unsigned i = 0; i < vhost->memory.count; i++) {
        const struct guest_region *region = &vhost->memory.regions[i];
        uint64_t offset = address - vhost->front_end_addresses[i];

        if (offset < region->size)
            return (struct guest_address){region->start.value + offset};
    }
    return (struct guest_address){UINT64_MAX};
}

/* QEMU keeps its copy of a kick descriptor open, so closing ours would not unwatch it. */
static void forget_kick(struct vhost_user *vhost, struct vhost_user_ring *ring)
{
    if (ring->kick >= 0)
        epoll_ctl(vhost->epoll, EPOLL_CTL_DEL, ring->kick, NULL);
    fd_close(&ring->kick);
}

static int start_ring(struct vhost_user *vhost, unsigned index, struct message_fds *fds,
                      struct error *err)
{
    struct vhost_user_ring *ring = &vhost->rings[index];
    struct virtio_queue *queue = &vhost->device->queues[index];
    /* Every write to an eventfd is an edge, so it never needs reading. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.u64 = vhost->kick_tag};

    forget_kick(vhost, ring);
    ring->kick = fds->count == 1 ? fd_take(&fds->fds[0]) : -1;
    if (epoll_ctl(vhost->epoll, EPOLL_CTL_ADD, ring->kick, &event) < 0)
        return guest_fault(err, "QEMU started a queue with no way to notify it");
    if (queue->size > 0)
        return 0;
    return virtio_queue_start(queue, &vhost->memory, &ring->layout, ring->next, err);
}

static int interrupt_guest(const struct vhost_user_ring *ring, struct error *err)
{
    const uint64_t one = 1;

    if (ring->call >= 0 && write(ring->call, &one, sizeof(one)) < 0)
        return fail_errno(err, "cannot interrupt the guest");
    return 0;
}

/* QEMU stops rings when the guest resets the device, and also while the VM is suspended. Which it
 * was shows only when they start again: after a reset, they do not go on from where they were. */
static int stop_ring(struct vhost_user *vhost, unsigned index, struct message *message,
                     struct error *err)
{
    for (unsigned i = 0; i < VIRTIO_QUEUES_MAX; i++) {
        if (vhost->device->queues[i].size > 0)
            vhost->rings[i].next = vhost->device->queues[i].next;
        forget_kick(vhost, &vhost->rings[i]);
    }
    memset(vhost->device->queues, 0, sizeof(vhost->device->queues));
    message->payload.ring.number = vhost->rings[index].next;
    return reply(vhost, message, offsetof(union payload, ring.descriptors), err);
}

/* A running queue has its own copy of the layout, so these changes wait for its next start. */
static int handle_ring(struct vhost_user *vhost, struct message *message, struct error *err)
{
    const union payload *payload = &message->payload;
    unsigned index = payload->ring.index & RING_INDEX_MASK;

    if (index >= vhost->device->ops->queue_count)
        return guest_fault(err, "QEMU named a queue that does not exist");
    struct vhost_user_ring *ring = &vhost->rings[index];

    switch (message->header.request) {
    case SET_VRING_NUM:
        ring->layout.size = payload->ring.number;
        return 0;
    case SET_VRING_BASE:
        if (ring->next != (uint16_t)payload->ring.number && vhost->device->ops->reset)
            vhost->device->ops->reset(vhost->device);
        ring->next = (uint16_t)payload->ring.number;
        return 0;
    case SET_VRING_ADDR:
        ring->layout.descriptors = from_front_end(vhost, payload->ring.descriptors);
        ring->layout.available = from_front_end(vhost, payload->ring.available);
        ring->layout.used = from_front_end(vhost, payload->ring.used);
        return 0;
    case SET_VRING_CALL:
        fd_close(&ring->call);
        ring->call = message->fds->count == 1 ? fd_take(&message->fds->fds[0]) : -1;
        /* QEMU may start a ring first. An interrupt sent since then went to the old descriptor. */
        return vhost->device->queues[index].size > 0 ? interrupt_guest(ring, err) : 0;
    case SET_VRING_KICK:
        return start_ring(vhost, index, message->fds, err);
    case GET_VRING_BASE:
        return stop_ring(vhost, index, message, err);
    case SET_VRING_ERR:
    case SET_VRING_ENABLE: /* QEMU enables a ring as it starts it, and disables it to stop it */
        return 0;
    default:
        return guest_fault(err, "QEMU sent an unknown request, number %u", message->header.request);
    }
}

static int handle(struct vhost_user *vhost, struct message *message, struct error *err)
{
    uint64_t features =
        vhost->device->features | UINT64_C(1) << VIRTIO_F_VERSION_1 | FEATURE_PROTOCOL;

    switch (message->header.request) {
    case GET_FEATURES:
        return reply_number(vhost, message, features, err);
    case GET_PROTOCOL_FEATURES:
        return reply_number(vhost, message, PROTOCOL_CONFIG, err);
    case SET_FEATURES:
    case SET_PROTOCOL_FEATURES:
    case SET_OWNER:
        return 0; /* no behaviour here is optional */
    case GET_CONFIG:
        return get_config(vhost, message, err);
    case SET_MEM_TABLE:
        return set_memory(vhost, message, err);
    default:
        return handle_ring(vhost, message, err);
    }
}

int vhost_user_serve(struct vhost_user *vhost, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    struct message message = {.fds = &fds};
    struct header *header = &message.header;

    ssize_t size = message_receive(vhost->socket, header, sizeof(*header), &fds, MSG_WAITALL);
    if (size == 0 || (size < 0 && errno == ECONNRESET))
        return 0;
    if (size != sizeof(*header) || header->size > sizeof(message.payload) ||
        (header->size > 0 && message_receive(vhost->socket, &message.payload, header->size, NULL,
                                             MSG_WAITALL) != header->size))
        return guest_fault(err, "QEMU sent a malformed message");
    return handle(vhost, &message, err) < 0 ? -1 : 1;
}

int vhost_user_run(struct vhost_user *vhost, struct error *err)
{
    int owed = virtio_device_run(vhost->device, err);

    for (unsigned i = 0; owed > 0 && i < VIRTIO_QUEUES_MAX; i++) {
        if ((owed & (1 << i)) && interrupt_guest(&vhost->rings[i], err) < 0)
            return -1;
    }
    return owed < 0 ? -1 : 0;
}

int vhost_user_init(struct vhost_user *vhost, struct virtio_device *device, int socket,
                    uint64_t address_limit, int epoll, uint64_t kick_tag, struct error *err)
{
    *vhost = (struct vhost_user){
        .device = device,
        .socket = socket,
        .epoll = epoll,
        .kick_tag = kick_tag,
        .window_size = address_limit,
    };
    for (unsigned i = 0; i < VIRTIO_QUEUES_MAX; i++)
        vhost->rings[i].kick = vhost->rings[i].call = -1;

    void *window = mmap(NULL, address_limit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (window == MAP_FAILED)
        return fail_errno(err, "cannot reserve addresses for the guest's memory");
    vhost->window = window;
    return 0;
}

void vhost_user_init_like(struct vhost_user *vhost, const struct vhost_user *first,
                          struct virtio_device *device, int socket)
{
    *vhost = *first;
    vhost->device = device;
    vhost->socket = socket;
}

void vhost_user_destroy(struct vhost_user *vhost)
{
    for (unsigned i = 0; i < VIRTIO_QUEUES_MAX; i++) {
        forget_kick(vhost, &vhost->rings[i]);
        fd_close(&vhost->rings[i].call);
    }
    if (vhost->window)
        munmap(TAKE(vhost->window), vhost->window_size);
}
