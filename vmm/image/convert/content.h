/* Where the bytes of regular files are: in the spool, or in a SquashFS file. */
#pragma once

#include <sqfs/compressor.h>
#include <stdbool.h>

#include "vmm/base/error.h"

/* A compressed block that holds several small files, or the ends of larger ones. */
struct fragment {
    uint64_t start;
    uint32_t word; /* its SquashFS size word */
    /* How many names lead to a file in it: when the last layer was stored, and now. */
    uint32_t stored_names;
    uint32_t live_names;
};

/* A file that contents point into. It must outlive them. */
struct data_file {
    int fd;
    uint64_t offset; /* in `fd`. All other positions count from here. */
    uint64_t size;
    uint32_t block_size;
    sqfs_compressor_t *decompressor;
    bool shows_progress; /* reading it advances the progress bar */

    /* SquashFS only */
    size_t index;        /* among the image's layers */
    uint64_t data_start; /* the part that holds contents and nothing else */
    uint64_t data_end;
    struct fragment *fragments;
    uint32_t fragment_count;
};
/* Leaves the descriptor open. */
void data_file_destroy(struct data_file *file);

/* A regular file's bytes. What its blocks do not cover is in a fragment. In the spool, a file that
 * is smaller than a block has no blocks, and lies uncompressed at `start`. */
struct content {
    struct data_file *file;
    uint64_t size;
    uint64_t start;
    uint32_t *blocks; /* SquashFS size words */
    uint32_t block_count;
    uint32_t fragment;
    uint32_t fragment_offset;
    bool has_fragment;
    uint16_t machine; /* of an ELF file, or 0. It is known only once the file has been spooled. */
};

/* The bytes that its blocks take in the file. */
uint64_t content_stored_size(const struct content *content);
/* Its size, less its holes. */
uint64_t content_data_size(const struct content *content);

/* Gets pieces in ascending order, all within the content's size. It must not call content_read().
 */
typedef int content_sink(void *context, uint64_t offset, const void *data, size_t size,
                         struct error *err);
/* Passes the bytes to `sink`. Holes are skipped. */
MUST_CHECK int content_read(const struct content *content, content_sink *sink, void *context,
                            struct error *err);
