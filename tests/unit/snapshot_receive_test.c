/* The file that is made from a monitor's save stream, and the streams that are refused. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/engine/snapshot_format.h"
#include "vmm/monitor/control.h"

#define PAGE SAVE_PAGE
#define DISK (8 * MIB)
#define STATE (DISK + 64 * MIB)
#define END                                                                                        \
    {                                                                                              \
        0                                                                                          \
    }
#define RECEIVE(...)                                                                               \
    receive((struct save_record[]){__VA_ARGS__},                                                   \
            sizeof((struct save_record[]){__VA_ARGS__}) / sizeof(struct save_record))

static struct error err;
static int file = -1;
static struct statfs file_system;
static time_t seconds_per_look;
static bool disk_only;

int fstatfs(UNUSED int fd, struct statfs *info) /* NOLINT(readability-inconsistent-*) */
{
    *info = file_system;
    return 0;
}

int clock_gettime(UNUSED clockid_t clock,
                  struct timespec *now) /* NOLINT(readability-inconsistent-*) */
{
    static time_t seconds;

    *now = (struct timespec){.tv_sec = seconds += seconds_per_look};
    return 0;
}

static int set_up(UNUSED void **state)
{
    file_system = (struct statfs){.f_frsize = MIB};
    seconds_per_look = 0;
    disk_only = false;
    return 0;
}

/* Sends each record with its bytes, which are all 'x', unless it is too large for the socket. */
static int receive(const struct save_record *records, size_t count)
{
    /* Sizes are rounded up as vm_start() rounds them. */
    const struct snapshot_source source = {
        {STATE - DISK - 1, DISK - 1, 1},
        "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef",
        disk_only,
        .base = -1};
    static char data[2 * SAVE_PAGE];
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    SCOPED_FD int stream = ends[0];
    SCOPED_FD int monitor = ends[1];
    memset(data, 'x', sizeof(data));
    for (size_t i = 0; i < count; i++) {
        assert_int_equal(fd_write_all(monitor, &records[i], sizeof(*records)), 0);
        assert_int_equal(fd_write_all(monitor, data, MIN(records[i].size, sizeof(data))), 0);
    }
    shutdown(monitor, SHUT_WR);
    fd_close(&file);
    file = memfd_create("snapshot", MFD_CLOEXEC);
    if (snapshot_receive(stream, file, &source, &err) == 0)
        return 0;
    assert_int_equal(err.code, ERROR_NOT_SAVED);
    /* The monitor is not left waiting to write. */
    assert_int_equal(recv(monitor, data, 1, MSG_DONTWAIT), 0);
    return -1;
}

static void assert_refused(int status, const char *cause)
{
    assert_int_equal(status, -1);
    assert_contains(err.message, cause);
}

static void records_become_sections(UNUSED void **state)
{
    struct snapshot_header header;

    assert_int_equal(RECEIVE({DISK - PAGE, PAGE, 0}, {DISK, PAGE, 0}, {DISK + PAGE, PAGE, 0},
                             {STATE - PAGE, PAGE, 0}, {STATE, 5, 0}, END),
                     0);
    assert_int_equal(snapshot_read_header(file, false, &header, &err), 0);
    assert_int_equal(header.sections[SECTION_DISK].size, PAGE);
    assert_int_equal(header.sections[SECTION_MEMORY_INDEX].size, 2 * sizeof(struct saved_extent));
    assert_int_equal(header.sections[SECTION_MACHINE].size, 5);
    disk_only = true;
    assert_int_equal(RECEIVE({0, PAGE, 0}, END), 0);
    assert_refused(RECEIVE({DISK, PAGE, 0}, END), "out of bounds");
}

static void records_out_of_bounds_are_refused(UNUSED void **state)
{
    static const struct save_record bad[] = {
        {0, PAGE, 0},
        {PAGE, PAGE, 0}, /* behind the first record, and over it */
        {2 * PAGE + 1, PAGE, 0},
        {2 * PAGE, 1, 0},
        {2 * PAGE, PAGE, EIO},
        {DISK, SAVE_RECORD_MAX + PAGE, 0},
        {DISK - PAGE, 2 * PAGE, 0},
        {STATE - PAGE, 2 * PAGE, 0},
        {STATE, SNAPSHOT_STATE_MAX + 1, 0},
        {STATE + PAGE, PAGE, 0},
        {-PAGE, 2 * PAGE, 0},
    };

    for (size_t i = 0; i < ARRAY_LEN(bad); i++)
        assert_refused(RECEIVE({PAGE, PAGE, 0}, bad[i]), "out of bounds");
}

static void an_unfinished_save_is_refused(UNUSED void **state)
{
    assert_refused(RECEIVE({STATE, 1, 0}), "before the snapshot was complete");
    assert_refused(RECEIVE({STATE, 3 * SAVE_PAGE, 0}), "before the snapshot was complete");
    assert_refused(RECEIVE({0, PAGE, 0}, END), "no machine state");
    assert_refused(RECEIVE({STATE, 1, 0}, {0, 0, ENOMEM}), strerror(ENOMEM));
    assert_refused(RECEIVE({STATE, 1, 0}, {0, 0, UINT32_MAX}), strerror(EIO));
}

static void room_and_time_are_limited(UNUSED void **state)
{
    file_system = (struct statfs){.f_frsize = MIB, .f_blocks = 64, .f_bavail = 4};
    assert_refused(RECEIVE({STATE, 1, 0}, END), "free some space");
    file_system.f_bavail = 64;
    seconds_per_look = 10;
    assert_refused(RECEIVE({0, PAGE, 0}, {DISK, PAGE, 0}, {STATE, 1, 0}, END), "too long");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(records_become_sections, set_up),
        cmocka_unit_test_setup(records_out_of_bounds_are_refused, set_up),
        cmocka_unit_test_setup(an_unfinished_save_is_refused, set_up),
        cmocka_unit_test_setup(room_and_time_are_limited, set_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
