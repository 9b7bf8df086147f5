/* Fills a large sparse file in the state folder, subject to the free-space rule in room.h. */
#pragma once

#include "vmm/base/macros.h"

#define SPARSE_PAGE (4 * KIB)

struct sparse_writer {
    int fd;        /* a file of zeros; borrowed */
    uint64_t held; /* bytes written so far */
};

/* Writes `data` at `offset`, but leaves a hole for each `unit` of it that is all zeros. Fails with
 * -1 and errno. */
MUST_CHECK int sparse_write(struct sparse_writer *writer, const uint8_t *data, uint64_t size,
                            uint64_t offset, uint64_t unit);

/*
 * The unit for a part of the file that will be mapped in pieces of `piece` bytes. tmpfs allocates a
 * page when a mapped hole is touched, and kills the process if it is full. So there a piece is
 * written whole, or not at all.
 */
uint64_t sparse_unit_for_mapping(const struct sparse_writer *writer, uint64_t piece);
