/*
 * The stack file, which is the root of an image that has several layers. The image's digest is the
 * SHA-256 of this file, and so covers every layer. The root of a flat image is its SquashFS.
 *
 * The file lists the layers, which are SquashFS files, from the bottom up. Then comes the mask: the
 * bytes of those files that a guest must read as zeros, since they hold what a later layer hides.
 * docs/snapshot-format.md has the layout. An imported snapshot may bring one, so it is hostile.
 */
#pragma once

#include "vmm/base/error.h"
#include "vmm/base/sha256.h"

#define LAYERS_MAX 128
#define LAYER_BLOCK_SIZE 4096 /* a layer's size is a multiple of this */
#define LAYER_SIZE_MAX (1024 * GIB)
#define MASK_RANGES_MAX (1U << 20)

struct stack_layer {
    unsigned char sha256[SHA256_SIZE];
    uint64_t size;
};

/* Ranges ascend by layer and then by offset. None is empty, and none overlaps another. */
struct mask_range {
    uint64_t layer; /* its index */
    uint64_t offset;
    uint64_t size;
};

struct layer_stack {
    size_t count; /* 0 for a flat image, and otherwise at least 2 */
    size_t mask_count;
    struct stack_layer layers[LAYERS_MAX];
};

/* Reads and checks all but the mask. A damaged file fails with ERROR_BAD_IMAGE. */
MUST_CHECK int layer_stack_read(struct layer_stack *stack, int root, struct error *err);
/* Reads and checks the mask of a stack that was just read. The caller frees it. */
MUST_CHECK struct mask_range *layer_stack_read_mask(const struct layer_stack *stack, int root,
                                                    struct error *err);
/* Fills an empty file. It refuses whatever the two functions above would. */
MUST_CHECK int layer_stack_write(const struct layer_stack *stack, const struct mask_range *mask,
                                 int file, struct error *err);

/* A layer's file name, in the image store and in a sandbox's folder: its SHA-256, and a suffix. */
#define LAYER_SUFFIX ".sqfs"
struct layer_name {
    char text[2 * SHA256_SIZE + sizeof(LAYER_SUFFIX)];
};
struct layer_name layer_name(const struct stack_layer *layer);

/* Its SHA-256, spelt as an image's digest is. */
struct layer_digest {
    char text[sizeof("sha256:") + 2 * SHA256_SIZE];
};
struct layer_digest layer_digest(const struct stack_layer *layer);
