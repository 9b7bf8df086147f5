/*
 * Stores the tree as a stack of SquashFS layers, which the guest's overlayfs merges.
 *
 * A layer holds the difference between the tree and the layers below it. So the rules of OCI that
 * overlayfs lacks, such as a path through a symbolic link, are settled before a layer is written.
 *
 * Lower layers are shared, and still hold the files that an upper layer hides. The mask keeps those
 * from the guest: it covers all file data that the tree does not use. Three rules make that exact:
 *
 * - A fragment is masked whole. If it loses a file, its other files move to the new layer.
 * - Overlayfs has no hard links between layers. If a file gains or loses a name, it moves too.
 * - Extended attributes cannot be masked. If one disappears, all layers are merged into one.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"
#include "vmm/base/layer_stack.h"
#include "vmm/image/convert/content.h"

struct converter;

struct stack {
    int output; /* new layers are written here, end to end */
    uint64_t output_size;
    size_t count;
    struct data_file *layers[LAYERS_MAX];
    json_object *attributes; /* a set of hashes: the extended attributes that the layers show */
    uint64_t copied;         /* bytes that were copied out of stored layers */
    bool must_merge;         /* the next layer replaces all the others */

    /* Every SquashFS that contents may point into, in the stack or not */
    struct data_file **files;
    size_t file_count;
};

void stack_destroy(struct stack *stack);

/* A zeroed file that lasts as long as the stack. */
struct data_file *stack_new_file(struct stack *stack);

/* Applies stored layers to the converter's empty tree, and borrows their descriptors. The first
 * `kept` of them stay layers. The others count as changes, and so become part of the next layer. */
MUST_CHECK int stack_load(struct converter *converter, const int *layers, size_t count, size_t kept,
                          struct error *err);

/* Writes the tree's changes as the new top layer, for which there must be room. Returns 1, or 0 if
 * nothing has changed. With `needs_layer`, an empty stack gets a layer even so. */
MUST_CHECK int stack_push(struct converter *converter, bool needs_layer, struct error *err);

/* Appends the mask's ranges to `mask`, and returns how many inodes the tree has. Call it right
 * after stack_push(). */
uint32_t stack_mask(struct converter *converter, struct buffer *mask);
