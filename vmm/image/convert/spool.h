/*
 * Holds file contents until their layer is written, in the order of their names. A file of a block
 * or more is kept compressed, just as the layer will hold it.
 */
#pragma once

#include <string.h>

#include "vmm/image/convert/rootfs.h"
#include "vmm/image/convert/squash.h"
#include "vmm/image/convert/stream.h"

struct spool {
    struct data_file file;
    sqfs_compressor_t *compressor;
    struct budget *budget; /* charged for the parts of holes that do not fill a block */
    uint64_t holes;

    /* The file being added */
    struct content *content;
    uint64_t done;
    size_t filled;
    size_t capacity; /* of content->blocks */
    unsigned char block[SQUASH_BLOCK_SIZE];
    unsigned char packed[SQUASH_BLOCK_SIZE];
};

/* Sets up a zeroed spool in the empty file `fd`. */
MUST_CHECK int spool_init(struct spool *spool, int fd, struct budget *budget, struct error *err);

/* Starts a file whose content->size is set, and that has no blocks. */
void spool_begin(struct spool *spool, struct content *content);
/* Offsets only go up. What they skip, and what is missing at the end, is a hole. */
MUST_CHECK int spool_write(struct spool *spool, uint64_t offset, const void *data, size_t size,
                           struct error *err);
MUST_CHECK int spool_end(struct spool *spool, struct error *err);
/* Copies a content into the spool, and points it there. Its data is charged to `budget`, if set. */
MUST_CHECK int spool_copy(struct spool *spool, struct content *content, struct budget *budget,
                          struct error *err);

static inline bool is_all_zeros(const void *data, size_t size)
{
    const unsigned char *bytes = data;

    return size == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0);
}
