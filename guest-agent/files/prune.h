/*
 * Leaves what .gitignore files ignore out of a tree, so that a patch need not wait for a
 * node_modules. This only saves work: the host applies the rules again, to what it receives.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/protocol/ignore.h"

/* All zeros to begin with. */
struct pruner {
    struct ignore_rules rules;
    struct buffer kept; /* the host's list: see FRAME_GET */
    size_t next;        /* where in the list the walk is */
};

void pruner_free(struct pruner *pruner);

/* Reads the host's list, and makes `filter` prune the tree of the folder `root`. */
MUST_CHECK int pruner_begin(struct pruner *pruner, struct link *link, int root,
                            struct tree_filter *filter, struct error *err);
