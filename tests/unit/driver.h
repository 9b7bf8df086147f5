/* A virtio driver in plain memory, which talks to a device through the MMIO transport. */
#pragma once

#include <linux/virtio_ring.h>

#include "virtio/mmio.h"

#define DRIVER_QUEUE_SIZE 16
/* Memory is two regions that touch, in the guest's addresses but not in the host's. */
#define DRIVER_REGION_SIZE (1 * MIB)
#define DRIVER_BUFFERS (64 * KIB)

struct driver_queue {
    struct vring ring;
    uint16_t next_descriptor;
    uint16_t next_used;
};

struct driver {
    struct guest_memory memory;
    struct virtio_mmio mmio;
    struct driver_queue queues[VIRTIO_QUEUES_MAX];
    struct error err;
};

struct driver_buffer {
    uint64_t address;
    uint32_t size;
    bool writable;
};

void driver_attach(struct driver *driver, struct virtio_device *device);
void driver_detach(struct driver *driver);

/* The steps of initialisation, and all of them. */
void driver_negotiate(struct driver *driver);
int driver_set_up_queue(struct driver *driver, unsigned index);
void driver_start(struct driver *driver);

int driver_write(struct driver *driver, uint64_t offset, uint32_t value);
uint32_t driver_read(struct driver *driver, uint64_t offset);
void *driver_at(struct driver *driver, uint64_t address);

/* Offers a chain, and returns its head. Descriptors are used in rotation. */
uint16_t driver_offer(struct driver *driver, unsigned queue, const struct driver_buffer *buffers,
                      unsigned count);
int driver_notify(struct driver *driver, unsigned queue);
/* Returns false if the device has completed nothing more. */
bool driver_take_used(struct driver *driver, unsigned queue, struct vring_used_elem *used);

/* The call failed as the guest's fault, with these words. */
#define assert_fault(driver, call, words)                                                          \
    do {                                                                                           \
        assert_int_equal(call, -1);                                                                \
        assert_int_equal((driver)->err.code, ERROR_GUEST_FAULT);                                   \
        assert_contains((driver)->err.message, words);                                             \
    } while (0)
