/* The image being made, and the stages that work on it. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/image/convert/rootfs.h"
#include "vmm/image/convert/spool.h"
#include "vmm/image/convert/stream.h"

struct converter {
    json_object *request;
    json_object *answer;
    json_object *layers_read; /* a set of layer digests, as an object's keys */
    struct rootfs tree;
    struct budget budget;
    uint64_t dropped_attributes;
    struct spool spool;
};

enum tar_kind {
    TAR_ROOT,    /* a whole tree, in which no name is special */
    TAR_CHANGES, /* a layer, with whiteouts */
    TAR_SEALED,  /* a layer whose digest shows that it is whole, so it needs no end marker */
};

/* Applies a tar, compressed or not. `digest` is that of the unpacked bytes, or NULL. */
MUST_CHECK int layer_apply(struct converter *converter, struct blob *blob, const char *digest,
                           enum tar_kind kind, struct error *err);

/* Adds an attribute, or counts it as dropped if an image cannot hold it. */
MUST_CHECK int layer_add_attribute(struct converter *converter, struct node *node,
                                   const struct attribute *attribute, struct error *err);

/* Applies a SquashFS image as a layer. */
MUST_CHECK int squash_read(struct converter *converter, int fd, struct error *err);

/* Writes the tree as a SquashFS image, and returns the number of inodes. Equal trees give equal
 * bytes, however they were layered. */
MUST_CHECK int squash_write(struct converter *converter, int fd, struct error *err);
