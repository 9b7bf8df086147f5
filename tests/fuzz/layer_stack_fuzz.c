/*
 * A stack file from an imported snapshot, through the engine's index to the monitor's reads. The
 * input is the file. Every layer is a file of ones. So each byte that the guest reads must be a
 * zero if the mask has it, and a one if not.
 */
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/engine/root_disk.h"
#include "vmm/monitor/saved.h"

/* Only this much of each layer is read. */
#define CHECKED (2 * (uint64_t)LAYER_BLOCK_SIZE)

static struct layer_files layers;
static uint8_t ones[CHECKED];

void fuzz_set_up(void)
{
    const int file = memory_file();

    fill_file(file, memset(ones, 1, sizeof(ones)), sizeof(ones));
    for (int i = 0; i < LAYERS_MAX; i++)
        require((layers.fds[i] = dup2(file, MONITOR_FD_COUNT + i)) >= 0);
    require(dup2(file, MONITOR_FD_ROOT) >= 0);
}

static void check_layer(const struct layer_stack *stack, const struct mask_range *mask,
                        size_t index, uint64_t start)
{
    const size_t size = MIN(stack->layers[index].size, CHECKED);
    uint8_t expected[CHECKED];
    uint8_t read[CHECKED];

    memcpy(expected, ones, size);
    for (const struct mask_range *range = mask; range < mask + stack->mask_count; range++) {
        if (range->layer == index && range->offset < size)
            memset(expected + range->offset, 0, MIN(range->size, size - range->offset));
    }
    struct iovec part = {memset(read, 2, size), size};
    require(saved_read_root(start, (struct virtio_span){&part, 1, size}) == 0);
    require(!memcmp(read, expected, size));
}

bool fuzz_one(struct input *input)
{
    SCOPED_FD int root = memory_file();
    SCOPED_FD int index = -1;
    struct monitor_config config = {0};
    struct layer_stack stack;
    struct error err = {0};

    fill_file(root, input->data, input->size);
    if (layer_stack_read(&stack, root, &err) < 0)
        return refused(&err, ERROR_BAD_IMAGE);
    if ((layers.count = stack.count) == 0)
        return false;
    if (root_disk_describe(root, &layers, &config, &index, &err) < 0)
        return refused(&err, ERROR_BAD_IMAGE);

    SCOPED_FREE struct mask_range *mask = layer_stack_read_mask(&stack, root, &err);
    uint64_t start = LAYER_BLOCK_SIZE;
    require(mask && dup2(index, MONITOR_FD_ROOT) >= 0 && saved_open(&config, &err) == 0);
    for (size_t i = 0; i < stack.count; start += stack.layers[i++].size)
        check_layer(&stack, mask, i, start);
    require(start == config.root_size);
    free((void *)saved_root.extents);
    return true;
}

void fuzz_seed(void)
{
    static const struct layer_stack stack = {3, 4, {{.size = 8192}, {.size = 4096}, {.size = GIB}}};
    static const struct mask_range mask[] = {{0, 0, 5}, {0, 5, 5000}, {1, 4000, 96}, {2, 9, MIB}};
    SCOPED_FD int file = memory_file();
    struct error err;
    char bytes[512];

    require(layer_stack_write(&stack, mask, file, &err) == 0);
    const ssize_t size = pread(file, bytes, sizeof(bytes), 0);
    require(size > 0);
    seed_bytes(bytes, (size_t)size);
    seed_end();
}
