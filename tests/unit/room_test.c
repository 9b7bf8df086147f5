/* The room that is kept in the state folder, and the reserve. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/reserve.h"
#include "vmm/base/room.h"
#include "vmm/base/sparse.h"

#define BLOCK (4 * KIB)

static struct statfs file_system;

/* Takes the place of the C library's. */
int fstatfs(UNUSED int fd, struct statfs *info) /* NOLINT(readability-inconsistent-*) */
{
    *info = file_system;
    return 0;
}

static void pretend(uint64_t size, uint64_t available)
{
    file_system =
        (struct statfs){.f_frsize = BLOCK, .f_blocks = size / BLOCK, .f_bavail = available / BLOCK};
}

/* How large a writer grows before it is refused. */
static uint64_t grow(uint64_t size, uint64_t available)
{
    uint64_t held = 0;

    for (pretend(size, available); room_check(0, held, MIB) == 0; pretend(size, available - held))
        held += MIB;
    assert_int_equal(errno, ENOSPC);
    return held;
}

static void a_small_file_system_keeps_a_share(UNUSED void **state)
{
    assert_int_equal(grow(100 * MIB, 100 * MIB), 75 * MIB);
    assert_int_equal(grow(100 * MIB, 25 * MIB), 15 * MIB);
    assert_int_equal(grow(100 * MIB, 7 * MIB), 0);
}

static void a_large_file_system_keeps_no_more_than_it_needs(UNUSED void **state)
{
    assert_int_equal(grow(4096 * GIB, 100 * GIB), 99 * GIB - 256 * MIB);
    assert_int_equal(grow(4096 * GIB, 306 * MIB), 40 * MIB);
    pretend(0, 0);
    assert_int_equal(room_check(0, GIB, GIB), 0);
}

static void only_units_with_data_are_written(UNUSED void **state)
{
    static const uint8_t data[9 * BLOCK] = {[BLOCK] = 1, [9 * BLOCK - 1] = 2};
    static uint8_t stored[sizeof(data)];

    pretend(0, 0);
    for (uint64_t unit = BLOCK; unit <= 4 * BLOCK; unit *= 2) {
        SCOPED_FD int file = memfd_create("sparse", MFD_CLOEXEC);
        struct sparse_writer writer = {.fd = file};

        assert_int_equal(sparse_write(&writer, data, sizeof(data), MIB, unit), 0);
        assert_int_equal(writer.held, unit + BLOCK);
        assert_int_equal(fd_read_at(file, stored, sizeof(stored), MIB), 0);
        assert_memory_equal(stored, data, sizeof(data));
    }
}

static uint64_t drain(int folder, enum reserve_use use, int cause)
{
    struct stat info;

    for (errno = cause; reserve_release(use);)
        assert_int_equal(errno, cause);
    assert_int_equal(fstatat(folder, RESERVE_FILE, &info, 0), 0);
    return (uint64_t)info.st_size;
}

static void the_last_half_of_the_reserve_is_for_the_keys(UNUSED void **state)
{
    char path[] = "/tmp/mayfly-test-XXXXXX";

    assert_non_null(mkdtemp(path));
    setenv("MAYFLY_HOME", path, 1);
    SCOPED_FD int folder = open(path, O_RDONLY | O_DIRECTORY);
    pretend(0, 0);
    for (int round = 0; round < 2; round++) {
        reserve_fill(folder);
        assert_int_equal(drain(folder, RESERVE_FOR_KEYS, EIO), RESERVE_SIZE);
        assert_int_equal(drain(folder, RESERVE_FOR_RECORDS, ENOSPC), RESERVE_SIZE / 2);
        assert_int_equal(drain(folder, RESERVE_FOR_KEYS, EDQUOT), 0);
    }
    assert_int_equal(unlinkat(folder, RESERVE_FILE, 0), 0);
    assert_int_equal(rmdir(path), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_small_file_system_keeps_a_share),
        cmocka_unit_test(a_large_file_system_keeps_no_more_than_it_needs),
        cmocka_unit_test(only_units_with_data_are_written),
        cmocka_unit_test(the_last_half_of_the_reserve_is_for_the_keys),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
