/* The image being made, and the stages that work on it. */
#pragma once

#include <sqfs/super.h>

#include "vmm/base/json.h"
#include "vmm/image/convert/rootfs.h"
#include "vmm/image/convert/spool.h"
#include "vmm/image/convert/stack.h"
#include "vmm/image/convert/stream.h"

struct converter {
    json_object *request;
    json_object *answer;
    json_object *layers_read; /* a set of layer digests, as an object's keys */
    struct rootfs tree;
    struct budget budget;
    uint64_t dropped_attributes;
    struct stack stack;
    struct spool spool;
};

enum tar_kind {
    TAR_ROOT,    /* a whole tree, in which no name is special */
    TAR_CHANGES, /* a layer, with whiteouts */
    TAR_SEALED,  /* a layer whose digest shows that it is whole, so it needs no end marker */
};

/* Applies a tar, compressed or not, to a tree. `digest` is that of the unpacked bytes, or NULL. The
 * contents last in the spool until the next layer is stored. */
MUST_CHECK int layer_read(struct converter *converter, struct rootfs *tree, struct blob *blob,
                          const char *digest, enum tar_kind kind, struct error *err);
/* The same, to the converter's own tree. */
MUST_CHECK int layer_apply(struct converter *converter, struct blob *blob, const char *digest,
                           enum tar_kind kind, struct error *err);

/* Adds an attribute, or counts it as dropped if an image cannot hold it. */
MUST_CHECK int layer_add_attribute(struct converter *converter, struct node *node,
                                   const struct attribute *attribute, struct error *err);

enum squash_use {
    SQUASH_IMPORTED, /* a whole tree, whose contents go to the spool */
    SQUASH_KEPT,     /* a stored layer that stays in the stack */
    SQUASH_MERGED,   /* a stored layer whose entries count as new */
    SQUASH_VERBATIM, /* a stored layer by itself, with its whiteouts as devices */
};

/* Applies the SquashFS in file->fd to a tree, and fills in the rest of `file`. */
MUST_CHECK int squash_read(struct converter *converter, struct rootfs *tree, struct data_file *file,
                           enum squash_use use, struct error *err);
/* Makes the contents of a SquashFS readable, once its descriptor, offset and size are set. */
MUST_CHECK int squash_open(struct data_file *file, const sqfs_super_t *super, struct error *err);

/* Writes the tree's changes, whose contents are in the spool, where `layer` says. Their nodes then
 * point into it. Equal changes give equal bytes. */
MUST_CHECK int squash_write(struct converter *converter, struct data_file *layer,
                            struct error *err);

/* converter.c: the stages that involve the supervisor. */

size_t converter_parent_layers(const struct converter *converter);
/* Loads the image that the new layers go on, if the request has one. With `will_change`, it leaves
 * room in the stack for a layer. */
MUST_CHECK int converter_load_parent(struct converter *converter, bool will_change,
                                     struct error *err);
/* Loads the image that a step copies from into `tree`, which stays empty if there is none. */
MUST_CHECK int converter_load_source(struct converter *converter, struct rootfs *tree,
                                     struct error *err);
/* Stores the changes so far as a layer. If the stack is nearly full, they wait for the last. */
MUST_CHECK int converter_end_layer(struct converter *converter, struct error *err);
/* Stores the last layer and the mask. */
MUST_CHECK int converter_end_image(struct converter *converter, struct error *err);
