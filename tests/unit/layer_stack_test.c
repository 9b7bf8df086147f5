/* The stack file, and sets of open layers. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/layer_files.h"

#define BLOCK LAYER_BLOCK_SIZE

static struct error err;
static char path[] = "/tmp/mayfly-layers-XXXXXX";
static int folder;
static struct layer_stack all;

/* A stack file of `count` of the folder's layers, from the one at `first`. */
static int make_root(size_t first, size_t count)
{
    struct layer_stack stack = {.count = count};
    const int root = memfd_create("stack", 0);

    for (size_t i = 0; i < count; i++)
        stack.layers[i] = all.layers[(first + i) % LAYERS_MAX];
    assert_int_equal(layer_stack_write(&stack, NULL, root, &err), 0);
    return root;
}

/* Each layer starts with its index. */
static void write_layer(uint8_t index, off_t size)
{
    const struct layer_name name = layer_name(&all.layers[index]);

    unlinkat(folder, name.text, 0);
    SCOPED_FD int file = openat(folder, name.text, O_WRONLY | O_CREAT, 0600);
    assert_true(write(file, &index, 1) == 1 && ftruncate(file, size) == 0);
}

static void assert_in_order(const struct layer_files *layers, size_t count)
{
    assert_int_equal(layer_files_count(layers), count);
    for (size_t i = 0; i < count; i++) {
        uint8_t index;

        assert_int_equal(fd_read_at(layers->fds[i], &index, 1, 0), 0);
        assert_int_equal(index, i);
    }
}

static void the_file_is_laid_out_as_documented(UNUSED void **state)
{
    const struct layer_stack stack = {2, 1, {{{0xab}, BLOCK}, {{0xcd}, 2 * BLOCK}}};
    /* clang-format off */
    const uint64_t words[] = {
        0x6c2d796c6679616d, 0x7372657961, 1 | UINT64_C(2) << 32, 1, /* "mayfly-layers" */
        0xab, 0, 0, 0, BLOCK,
        0xcd, 0, 0, 0, 2 * BLOCK,
        1, 7, 9,
    };
    /* clang-format on */
    SCOPED_FD int file = memfd_create("stack", 0);
    char written[sizeof(words) + 1];

    assert_int_equal(layer_stack_write(&stack, &(struct mask_range){1, 7, 9}, file, &err), 0);
    assert_int_equal(read(file, written, sizeof(written)), sizeof(words));
    assert_memory_equal(written, words, sizeof(words));
    assert_string_equal(layer_name(&stack.layers[0]).text,
                        "ab00000000000000000000000000000000000000000000000000000000000000.sqfs");
}

static void each_kind_of_damage_is_refused(UNUSED void **state)
{
    static const struct {
        size_t word;
        uint64_t value;
        const char *said;
    } changes[] = {
        {2, 2 | UINT64_C(2) << 32, "later release"},
        {2, 1 | UINT64_C(1) << 32, "their number"},
        {2, 1 | UINT64_C(129) << 32, "their number"},
        {3, MASK_RANGES_MAX + 1, "size of its mask"},
        {3, 1, "its size"},
        {8, 0, "a layer's size"},
        {8, BLOCK + 512, "a layer's size"},
        {8, LAYER_SIZE_MAX + BLOCK, "a layer's size"},
        {14, 2, "in its mask"},
        {16, 0, "in its mask"},
        {17, 0, "in its mask"},
        {18, 19, "in its mask"},
        {18, BLOCK, "in its mask"},
        {19, BLOCK - 19, "in its mask"},
        {19, UINT64_MAX - 19, "in its mask"},
    };
    const struct mask_range sound[] = {{1, 10, 10}, {1, 20, BLOCK - 20}};
    struct layer_stack stack;

    for (size_t i = 0; i < ARRAY_LEN(changes); i++) {
        SCOPED_FD int file = memfd_create("stack", 0);

        stack = (struct layer_stack){2, 2, {{.size = BLOCK}, {.size = BLOCK}}};
        assert_int_equal(layer_stack_write(&stack, sound, file, &err), 0);
        assert_int_equal(fd_write_at(file, &changes[i].value, 8, 8 * changes[i].word), 0);
        if (layer_stack_read(&stack, file, &err) == 0)
            assert_null(layer_stack_read_mask(&stack, file, &err));
        assert_int_equal(err.code, ERROR_BAD_IMAGE);
        assert_contains(err.message, changes[i].said);
    }
}

static void any_other_file_is_a_flat_image(UNUSED void **state)
{
    SCOPED_FD int file = memfd_create("flat", 0);
    const struct layer_files *layers = &(struct layer_files){0};

    assert_int_equal(write(file, "hsqs", 4), 4);
    assert_int_equal(layer_files_open(&layers, file, -1, &err), 0);
    assert_null(layers);
}

static void openers_share_a_set_until_a_file_is_replaced(UNUSED void **state)
{
    SCOPED_FD int root = make_root(0, 3);
    SCOPED_LAYERS const struct layer_files *first = NULL;
    SCOPED_LAYERS const struct layer_files *second = NULL;
    SCOPED_LAYERS const struct layer_files *third = NULL;

    assert_int_equal(layer_files_open(&first, root, folder, &err), 0);
    assert_int_equal(layer_files_open(&second, root, folder, &err), 0);
    assert_ptr_equal(first, second);
    write_layer(1, BLOCK);
    assert_int_equal(layer_files_open(&third, root, folder, &err), 0);
    assert_ptr_not_equal(first, third);

    const int fd = first->fds[2];
    layer_files_release(&first);
    assert_in_order(second, 3);
    layer_files_release(&second);
    assert_int_equal(fcntl(fd, F_GETFD), -1);
}

