/*
 * A Dockerfile's COPY, ADD and WORKDIR, carried out on trees in memory. So links are followed as
 * they would be in the guest, and no path can lead to the host.
 *
 * The request is {sources, destination, into_folder, makes_folder, chown, chmod, time}.
 * Each source is {kind, path, unpack}. By its kind, the path is:
 *
 *   packed    that of an entry in the input, a tar that the host has made
 *   archive   a pattern, in the input, which is a user's tar. What it matches becomes root's.
 *   image     a pattern, in the step's source image
 */
#pragma once

#include "vmm/image/convert/converter.h"

/* Adds the sources to the converter's tree. */
MUST_CHECK int copy_apply(struct converter *converter, json_object *request, struct error *err);

/* copy_sources.c: the rest is private to these two files. */

/* Calls `visit` for each node that a pattern matches, with the name that matched. Links are
 * followed. A pattern with no wildcard must match. `steps` counts the work of one request. */
typedef int copy_visitor(void *context, struct node *node, const char *name, struct error *err);
MUST_CHECK int copy_match(struct rootfs *tree, const char *pattern, copy_visitor *visit,
                          void *context, uint64_t *steps, struct error *err);

/* If the file is a tar, plain or compressed, reads it into `tree` and returns 1. Otherwise 0. */
MUST_CHECK int copy_unpack(struct converter *converter, const struct node *file,
                           struct rootfs *tree, struct error *err);

/* Reads USER[:GROUP], with names from the tree's /etc/passwd and /etc/group. */
MUST_CHECK int copy_find_owner(struct rootfs *tree, const char *text, uint32_t *uid, uint32_t *gid,
                               struct error *err);
