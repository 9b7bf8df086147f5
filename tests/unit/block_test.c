#include "tests/unit/unit.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_mmio.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tests/unit/driver.h"
#include "virtio/block.h"
#include "vmm/base/fd.h"
#include "vmm/monitor/dump.h"
#include "vmm/monitor/saved.h"

#define BLOCK VIRTIO_BLOCK_SIZE
#define BLOCKS 24
#define SECTORS_PER_BLOCK 8
#define HEADER DRIVER_BUFFERS
#define STATUS (HEADER + 32)
#define DATA DRIVER_REGION_SIZE

static struct driver driver;
static struct virtio_block block;
static uint8_t original[BLOCKS * BLOCK];
static int base;
static int overlay;
static long file_system;

/* Takes the place of the C library's. */
int fstatfs(UNUSED int fd, struct statfs *info) /* NOLINT(readability-inconsistent-*) */
{
    *info = (struct statfs){.f_type = file_system};
    return 0;
}

static void attach(int writes_go_to)
{
    virtio_block_destroy(&block);
    driver_detach(&driver);
    assert_int_equal(virtio_block_init(&block, sizeof(original), base, writes_go_to, &driver.err),
                     0);
    driver_attach(&driver, &block.device);
    driver_start(&driver);
}

static int set_up(UNUSED void **state)
{
    uint64_t seed = 7;

    for (size_t i = 0; i < sizeof(original); i++)
        original[i] = (uint8_t)next_random(&seed);
    base = memfd_create("base", MFD_CLOEXEC);
    overlay = memfd_create("overlay", MFD_CLOEXEC);
    assert_int_equal(fd_write_all(base, original, sizeof(original)), 0);
    file_system = TMPFS_MAGIC;
    driver = (struct driver){0};
    attach(overlay);
    return 0;
}

static int tear_down(UNUSED void **state)
{
    virtio_block_destroy(&block);
    driver_detach(&driver);
    close(base);
    close(overlay);
    return 0;
}

/* The data is split at an odd place, as the specification allows. */
static int submit(uint32_t type, uint64_t sector, uint32_t size)
{
    const struct virtio_blk_outhdr header = {.type = type, .sector = sector};
    bool reading = type == VIRTIO_BLK_T_IN;
    const struct driver_buffer buffers[] = {
        {HEADER, sizeof(header), false},
        {DATA, size / 3, reading},
        {DATA + size / 3, size - size / 3, reading},
        {STATUS, 1, true},
    };

    memcpy(driver_at(&driver, HEADER), &header, sizeof(header));
    driver_offer(&driver, 0, buffers, ARRAY_LEN(buffers));
    return driver_notify(&driver, 0);
}

static uint8_t request(uint32_t type, uint64_t sector, uint32_t size)
{
    struct vring_used_elem used;

    assert_true(submit(type, sector, size) >= 0 && driver_take_used(&driver, 0, &used));
    return *(uint8_t *)driver_at(&driver, STATUS);
}

static void assert_base_is_unchanged(void)
{
    uint8_t bytes[sizeof(original)];

    assert_int_equal(fd_read_at(base, bytes, sizeof(bytes), 0), 0);
    assert_memory_equal(bytes, original, sizeof(bytes));
}

static void the_guest_is_told_the_size(UNUSED void **state)
{
    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_CONFIG), BLOCKS * SECTORS_PER_BLOCK);
    assert_int_equal(driver_read(&driver, VIRTIO_MMIO_CONFIG + 20), BLOCK);
}

static void an_overlay_reads_as_one_disk(UNUSED void **state)
{
    uint8_t *data = driver_at(&driver, DATA);
    uint8_t model[sizeof(original)];
    uint64_t seed = 3;

    memcpy(model, original, sizeof(model));
    for (unsigned round = 0; round < 200; round++) {
        size_t first = next_random(&seed) % BLOCKS;
        size_t count = 1 + next_random(&seed) % (BLOCKS - first);
        bool writing = round % 10 == 0;
        uint32_t size = (uint32_t)(writing ? MIN(count, 2) : count) * BLOCK;

        if (writing)
            memcpy(model + first * BLOCK, memset(data, (int)round, size), size);
        assert_int_equal(
            request(writing ? VIRTIO_BLK_T_OUT : VIRTIO_BLK_T_IN, first * SECTORS_PER_BLOCK, size),
            VIRTIO_BLK_S_OK);
        assert_memory_equal(data, model + first * BLOCK, size);
    }
    assert_base_is_unchanged();
}

static void a_read_only_disk_takes_no_write(UNUSED void **state)
{
    attach(-1);
    assert_true(driver_read(&driver, VIRTIO_MMIO_DEVICE_FEATURES) & 1U << VIRTIO_BLK_F_RO);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, BLOCK), VIRTIO_BLK_S_IOERR);
    assert_base_is_unchanged();
}

/* In a template, the guest's memory lies just past the end of its disk. */
static void requests_stay_on_the_disk(UNUSED void **state)
{
    static const uint64_t sectors[] = {
        (BLOCKS - 1) * SECTORS_PER_BLOCK,
        BLOCKS * SECTORS_PER_BLOCK,
        UINT64_C(1) << 55,
        UINT64_MAX - 7,
        1,
    };

    attach(base);
    assert_int_equal(ftruncate(base, 2 * sizeof(original)), 0);
    for (size_t i = 0; i < ARRAY_LEN(sectors); i++) {
        assert_int_equal(request(VIRTIO_BLK_T_IN, sectors[i], 2 * BLOCK), VIRTIO_BLK_S_IOERR);
        assert_int_equal(request(VIRTIO_BLK_T_OUT, sectors[i], 2 * BLOCK), VIRTIO_BLK_S_IOERR);
    }
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, 512), VIRTIO_BLK_S_IOERR);
    assert_base_is_unchanged();
}

