/*
 * Chooses the changes that go in a patch. One bad change fails the whole patch, so a change that
 * Git would refuse is left out and named, as is one that would be unsafe on the host.
 */
#pragma once

#include "vmm/patch/surroundings.h"
#include "vmm/protocol/skip_list.h"

/* One path that either tree has. The entries may be NULL, but not both. */
struct change {
    const char *path;
    const struct file_entry *before;
    const struct file_entry *after;
    bool removes; /* the patch takes away `before`, which is a file or a link */
    bool adds;    /* the patch makes `after`, likewise. With both, it changes one to the other. */
    bool is_git;  /* it is Git's own data */
    unsigned git_parts; /* of a folder: a bit for each child that a repository's data has */
};

struct selection {
    const struct file_set *before;
    const struct file_set *after;
    const struct surroundings *around;
    const char *only;           /* changes outside this path are left out; "" for none */
    const char *const *exclude; /* likewise those that match, as in struct tree_filter */
    size_t prefix_length;       /* what the patch puts before each path */
    struct skip_list *skipped;

    struct change *changes; /* set by selection_make(), in the order of the tree. Free it. */
    size_t count;
};

/* `after` must be marked for what is ignored. */
MUST_CHECK int selection_make(struct selection *selection, struct error *err);
