/*
 * A template as the base of snapshots. Only its memory matters then: a sparse range of the file,
 * which starts at the size of the disk. The file ends with a seal that says so, and holds the
 * memory's checksum. Both are part of the stored format.
 */
#pragma once

#include "vmm/engine/engine.h"

#define BASE_MAGIC "mayfly-base"

struct base_seal {
    char magic[12];
    /* CRC-32 of each page that is not all zeros, after its offset in the memory as 8 bytes */
    uint32_t checksum;
    uint64_t disk;
    uint64_t memory;
};

/* These fail with -1 and errno, which is EBADMSG if the file is not what its seal says. */

/* Ends a finished template with its seal. */
MUST_CHECK int base_seal(int file, const struct vm_size *vm_size, struct base_seal *seal);
MUST_CHECK int base_read_seal(int file, struct base_seal *seal);
/* Reads the seal, and the memory too unless it was checked lately. */
MUST_CHECK int base_check(int file, struct base_seal *seal);

/* Visits each page of the memory from `start` to `end` that is not all zeros. */
struct base_walk {
    int file;
    uint64_t disk;
    size_t page_size;
    int (*visit)(void *context, uint64_t offset, const uint8_t *page, size_t size);
    void *context;
};
MUST_CHECK int base_walk(const struct base_walk *walk, uint64_t start, uint64_t end);
