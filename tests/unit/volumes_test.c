/* The block device for volumes, and what a request or a policy may say about them. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/driver.h"
#include "virtio/volumes.h"
#include "vmm/base/fd.h"
#include "vmm/policy/volume_rules.h"
#include "vmm/protocol/protocol.h"

#define BLOCK VIRTIO_BLOCK_SIZE
#define SIZE (4 * BLOCK)
#define HEADER DRIVER_BUFFERS
#define STATUS (HEADER + 32)
#define DATA DRIVER_REGION_SIZE

_Static_assert(VOLUMES_MAX == VIRTIO_VOLUMES_MAX && VOLUME_STRIDE == VIRTIO_VOLUME_STRIDE,
               "the agent and the device agree");

static struct driver driver;
static struct virtio_volumes volumes;
static int files[2];
static int synced[2];
static int sync_error;

/* Takes the place of the C library's. */
int fdatasync(int fd) /* NOLINT(readability-inconsistent-*) */
{
    synced[fd == files[1]]++;
    errno = sync_error;
    return sync_error ? -1 : 0;
}

static void start(unsigned awaited)
{
    driver = (struct driver){0};
    assert_int_equal(virtio_volumes_init(&volumes, awaited, &driver.err), 0);
    driver_attach(&driver, &volumes.block.device);
    driver_start(&driver);
    sync_error = synced[0] = synced[1] = 0;
    for (size_t i = 0; i < ARRAY_LEN(files); i++) {
        files[i] = memfd_create("volume", MFD_CLOEXEC);
        assert_int_equal(ftruncate(files[i], SIZE), 0);
    }
}

static int stop(UNUSED void **state)
{
    driver_detach(&driver);
    close(files[0]);
    close(files[1]);
    return 0;
}

static void attach(size_t index, bool read_only)
{
    assert_int_equal(virtio_volumes_attach(&volumes, files[index], SIZE, read_only, &driver.err),
                     0);
}

static int submit(uint32_t type, uint64_t offset, uint32_t size)
{
    const struct virtio_blk_outhdr header = {.type = type, .sector = offset / 512};
    const struct driver_buffer data = {DATA, size, type == VIRTIO_BLK_T_IN};
    const struct driver_buffer status = {STATUS, 1, true};
    const struct driver_buffer buffers[] = {
        {HEADER, sizeof(header), false}, size ? data : status, status};

    memcpy(driver_at(&driver, HEADER), &header, sizeof(header));
    driver_offer(&driver, 0, buffers, size ? 3 : 2);
    return driver_notify(&driver, 0);
}

static bool is_answered(void)
{
    return driver_take_used(&driver, 0, &(struct vring_used_elem){0});
}

static uint8_t request(uint32_t type, uint64_t offset, uint32_t size)
{
    assert_true(submit(type, offset, size) >= 0 && is_answered());
    return *(uint8_t *)driver_at(&driver, STATUS);
}

static char byte_of(size_t index, uint64_t offset)
{
    char byte;

    assert_int_equal(fd_read_at(files[index], &byte, 1, offset), 0);
    return byte;
}

static void a_request_reaches_only_its_own_volume(UNUSED void **state)
{
    static const uint64_t outside[] = {SIZE - BLOCK,
                                       SIZE,
                                       VIRTIO_VOLUME_STRIDE - BLOCK,
                                       2 * VIRTIO_VOLUME_STRIDE,
                                       8 * VIRTIO_VOLUME_STRIDE,
                                       UINT64_MAX - BLOCK + 1};

    start(0);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 0, BLOCK), VIRTIO_BLK_S_IOERR);
    attach(0, false);
    attach(1, false);
    memset(driver_at(&driver, DATA), 'x', (size_t)2 * BLOCK);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, VIRTIO_VOLUME_STRIDE + BLOCK, BLOCK),
                     VIRTIO_BLK_S_OK);
    assert_int_equal(byte_of(1, BLOCK), 'x');
    for (size_t i = 0; i < ARRAY_LEN(outside); i++) {
        assert_int_equal(request(VIRTIO_BLK_T_OUT, outside[i], 2 * BLOCK), VIRTIO_BLK_S_IOERR);
        assert_int_equal(request(VIRTIO_BLK_T_IN, outside[i], 2 * BLOCK), VIRTIO_BLK_S_IOERR);
    }
    for (uint64_t offset = 0; offset < SIZE; offset += BLOCK)
        assert_int_equal(byte_of(0, offset), 0);
    assert_int_equal(lseek(files[0], 0, SEEK_END), SIZE);
}