static void assert_device_fails(uint32_t type, uint32_t size, int cause)
{
    struct vring_used_elem used;

    assert_int_equal(submit(type, 0, size), -1);
    assert_int_equal(errno, cause);
    assert_int_equal(driver.err.code, ERROR_DISK_FAILED);
    assert_false(driver_take_used(&driver, 0, &used));
}

static void a_failed_read_is_never_completed(UNUSED void **state)
{
    assert_int_equal(ftruncate(base, BLOCK + 1), 0);
    assert_device_fails(VIRTIO_BLK_T_IN, 2 * BLOCK, ENODATA);
}

static void nothing_is_completed_after_a_failed_write(UNUSED void **state)
{
    SCOPED_FD int reader = open(fd_path(overlay).text, O_RDONLY | O_CLOEXEC);

    attach(reader);
    assert_device_fails(VIRTIO_BLK_T_OUT, BLOCK, EBADF);
    assert_int_equal(dup2(overlay, reader), reader);
    driver_start(&driver);
    assert_device_fails(VIRTIO_BLK_T_OUT, BLOCK, EBADF);
}

static void use_overlayfs(void)
{
    file_system = OVERLAYFS_SUPER_MAGIC;
    attach(overlay);
}

static void checksums_change_no_data(void **state)
{
    use_overlayfs();
    an_overlay_reads_as_one_disk(state);
}

static void write_filled(uint64_t index, int byte)
{
    memset(driver_at(&driver, DATA), byte, BLOCK);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, index * SECTORS_PER_BLOCK, BLOCK), VIRTIO_BLK_S_OK);
}

static void a_lost_write_is_never_read(UNUSED void **state)
{
    uint8_t left[BLOCK];

    /* It leaves zeros, or the write before it. */
    for (int byte = 0; byte < 2; byte++) {
        use_overlayfs();
        write_filled(0, 1);
        write_filled(0, 2);
        memset(left, byte, BLOCK);
        assert_int_equal(fd_write_at(overlay, left, BLOCK, 0), 0);
        assert_device_fails(VIRTIO_BLK_T_IN, 2 * BLOCK, EIO);
    }
}

/* A file stands in for the socket. Puts each record's bytes in `saved`. */
static void read_records(int file, uint8_t *saved)
{
    struct save_record record;

    assert_int_equal(lseek(file, 0, SEEK_SET), 0);
    while (fd_read_full(file, &record, sizeof(record)) > 0)
        assert_int_equal(fd_read_full(file, saved + record.offset, record.size), record.size);
}

static void a_snapshot_has_every_write_or_fails(UNUSED void **state)
{
    static uint8_t saved[sizeof(original)];
    SCOPED_FD int file = memfd_create("snapshot", MFD_CLOEXEC);

    /* A base of holes, but for one block */
    assert_int_equal(ftruncate(base, 0) | ftruncate(base, sizeof(original)), 0);
    assert_int_equal(fd_write_at(base, original, BLOCK, (uint64_t)20 * BLOCK), 0);
    use_overlayfs();
    write_filled(3, 7);
    assert_int_equal(saved_list_disk(base, sizeof(original)), 0);
    assert_int_equal(dump_disk(&block, file), 0);
    read_records(file, saved);
    assert_memory_equal(saved + (size_t)3 * BLOCK, driver_at(&driver, DATA), BLOCK);
    assert_memory_equal(saved + (size_t)20 * BLOCK, original, BLOCK);

    assert_int_equal(ftruncate(overlay, 0) | ftruncate(overlay, sizeof(original)), 0);
    assert_int_equal(dump_disk(&block, file), -1);
}

static void other_requests_are_unsupported(UNUSED void **state)
{
    assert_int_equal(request(VIRTIO_BLK_T_DISCARD, 0, 16), VIRTIO_BLK_S_UNSUPP);
}

static void a_request_needs_a_header_and_a_status(UNUSED void **state)
{
    const struct driver_buffer short_header[] = {{HEADER, 15, false}, {STATUS, 1, true}};
    const struct driver_buffer no_status[] = {{HEADER, 16, false}, {STATUS, 0, true}};

    driver_offer(&driver, 0, short_header, 2);
    assert_fault(&driver, driver_notify(&driver, 0), "lacks");
    driver_start(&driver);
    driver_offer(&driver, 0, no_status, 2);
    assert_fault(&driver, driver_notify(&driver, 0), "lacks");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_guest_is_told_the_size),
        TEST(an_overlay_reads_as_one_disk),
        TEST(a_read_only_disk_takes_no_write),
        TEST(requests_stay_on_the_disk),
        TEST(a_failed_read_is_never_completed),
        TEST(nothing_is_completed_after_a_failed_write),
        TEST(checksums_change_no_data),
        TEST(a_lost_write_is_never_read),
        TEST(a_snapshot_has_every_write_or_fails),
        TEST(other_requests_are_unsupported),
        TEST(a_request_needs_a_header_and_a_status),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
