/* Seeds that are frames from an agent. */
#pragma once

#include "tests/fuzz/fuzz.h"
#include "vmm/protocol/protocol.h"

static inline void seed_frame(uint32_t type, uint32_t id, const void *data, size_t size)
{
    seed_bytes(&(struct frame_header){(uint32_t)size, type, id}, sizeof(struct frame_header));
    seed_bytes(data, size);
}
