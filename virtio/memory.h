/* Guest memory, which the guest can change at any moment: copy from it once, then check. */
#pragma once

#include "vmm/base/error.h"

#define GUEST_REGIONS_MAX 8

/* Refuses something that no correct guest does. It costs that guest its VM, and nothing else. */
#define guest_fault(err, ...) fail(err, ERROR_GUEST_FAULT, __VA_ARGS__)

struct guest_address {
    uint64_t value;
};

struct guest_region {
    struct guest_address start;
    uint64_t size;
    uint8_t *host;
};

struct guest_memory {
    struct guest_region regions[GUEST_REGIONS_MAX];
    unsigned count;
};

/* The one translator. NULL unless the whole range lies within a single region. */
MUST_CHECK void *guest_memory_at(const struct guest_memory *memory, struct guest_address address,
                                 uint64_t size);
