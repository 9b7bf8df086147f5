#include "vmm/base/layer_stack.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/hex.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"

#define MAGIC "mayfly-layers"
#define VERSION 1

struct header {
    char magic[16];
    uint32_t version;
    uint32_t count;
    uint64_t mask_count;
};
_Static_assert(sizeof(struct header) == 32 && sizeof(struct stack_layer) == 40 &&
                   sizeof(struct mask_range) == 24,
               "these are the stored format");

#define fail_damaged(err, what)                                                                    \
    fail(err, ERROR_BAD_IMAGE, "the image's list of layers is damaged, in %s", what)

static uint64_t mask_offset(const struct layer_stack *stack)
{
    return sizeof(struct header) + stack->count * sizeof(*stack->layers);
}

static int check_counts(const struct layer_stack *stack, struct error *err)
{
    if (stack->count < 2 || stack->count > LAYERS_MAX)
        return fail_damaged(err, "their number");
    return stack->mask_count > MASK_RANGES_MAX ? fail_damaged(err, "the size of its mask") : 0;
}

static int check_layers(const struct layer_stack *stack, struct error *err)
{
    for (size_t i = 0; i < stack->count; i++) {
        const uint64_t size = stack->layers[i].size;

        if (size == 0 || size > LAYER_SIZE_MAX || size % LAYER_BLOCK_SIZE)
            return fail_damaged(err, "a layer's size");
    }
    return 0;
}

static int check_mask(const struct layer_stack *stack, const struct mask_range *mask,
                      struct error *err)
{
    uint64_t layer = 0;
    uint64_t next = 0;

    for (size_t i = 0; i < stack->mask_count; i++) {
        const struct mask_range *range = &mask[i];

        if (range->layer < layer || range->layer >= stack->count)
            return fail_damaged(err, "its mask");
        const uint64_t size = stack->layers[range->layer].size;
        if ((range->layer == layer && range->offset < next) || range->offset >= size ||
            range->size == 0 || range->size > size - range->offset)
            return fail_damaged(err, "its mask");
        layer = range->layer;
        next = range->offset + range->size;
    }
    return 0;
}

int layer_stack_read(struct layer_stack *stack, int root, struct error *err)
{
    struct header header = {0};
    struct stat info;

    stack->count = stack->mask_count = 0;
    if (fd_read_at(root, &header, sizeof(header), 0) < 0 && errno != ENODATA)
        return fail_errno(err, "cannot read the image");
    if (memcmp(header.magic, MAGIC, sizeof(MAGIC)) != 0)
        return 0;
    if (header.version != VERSION)
        return fail(err, ERROR_BAD_IMAGE, "the image is from a later release of mayfly");
    stack->count = header.count;
    stack->mask_count = header.mask_count;
    if (check_counts(stack, err) < 0)
        return -1;
    if (fstat(root, &info) < 0)
        return fail_errno(err, "cannot read the image");
    if ((uint64_t)info.st_size !=
        mask_offset(stack) + stack->mask_count * sizeof(struct mask_range))
        return fail_damaged(err, "its size");
    if (fd_read_at(root, stack->layers, stack->count * sizeof(*stack->layers), sizeof(header)) < 0)
        return fail_errno(err, "cannot read the image");
    return check_layers(stack, err);
}

struct mask_range *layer_stack_read_mask(const struct layer_stack *stack, int root,
                                         struct error *err)
{
    SCOPED_FREE struct mask_range *mask = memory_new(stack->mask_count, sizeof(*mask));

    if (fd_read_at(root, mask, stack->mask_count * sizeof(*mask), mask_offset(stack)) < 0) {
        error_set_errno(err, "cannot read the image");
        return NULL;
    }
    return check_mask(stack, mask, err) < 0 ? NULL : TAKE(mask);
}

int layer_stack_write(const struct layer_stack *stack, const struct mask_range *mask, int file,
                      struct error *err)
{
    const struct header header = {MAGIC, VERSION, (uint32_t)stack->count, stack->mask_count};

    if (check_counts(stack, err) < 0 || check_layers(stack, err) < 0 ||
        check_mask(stack, mask, err) < 0)
        return -1;
    if (fd_write_at(file, &header, sizeof(header), 0) < 0 ||
        fd_write_at(file, stack->layers, stack->count * sizeof(*stack->layers), sizeof(header)) <
            0 ||
        fd_write_at(file, mask, stack->mask_count * sizeof(*mask), mask_offset(stack)) < 0)
        return fail_state_write(err, "cannot store the image's list of layers");
    return 0;
}

struct layer_name layer_name(const struct stack_layer *layer)
{
    struct layer_name name;

    hex_encode(name.text, layer->sha256, SHA256_SIZE);
    memcpy(name.text + 2 * SHA256_SIZE, LAYER_SUFFIX, sizeof(LAYER_SUFFIX));
    return name;
}

struct layer_digest layer_digest(const struct stack_layer *layer)
{
    struct layer_digest digest;

    hex_encode(stpcpy(digest.text, "sha256:"), layer->sha256, SHA256_SIZE);
    return digest;
}
