/* What reading and writing SquashFS share. */
#pragma once

#include <sqfs/compressor.h>
#include <sqfs/io.h>

#include "vmm/base/error.h"

/* Part of the stored format, with lz4: guest kernels have no other compressor. */
#define SQUASH_BLOCK_SIZE (64 * KIB)
#define SQUASH_UNCOMPRESSED (1U << 24) /* in a block's size word; a word of 0 is a hole */
#define SQUASH_NONE UINT32_MAX         /* no fragment, or no attributes */

/* With the value "y", it makes a folder opaque to overlayfs. */
#define OPAQUE_ATTRIBUTE "trusted.overlay.opaque"

/* A descriptor as libsquashfs wants it. */
struct squash_file {
    sqfs_file_t file;
    int fd;
    uint64_t start; /* where in `fd` the file begins */
    uint64_t size;
};
struct squash_file squash_file(int fd, uint64_t start, uint64_t size);

MUST_CHECK sqfs_compressor_t *squash_compressor(struct error *err);
MUST_CHECK sqfs_compressor_t *squash_decompressor(SQFS_COMPRESSOR id, size_t block_size,
                                                  struct error *err);

/* Compresses a block into `packed`, which is as large. Points *stored at the smaller of the two,
 * and returns its size word. */
uint32_t squash_pack(sqfs_compressor_t *compressor, const void *block, size_t size, void *packed,
                     const void **stored);

/* Passes on a libsquashfs status: negative ones become -1 and an error. */
MUST_CHECK int squash_check(int status, struct error *err);
