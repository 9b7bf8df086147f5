/* Gets stored layers from the supervisor, and hands it the new ones. */
#include "vmm/image/convert/converter.h"

#include "vmm/base/room.h"
#include "vmm/image/convert/supervisor.h"

static size_t count_layers(const struct converter *converter, const char *key)
{
    int64_t count;

    return json_get_int(converter->request, key, 0, LAYERS_MAX, &count) ? (size_t)count : 0;
}

size_t converter_parent_layers(const struct converter *converter)
{
    return count_layers(converter, "parent_layers");
}

int converter_load_parent(struct converter *converter, bool will_change, struct error *err)
{
    const size_t count = converter_parent_layers(converter);
    const size_t kept = will_change ? MIN(count, LAYERS_MAX - 1) : count;
    int layers[LAYERS_MAX];

    for (size_t i = 0; i < count; i++) {
        if (supervisor_open_layer(i, &layers[i], err) < 0)
            return -1;
    }
    if (stack_load(converter, layers, count, kept, err) < 0)
        return fail_within(err, "the stored layers");
    return 0;
}

int converter_load_source(struct converter *converter, struct rootfs *tree, struct error *err)
{
    const size_t first = converter_parent_layers(converter);

    for (size_t i = 0; i < count_layers(converter, "source_layers"); i++) {
        struct data_file *file = stack_new_file(&converter->stack);

        if (supervisor_open_layer(first + i, &file->fd, err) < 0 ||
            squash_read(converter, tree, file, SQUASH_MERGED, err) < 0)
            return fail_within(err, "the image to copy from");
    }
    return 0;
}

static int push(struct converter *converter, bool needs_layer, struct error *err)
{
    const struct stack *stack = &converter->stack;
    const int pushed = stack_push(converter, needs_layer, err);

    if (pushed <= 0)
        return pushed;
    return supervisor_add_layer(stack->count - 1, stack->layers[stack->count - 1]->size, err);
}

int converter_end_layer(struct converter *converter, struct error *err)
{
    return converter->stack.count < LAYERS_MAX - 1 ? push(converter, false, err) : 0;
}

int converter_end_image(struct converter *converter, struct error *err)
{
    struct stack *stack = &converter->stack;
    SCOPED_BUFFER struct buffer mask = {0};
    uint32_t files;

    do {
        buffer_free(&mask);
        if (push(converter, true, err) < 0)
            return -1;
        files = stack_mask(converter, &mask);
        stack->must_merge = mask.size / sizeof(struct mask_range) > MASK_RANGES_MAX;
    } while (stack->must_merge);
    if (room_write_at(stack->output, mask.data, mask.size, stack->output_size, stack->output_size) <
        0)
        return fail_state_write(err, "cannot write to the image store");
    json_set_int(converter->answer, "layers", (int64_t)stack->count);
    json_set_int(converter->answer, "mask_ranges",
                 (int64_t)(mask.size / sizeof(struct mask_range)));
    json_set_int(converter->answer, "files", files);
    json_set_int(converter->answer, "dropped_attributes", (int64_t)converter->dropped_attributes);
    return 0;
}
