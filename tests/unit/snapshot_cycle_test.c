/* A monitor's memory and disk through several saves and resumes, with the test as the guest. */
#include "tests/unit/unit.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/engine/snapshot_base.h"
#include "vmm/engine/snapshot_format.h"
#include "vmm/monitor/dump.h"
#include "vmm/monitor/page_map.h"
#include "vmm/monitor/ram.h"
#include "vmm/monitor/saved.h"

#define DIGEST "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define DISK (8 * MIB)
#define MEMORY (64 * MIB)
/* All changes fall in the first 3 MiB, and in as much that spans two batches of the page map. */
#define SPAN (3 * MIB)
#define SECOND_SPAN (31 * MIB)

static const struct vm_size vm_size = {MEMORY, DISK, 1};
static struct error err;
static struct monitor_launch launch;
static struct machine machine = {.config = &launch.config};
static struct vm_snapshot snapshot = {.file = -1, .base = -1};
static uint8_t *ram;
static uint8_t *expected; /* the disk, then the memory */
static uint8_t *original; /* the template's memory */
static uint64_t seed = 17;

/* Out of the way of the monitor's fixed descriptors. */
static int new_file(void)
{
    SCOPED_FD int file = memfd_create("test", 0);

    return fcntl(file, F_DUPFD, 100);
}

static uint8_t *new_memory(size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void resume(void)
{
    launch = monitor_launch_for(MONITOR_CLONE, &vm_size);
    if (ram)
        munmap(ram, MEMORY);
    free((void *)saved_disk.extents);
    free((void *)saved_memory.extents);
    saved_disk = saved_memory = (struct saved_pages){0};
    virtio_block_destroy(&machine.scratch);
    assert_int_equal(
        virtio_block_init(&machine.scratch, DISK, MONITOR_FD_TEMPLATE, MONITOR_FD_TEMPLATE, &err),
        0);
    if (snapshot.file < 0) {
        assert_int_equal(saved_list_disk(MONITOR_FD_TEMPLATE, DISK), 0);
    } else {
        assert_int_equal(snapshot_check(&snapshot, &err), 0);
        assert_int_equal(snapshot_hand_over(&snapshot, &launch, &err), 0);
        dup2(snapshot.file, MONITOR_FD_SNAPSHOT);
        machine.scratch.read_base = saved_read_disk;
    }
    assert_int_equal(saved_open(&launch.config, &err), 0);
    assert_non_null(ram = ram_map(&launch.config, &err));
    machine.memory.regions[0].host = ram;
}

static void *dump(void *stream)
{
    const int fd = *(int *)stream;
    const bool sent = dump_disk(&machine.scratch, fd) == 0 &&
                      dump_memory(&machine, (const uint8_t *)"state", 5, fd) == 0;
    struct error ignored;

    (void)!dump_end(&machine.scratch, fd, sent, &ignored);
    return NULL;
}

/* Returns how much memory the snapshot holds. */
static uint64_t save(void)
{
    const struct snapshot_source source = {vm_size, DIGEST, .base = snapshot.base};
    struct snapshot_header header;
    pthread_t monitor;
    int ends[2];

    fd_close(&snapshot.file);
    snapshot.file = new_file();
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(pthread_create(&monitor, NULL, dump, &ends[1]), 0);
    assert_int_equal(snapshot_receive(ends[0], snapshot.file, &source, &err), 0);
    close(ends[0]);
    pthread_join(monitor, NULL);
    close(ends[1]);
    assert_int_equal(snapshot_read_header(snapshot.file, false, &header, &err), 0);
    return snapshot_section_offset(&header, SECTION_MEMORY_INDEX) -
           roundup(snapshot_section_offset(&header, SECTION_MEMORY), SNAPSHOT_ALIGNMENT);
}

static size_t random_offset(void)
{
    return next_random(&seed) % SPAN + next_random(&seed) % 2 * SECOND_SPAN;
}

/* Some runs become zeros, and some become again what the template has. */
static void change_memory(void)
{
    for (int i = 0; i < 40; i++) {
        const size_t at = random_offset();
        const size_t size = next_random(&seed) % (i % 4 ? 9000 : 700000);

        if (i % 5 == 0)
            memcpy(expected + DISK + at, original + at, size);
        else
            memset(expected + DISK + at, i % 3 ? i : 0, size);
        memcpy(ram + at, expected + DISK + at, size);
    }
}

static uint64_t size_of_difference(void)
{
    const size_t page = (size_t)getpagesize();
    uint64_t size = 0;

    for (size_t at = 0; at < MEMORY; at += page)
        size += memcmp(expected + DISK + at, original + at, page) ? page : 0;
    return size;
}

static void assert_unchanged(void)
{
    static uint8_t disk[DISK];
    struct iovec parts[] = {{disk, 5000}, {disk + 5000, DISK - 5000}};

    memset(disk, 1, DISK);
    assert_int_equal(virtio_block_read(&machine.scratch, 0, (struct virtio_span){parts, 2, DISK}),
                     0);
    assert_true(memcmp(disk, expected, DISK) == 0 && memcmp(ram, expected + DISK, MEMORY) == 0);
}

static int make_template(UNUSED void **state)
{
    struct base_seal seal;

    for (int fd = MONITOR_FD_CONTROL; fd < MONITOR_FD_COUNT; fd++)
        dup2(STDERR_FILENO, fd);
    expected = new_memory(DISK + MEMORY);
    original = new_memory(MEMORY);
    dup2(snapshot.base = new_file(), MONITOR_FD_TEMPLATE);
    assert_int_equal(ftruncate(snapshot.base, DISK + MEMORY), 0);
    for (int i = 1; i < 60; i++) {
        const size_t at = i % 3 ? DISK + random_offset() : next_random(&seed) % (DISK - 50000);
        assert_int_equal(fd_write_at(snapshot.base, memset(expected + at, i, 50000), 50000, at), 0);
    }
    assert_int_equal(base_seal(snapshot.base, &vm_size, &seal), 0);
    assert_int_equal(fd_read_at(snapshot.base, original, MEMORY, DISK), 0);
    resume();
    return 0;
}

static void cycle(void)
{
    for (int round = 0; round < 2; round++) {
        change_memory();
        assert_int_equal(save(), size_of_difference());
        resume();
    }
    assert_unchanged();
}

static void with_no_page_map_a_save_holds_just_the_difference(UNUSED void **state)
{
    cycle();
}

static void with_a_page_map_it_holds_the_same(UNUSED void **state)
{
    SCOPED_FD int map = open("/proc/self/pagemap", O_RDONLY);
    bool written;
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    dup2(ends[1], MONITOR_FD_CONTROL);
    assert_int_equal(message_send(ends[0], "", 1, &(struct message_fds){{map}, 1}, 0), 0);
    assert_int_equal(page_map_receive(&err), 0);
    assert_false(page_map_find_written(new_memory(MIB), 1, &written));
    cycle();
}

static void a_flat_snapshot_needs_no_base(UNUSED void **state)
{
    const int flat = new_file();

    assert_int_equal(snapshot_flatten(&snapshot, true, flat, &err), 0);
    snapshot = (struct vm_snapshot){flat, -1, false};
    resume();
    assert_false(has_template(&launch.config));
    assert_unchanged();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_no_page_map_a_save_holds_just_the_difference),
        cmocka_unit_test(with_a_page_map_it_holds_the_same),
        cmocka_unit_test(a_flat_snapshot_needs_no_base),
    };

    return cmocka_run_group_tests(tests, make_template, NULL);
}
