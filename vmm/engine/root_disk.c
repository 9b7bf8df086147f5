#include "vmm/engine/root_disk.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/layer_table.h"

_Static_assert(LAYER_SIZE_MAX < UINT64_C(1) << EXTENT_FILE_SHIFT, "a position holds any offset");

struct disk {
    struct saved_extent *extents;
    size_t count;
    uint64_t size; /* of the files that have been added whole */
};

/* Shows the bytes from `from` to `to` of the file that is being added. */
static void add_extent(struct disk *disk, size_t monitor_fd, uint64_t from, uint64_t to)
{
    if (from < to)
        disk->extents[disk->count++] = (struct saved_extent){
            disk->size + from, to - from, (uint64_t)monitor_fd << EXTENT_FILE_SHIFT | from};
}

static void add_layers(struct disk *disk, const struct layer_stack *stack,
                       const struct mask_range *mask)
{
    const struct mask_range *end = mask + stack->mask_count;

    for (size_t i = 0; i < stack->count; i++) {
        uint64_t shown_from = 0;

        for (; mask < end && mask->layer == i; mask++) {
            add_extent(disk, MONITOR_FD_COUNT + i, shown_from, mask->offset);
            shown_from = mask->offset + mask->size;
        }
        add_extent(disk, MONITOR_FD_COUNT + i, shown_from, stack->layers[i].size);
        disk->size += stack->layers[i].size;
    }
}

static int write_index(const struct layer_stack *stack, const struct mask_range *mask,
                       struct monitor_config *config, struct error *err)
{
    /* The table takes one extent, each layer one, and each range splits one in two. */
    SCOPED_FREE struct saved_extent *extents =
        memory_new(1 + stack->count + stack->mask_count, sizeof(*extents));
    struct layer_table table = {LAYER_TABLE_MAGIC, .count = stack->count};
    struct disk disk = {.extents = extents};

    for (size_t i = 0; i < stack->count; i++)
        table.sizes[i] = stack->layers[i].size;
    add_extent(&disk, MONITOR_FD_ROOT, 0, sizeof(table));
    disk.size = LAYER_BLOCK_SIZE;
    add_layers(&disk, stack, mask);
    config->root_size = disk.size;
    config->root_index = (struct saved_range){sizeof(table), disk.count * sizeof(*extents)};

    /* Unsealed, it would let a subverted monitor fill the host's memory. */
    SCOPED_FD int file = memfd_create("layers", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0 || fd_write_at(file, &table, sizeof(table), 0) < 0 ||
        fd_write_at(file, extents, config->root_index.size, config->root_index.offset) < 0 ||
        fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) < 0)
        return fail_errno(err, "cannot join the image's layers");
    return fd_take(&file);
}

int root_disk_describe(int root, const struct layer_files *layers, struct monitor_config *config,
                       int *index, struct error *err)
{
    struct layer_stack stack;
    struct stat info = {0};

    if (!layers) {
        if (root >= 0 && fstat(root, &info) < 0)
            return fail_errno(err, "cannot measure the image");
        config->root_size = (uint64_t)info.st_size;
        return 0;
    }
    if (layer_stack_read(&stack, root, err) < 0)
        return -1;
    if (stack.count != layers->count)
        return fail(err, ERROR_BAD_IMAGE, "the image lists %zu layers, but %zu were opened",
                    stack.count, layers->count);
    SCOPED_FREE struct mask_range *mask = layer_stack_read_mask(&stack, root, err);
    *index = mask ? write_index(&stack, mask, config, err) : -1;
    return *index < 0 ? -1 : 0;
}