static void a_missing_or_shortened_layer_is_named(UNUSED void **state)
{
    SCOPED_FD int root = make_root(0, 3);
    const struct layer_files *layers;

    write_layer(2, BLOCK - 1);
    assert_int_equal(layer_files_open(&layers, root, folder, &err), -1);
    assert_true(err.code == ERROR_BAD_IMAGE && !layers);
    assert_int_equal(unlinkat(folder, layer_name(&all.layers[2]).text, 0), 0);
    assert_int_equal(layer_files_open(&layers, root, folder, &err), -1);
    assert_int_equal(err.code, ERROR_IMAGE_NOT_FOUND);
    assert_contains(err.message, layer_name(&all.layers[2]).text);
    write_layer(2, BLOCK);
}

static void layers_leave_descriptors_for_other_work(UNUSED void **state)
{
    const struct layer_files *sets[4];

    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}), 0);
    for (size_t i = 0; i < ARRAY_LEN(sets); i++) {
        SCOPED_FD int root = make_root(i, LAYERS_MAX);
        assert_int_equal(layer_files_open(&sets[i], root, folder, &err), i < 3 ? 0 : -1);
    }
    assert_int_equal(err.code, ERROR_OVERLOADED);
    layer_files_release(&sets[0]);
    SCOPED_FD int root = make_root(3, LAYERS_MAX);
    assert_int_equal(layer_files_open(&sets[3], root, folder, &err), 0);
    for (size_t i = 0; i < ARRAY_LEN(sets); i++)
        layer_files_release(&sets[i]);
}

static void a_set_of_any_size_crosses_a_socket(UNUSED void **state)
{
    static const size_t counts[] = {0, 2, MESSAGE_FDS_MAX, MESSAGE_FDS_MAX + 1, LAYERS_MAX};
    SCOPED_MESSAGE_FDS struct message_fds ends = {.count = 2};

    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.fds), 0);
    for (size_t i = 0; i < ARRAY_LEN(counts); i++) {
        SCOPED_FD int root = counts[i] ? make_root(0, counts[i]) : memfd_create("flat", 0);
        SCOPED_LAYERS const struct layer_files *sent = NULL;
        SCOPED_LAYERS const struct layer_files *received = NULL;
        SCOPED_MESSAGE_FDS struct message_fds fds = {0};

        assert_int_equal(layer_files_open(&sent, root, folder, &err), 0);
        assert_int_equal(layer_files_send(ends.fds[0], &(struct message_fds){{root}, 1}, sent), 0);
        assert_int_equal(layer_files_receive(ends.fds[1], &fds, &received), 0);
        assert_int_equal(fds.count, 1);
        assert_in_order(received, counts[i]);
    }
}

static void a_sender_that_lies_is_refused(UNUSED void **state)
{
    static const struct {
        uint8_t count;
        uint8_t sent;
        int cause;
    } lies[] = {{LAYERS_MAX + 1, 8, EBADMSG}, {2, 1, EBADMSG}, {2, 3, EBADMSG}, {9, 8, EPIPE}};

    for (size_t i = 0; i < ARRAY_LEN(lies); i++) {
        const struct message_fds batch = {{2, 2, 2, 2, 2, 2, 2, 2}, lies[i].sent};
        SCOPED_MESSAGE_FDS struct message_fds ends = {.count = 2};
        SCOPED_MESSAGE_FDS struct message_fds fds = {0};
        const struct layer_files *layers;

        assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.fds), 0);
        assert_int_equal(message_send(ends.fds[0], &lies[i].count, 1, NULL, 0), 0);
        assert_int_equal(message_send(ends.fds[0], &lies[i].count, 1, &batch, 0), 0);
        fd_close(&ends.fds[0]);
        assert_int_equal(layer_files_receive(ends.fds[1], &fds, &layers), -1);
        assert_true(errno == lies[i].cause && !layers);
    }
}

static int set_up(UNUSED void **state)
{
    folder = open(mkdtemp(path), O_RDONLY | O_DIRECTORY);
    for (uint8_t i = 0; i < LAYERS_MAX; i++) {
        all.layers[i] = (struct stack_layer){{i}, BLOCK};
        write_layer(i, BLOCK);
    }
    return 0;
}

static int tear_down(UNUSED void **state)
{
    for (size_t i = 0; i < LAYERS_MAX; i++)
        unlinkat(folder, layer_name(&all.layers[i]).text, 0);
    return rmdir(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_file_is_laid_out_as_documented),
        cmocka_unit_test(each_kind_of_damage_is_refused),
        cmocka_unit_test(any_other_file_is_a_flat_image),
        cmocka_unit_test(openers_share_a_set_until_a_file_is_replaced),
        cmocka_unit_test(a_missing_or_shortened_layer_is_named),
        cmocka_unit_test(layers_leave_descriptors_for_other_work),
        cmocka_unit_test(a_set_of_any_size_crosses_a_socket),
        cmocka_unit_test(a_sender_that_lies_is_refused),
    };

    return cmocka_run_group_tests(tests, set_up, tear_down);
}
