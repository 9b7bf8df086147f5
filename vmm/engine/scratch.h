/* Scratch disks: unnamed sparse files in the state folder, freed with their last descriptor. */
#pragma once

#include "vmm/base/error.h"
#include "vmm/base/sparse.h"

/* Returns a descriptor for `size` bytes of zeros. */
MUST_CHECK int scratch_create(uint64_t size, struct error *err);

/* ftruncate(), which fails with EFBIG where that would raise SIGXFSZ. */
MUST_CHECK int scratch_resize(int fd, uint64_t size);

/* Copies the range from `start` to `end` of `from` to the same offsets of `to`, by sparse_write().
 * `unit` is a power of two, and units are aligned to `start`. Fails with -1 and errno. */
MUST_CHECK int scratch_copy(int from, struct sparse_writer *to, uint64_t start, uint64_t end,
                            uint64_t unit);

/* Makes an empty ext4 file system in the first `size` bytes of a file of zeros. */
MUST_CHECK int scratch_format(int fd, uint64_t size, struct error *err);
/* The same for a disk that must outlast a crash, with a journal and checksums. */
MUST_CHECK int scratch_format_lasting(int fd, uint64_t size, struct error *err);
