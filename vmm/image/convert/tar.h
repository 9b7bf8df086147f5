/* Reads a tar with libarchive, and divides it into entries as container runtimes do. */
#pragma once

#include <archive.h>
#include <archive_entry.h>
#include <stdbool.h>

#include "vmm/base/error.h"

#define TAR_BLOCK 512

/* Set the first four members. The callbacks are as libarchive's, and get a NULL archive. */
struct tar {
    void *context;
    archive_read_callback *read;
    archive_skip_callback *skip; /* or NULL */
    bool whole;                  /* read on past an end marker */

    struct archive *archive;
    uint64_t base; /* where `archive` began */
    uint64_t fed;  /* where the last chunk ends */
    const char *chunk_end;
    size_t chunk_size;
    size_t unused; /* at the end of that chunk, to be fed again */
    bool false_size;
};

MUST_CHECK int tar_open(struct tar *tar, struct error *err);
void tar_close(struct tar *tar);
#define SCOPED_TAR SCOPED(tar_close)

/* Returns 1 with an entry that has a name, and 0 at the end. */
MUST_CHECK int tar_next(struct tar *tar, struct archive_entry **entry, struct error *err);
/* Where the current entry's content begins. */
uint64_t tar_position(const struct tar *tar);
/* Where its headers begin, or the end marker. */
uint64_t tar_header_position(const struct tar *tar);
/* Sets `err` from libarchive's. Always -1. */
int tar_failure(const struct tar *tar, struct error *err);
