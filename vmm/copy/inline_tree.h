/* A file or a folder that is held in memory, as the source of a copy. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/copy/copy_path.h"
#include "vmm/protocol/tree.h"

/* Something in such a folder. The folders on the way to it need no entries of their own. */
struct inline_entry {
    const char *path;   /* within the folder */
    const char *target; /* of a symbolic link */
    struct buffer content;
    mode_t mode; /* with its type: S_IFREG, S_IFDIR or S_IFLNK */
};

/* Puts a folder's entries in a tree's order. Fails with ERROR_BAD_PATH unless they make a tree. */
MUST_CHECK int inline_tree_sort(struct inline_entry *entries, size_t count, struct error *err);

/* As tree_walk(), but no filter applies. A folder's entries must have been sorted. */
MUST_CHECK int inline_tree_walk(const struct inline_file *input, struct tree_sink *sink,
                                struct error *err);
