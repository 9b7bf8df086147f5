/*
 * The first block of /dev/vda, if the image has layers. Otherwise that disk is one SquashFS.
 *
 * The layers follow this block, from the bottom up, with nothing between them. The guest is not
 * told their hashes, which would let it test guesses at the bytes that are masked.
 */
#pragma once

#include "vmm/base/layer_stack.h"

#define LAYER_TABLE_MAGIC "mayfly-table"

struct layer_table {
    char magic[16];
    uint64_t count;
    uint64_t sizes[LAYERS_MAX];
};
_Static_assert(sizeof(struct layer_table) <= LAYER_BLOCK_SIZE, "it takes one block");
