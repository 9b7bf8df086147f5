/* Reads the paths in Git's index, versions 2 to 4, as gitformat-index(5) describes it. */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

#define GIT_ID_SIZE_MAX 32

struct git_index_reader {
    size_t id_size; /* 20, or 32 for SHA-256 */
    void (*visit)(void *context, const char *path);
    void *context;
    /* Set for a split index: the rest is in the file "sharedindex." and this. */
    char shared[2 * GIT_ID_SIZE_MAX + 1];
};

/* Returns false if it is not such an index. The paths before the fault have been visited. */
bool git_index_read(struct git_index_reader *reader, const void *data, size_t size);