static void a_reader_cannot_write(UNUSED void **state)
{
    start(0);
    attach(0, true);
    memset(driver_at(&driver, DATA), 'x', BLOCK);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, BLOCK), VIRTIO_BLK_S_IOERR);
    assert_int_equal(byte_of(0, 0), 0);
    assert_int_equal(request(VIRTIO_BLK_T_IN, 0, BLOCK), VIRTIO_BLK_S_OK);
}

static void a_flush_syncs_what_was_written(UNUSED void **state)
{
    start(0);
    assert_true(volumes.block.device.features >> VIRTIO_BLK_F_FLUSH & 1);
    attach(0, false);
    attach(1, false);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, VIRTIO_VOLUME_STRIDE, BLOCK), VIRTIO_BLK_S_OK);
    assert_int_equal(synced[1], 0);
    assert_int_equal(request(VIRTIO_BLK_T_FLUSH, 0, 0), VIRTIO_BLK_S_OK);
    assert_true(synced[0] == 0 && synced[1] == 1);
}

static void a_flush_that_fails_is_never_answered(UNUSED void **state)
{
    start(0);
    attach(0, false);
    assert_int_equal(request(VIRTIO_BLK_T_OUT, 0, BLOCK), VIRTIO_BLK_S_OK);
    sync_error = EIO;
    assert_int_equal(submit(VIRTIO_BLK_T_FLUSH, 0, 0), -1);
    assert_int_equal(driver.err.code, ERROR_DISK_FAILED);
    assert_false(is_answered());
}

static void a_resumed_guest_waits_for_its_volumes(UNUSED void **state)
{
    start(2);
    attach(0, false);
    assert_true(submit(VIRTIO_BLK_T_IN, VIRTIO_VOLUME_STRIDE, BLOCK) >= 0 && !is_answered());
    attach(1, false);
    assert_true(virtio_mmio_run(&driver.mmio, &driver.err) >= 0 && is_answered());
    assert_int_equal(*(uint8_t *)driver_at(&driver, STATUS), VIRTIO_BLK_S_OK);
}

/* Whatever is accepted has a name that is one file's, and a plain absolute path. */
static void mounts_are_parsed_strictly(UNUSED void **state)
{
    static const char *const pieces[] = {"a", ":", "/", "..", ".", ":ro", ":RW", "dev", " ", ":/"};
    struct volume_mount mount;
    struct error err;
    uint64_t seed = 5;
    int accepted = 0;

    assert_int_equal(volume_mount_parse("a.b:/x//y/../z/:ro", &mount, &err), 0);
    assert_true(!strcmp(mount.name, "a.b") && !strcmp(mount.path, "/x/z") && mount.read_only);
    for (int round = 0; round < 50000; round++) {
        char text[64] = "";
        char *end = text;

        for (uint64_t count = next_random(&seed) % 8; count > 0; count--)
            end = stpcpy(end, pieces[next_random(&seed) % ARRAY_LEN(pieces)]);
        if (volume_mount_parse(text, &mount, &err) < 0) {
            assert_int_equal(err.code, ERROR_BAD_USAGE);
            continue;
        }
        accepted++;
        assert_true(*mount.name && *mount.name != '.' && !strpbrk(mount.name, "/: "));
        assert_true(mount.path[0] == '/' && mount.path[1] && !strstr(mount.path, "/../") &&
                    strcmp(mount.path, "/dev") != 0 && !strchr(mount.path, ':'));
    }
    assert_true(accepted > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_request_reaches_only_its_own_volume, stop),
        cmocka_unit_test_teardown(a_reader_cannot_write, stop),
        cmocka_unit_test_teardown(a_flush_syncs_what_was_written, stop),
        cmocka_unit_test_teardown(a_flush_that_fails_is_never_answered, stop),
        cmocka_unit_test_teardown(a_resumed_guest_waits_for_its_volumes, stop),
        cmocka_unit_test(mounts_are_parsed_strictly),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
