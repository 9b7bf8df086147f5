/* Scratch disks: sparse files in the state folder that have no name, and go with their holder. */
#pragma once

#include "vmm/base/error.h"
#include "vmm/base/sparse.h"

/* Returns a descriptor for `size` bytes of zeros. */
MUST_CHECK int scratch_create(uint64_t size, struct error *err);

/* ftruncate(), which fails with EFBIG where that would raise SIGXFSZ. */
MUST_CHECK int scratch_resize(int fd, uint64_t size);

/* Copies the data between two offsets of `from` to the same place, by sparse_write(). `unit` is a
 * power of two, and counts from `start`. Fails with -1 and errno. */
MUST_CHECK int scratch_copy(int from, struct sparse_writer *to, uint64_t start, uint64_t end,
                            uint64_t unit);

/* Makes an empty ext4 file system in the first `size` bytes of a file of zeros. */
MUST_CHECK int scratch_format(int fd, uint64_t size, struct error *err);
