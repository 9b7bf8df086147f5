/* The disk that joins an image's layers: the engine's index, read back by the monitor's code. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/engine/root_disk.h"
#include "vmm/monitor/disks.h"
#include "vmm/monitor/saved.h"
#include "vmm/protocol/layer_table.h"

#define BLOCK ((uint64_t)LAYER_BLOCK_SIZE)
#define BLOCKS_MAX 3
#define RANGES_MAX 6 /* in each layer */
#define DISK_MAX ((1 + LAYERS_MAX * BLOCKS_MAX) * BLOCK)

static struct error err;
static uint64_t seed = 19;
static struct layer_stack stack;
static struct mask_range mask[LAYERS_MAX * RANGES_MAX];
static struct layer_files layers;
static struct monitor_config config;
static struct virtio_block root;
static uint8_t expected[DISK_MAX];

/* Makes `fd` a new file that has these bytes. */
static void put_file(int fd, const void *data, size_t size)
{
    SCOPED_FD int file = memfd_create("test", 0);

    assert_int_equal(fd_write_at(file, data, size, 0), 0);
    assert_int_equal(dup2(file, fd), fd);
}

/* Ranges often touch each other, and the ends of the layer. */
static void mask_at_random(size_t layer, uint8_t *bytes, uint64_t size)
{
    uint64_t at = 0;

    for (uint64_t left = next_random(&seed) % (RANGES_MAX + 1); left > 0; left--) {
        at += next_random(&seed) % 2 * (next_random(&seed) % BLOCK);
        if (at >= size)
            return;
        const uint64_t wanted = 1 + next_random(&seed) % (next_random(&seed) % 2 ? 3 : 2 * BLOCK);
        const uint64_t length = MIN(wanted, size - at);
        mask[stack.mask_count++] = (struct mask_range){layer, at, length};
        memset(bytes + at, 0, length);
        at += length;
    }
}

/* Returns the disk's size. No byte of a layer is zero, so every zero is the mask's. */
static uint64_t make_layers(size_t count)
{
    struct layer_table table = {LAYER_TABLE_MAGIC, .count = count};
    uint64_t at = BLOCK;

    stack = (struct layer_stack){.count = layers.count = count};
    for (size_t i = 0; i < count; i++) {
        const uint64_t size = (1 + next_random(&seed) % BLOCKS_MAX) * BLOCK;

        for (size_t byte = 0; byte < size; byte++)
            expected[at + byte] = (uint8_t)(1 + next_random(&seed) % 255);
        put_file(layers.fds[i] = MONITOR_FD_COUNT + (int)i, expected + at, size);
        memset(stack.layers[i].sha256, 0xee, SHA256_SIZE);
        stack.layers[i].size = table.sizes[i] = size;
        mask_at_random(i, expected + at, size);
        at += size;
    }
    memset(expected, 0, BLOCK);
    memcpy(expected, &table, sizeof(table));
    return at;
}

static int describe(int *index)
{
    SCOPED_FD int file = memfd_create("stack", 0);

    config = (struct monitor_config){.disk = MIB};
    assert_int_equal(layer_stack_write(&stack, mask, file, &err), 0);
    return root_disk_describe(file, &layers, &config, index, &err);
}

static void start_monitor(void)
{
    SCOPED_FD int index = -1;
    struct virtio_block scratch;

    free((void *)saved_root.extents);
    assert_int_equal(describe(&index), 0);
    assert_int_equal(dup2(index, MONITOR_FD_ROOT), MONITOR_FD_ROOT);
    assert_int_equal(saved_open(&config, &err), 0);
    assert_int_equal(disks_init(&config, &root, &scratch, &err), 0);
    virtio_block_destroy(&scratch);
}

/* The guest's buffer has two parts, and starts dirty. */
static int read_disk(uint64_t offset, size_t size, uint8_t *data)
{
    const size_t first = next_random(&seed) % size;
    struct iovec parts[] = {{memset(data, 0xaa, size), first}, {data + first, size - first}};

    return virtio_block_read(&root, offset, (struct virtio_span){parts, 2, size});
}

static void the_guest_reads_the_table_and_each_layer_less_its_mask(UNUSED void **state)
{
    static uint8_t data[DISK_MAX];

    for (int round = 0; round < 100; round++) {
        const uint64_t size = make_layers(round ? 2 + next_random(&seed) % 5 : LAYERS_MAX);

        start_monitor();
        assert_int_equal(root.size, size);
        assert_int_equal(read_disk(0, size, data), 0);
        assert_memory_equal(data, expected, size);
        for (uint64_t at = 0; at < size; at += BLOCK) {
            assert_int_equal(read_disk(at, BLOCK, data), 0);
            assert_memory_equal(data, expected + at, BLOCK);
        }
    }
}

static void a_layer_that_was_cut_short_ends_the_vm(UNUSED void **state)
{
    uint8_t data[BLOCK];

    make_layers(2);
    stack.mask_count = 0;
    start_monitor();
    assert_int_equal(ftruncate(layers.fds[0], 1), 0);
    assert_int_equal(read_disk(BLOCK, BLOCK, data), -1);
    assert_int_equal(virtio_block_check(&root, &err), -1);
}

static void the_monitor_cannot_write_to_its_index(UNUSED void **state)
{
    make_layers(2);
    start_monitor();
    assert_true(pwrite(MONITOR_FD_ROOT, "x", 1, 0) == -1 && errno == EPERM);
    assert_true(pwrite(MONITOR_FD_ROOT, "x", 1, MIB) == -1 && errno == EPERM);
}

static void the_layers_must_be_as_many_as_the_stack_lists(UNUSED void **state)
{
    int index = -1;

    make_layers(3);
    layers.count = 2;
    assert_int_equal(describe(&index), -1);
    assert_true(err.code == ERROR_BAD_IMAGE && index == -1);
}

static void a_flat_image_is_its_own_disk(UNUSED void **state)
{
    int index = -1;

    config = (struct monitor_config){0};
    put_file(MONITOR_FD_ROOT, expected, 3 * BLOCK);
    assert_int_equal(root_disk_describe(MONITOR_FD_ROOT, NULL, &config, &index, &err), 0);
    assert_true(index == -1 && config.root_size == 3 * BLOCK && config.root_index.size == 0);
}

/* Keeps other files off the monitor's fixed descriptors. */
static int set_up(UNUSED void **state)
{
    for (int fd = MONITOR_FD_CONTROL; fd < MONITOR_FD_COUNT + LAYERS_MAX; fd++)
        dup2(STDERR_FILENO, fd);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_guest_reads_the_table_and_each_layer_less_its_mask),
        cmocka_unit_test(a_layer_that_was_cut_short_ends_the_vm),
        cmocka_unit_test(the_monitor_cannot_write_to_its_index),
        cmocka_unit_test(the_layers_must_be_as_many_as_the_stack_lists),
        cmocka_unit_test(a_flat_image_is_its_own_disk),
    };

    return cmocka_run_group_tests(tests, set_up, NULL);
}
