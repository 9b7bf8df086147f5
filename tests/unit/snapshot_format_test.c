/* Version 1 of the snapshot file, and what becomes of one that is damaged or hostile. */
#include "tests/unit/unit.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/check_stamp.h"
#include "vmm/engine/snapshot_base.h"
#include "vmm/engine/snapshot_format.h"

#define PAGE 4096
#define DIGEST "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define DISK (8 * MIB)
#define MEMORY (64 * MIB)
#define BASE_CHECKSUM 0x6a33368a

/* Where the example's parts are. */
enum {
    AT_DISK = 8192,
    AT_DISK_INDEX = AT_DISK + 3 * PAGE,
    AT_SESSION = AT_DISK_INDEX + 2 * 24,
    AT_PADDING = AT_SESSION + 2,
    AT_MEMORY = 65536,
    AT_MEMORY_INDEX = AT_MEMORY + PAGE,
    AT_MACHINE = AT_MEMORY_INDEX + 24,
    AT_END = AT_MACHINE + 5,
};

static struct error err;
static struct vm_snapshot snapshot = {.file = -1, .base = -1};
static uint8_t bytes[AT_END];

static void put(size_t offset, uint64_t number, size_t width)
{
    for (size_t i = 0; i < width; i++)
        bytes[offset + i] = (uint8_t)(number >> 8 * i);
}

static void put_text(size_t at, const char *text)
{
    while (*text)
        bytes[at++] = (uint8_t)*text++;
}

static void put_extent(size_t offset, uint64_t start, uint64_t size, uint64_t position)
{
    put(offset, start, 8);
    put(offset + 8, size, 8);
    put(offset + 16, position, 8);
}

static void put_checksums(void)
{
    static const size_t starts[] = {AT_DISK,         AT_DISK_INDEX, AT_SESSION, AT_PADDING,
                                    AT_MEMORY_INDEX, AT_MACHINE,    AT_END};

    for (size_t i = 0; i + 1 < ARRAY_LEN(starts); i++) {
        put(128 + 16 * i, starts[i + 1] - starts[i], 8);
        put(136 + 16 * i, crc32_z(0, bytes + starts[i], starts[i + 1] - starts[i]), 4);
    }
    put(16, crc32_z(0, bytes + 20, 4096 - 20), 4);
    memcpy(bytes + 4096, bytes, 4096);
}

static void store(size_t size)
{
    assert_int_equal(ftruncate(snapshot.file, (off_t)size), 0);
    assert_int_equal(fd_write_at(snapshot.file, bytes, size, 0), 0);
}

static void write_page(int file, uint64_t offset, int letter)
{
    char page[PAGE];

    assert_int_equal(fd_write_at(file, memset(page, letter, PAGE), PAGE, offset), 0);
}

/* Writes the example byte by byte, as docs/snapshot-format.md says, and with none of the code that
 * is under test. If this has to change, the format has: give it a new version. */
static int set_up(UNUSED void **state)
{
    fd_close(&snapshot.file);
    fd_close(&snapshot.base);
    snapshot = (struct vm_snapshot){memfd_create("snapshot", 0), memfd_create("base", 0), false};
    write_page(snapshot.base, DISK, 'b');
    write_page(snapshot.base, DISK + MIB, 'b');
    write_page(snapshot.base, DISK + MEMORY - PAGE, 'b');
    memset(bytes, 0, sizeof(bytes));
    put_text(0, "mayfly-base");
    put(12, BASE_CHECKSUM, 4);
    put(16, DISK, 8);
    put(24, MEMORY, 8);
    assert_int_equal(fd_write_at(snapshot.base, bytes, 32, DISK + MEMORY + 100), 0);

    memset(bytes, 0, sizeof(bytes));
    put_text(0, "mayfly-snapshot");
    put(20, 1, 4);
    put(24, arch_elf_machine, 4);
    put(28, 2, 4);
    put(32, MEMORY, 8);
    put(40, DISK, 8);
    put_text(48, DIGEST);
    put(120, 1, 4);
    put(124, BASE_CHECKSUM, 4);
    memset(bytes + AT_DISK, 'd', 3 * PAGE);
    put_extent(AT_DISK_INDEX, 0, 2 * PAGE, AT_DISK);
    put_extent(AT_DISK_INDEX + 24, DISK - PAGE, PAGE, AT_DISK + 2 * PAGE);
    put_text(AT_SESSION, "{}");
    memset(bytes + AT_MEMORY, 'm', PAGE);
    put_extent(AT_MEMORY_INDEX, MIB, PAGE, AT_MEMORY);
    put_text(AT_MACHINE, "state");
    put_checksums();
    store(AT_END);
    return 0;
}

static void assert_holds(int file, size_t size)
{
    static uint8_t found[AT_END + 1];

    assert_int_equal(pread(file, found, sizeof(found), 0), size);
    assert_memory_equal(found, bytes, size);
}

static enum error_code check(bool disk_only)
{
    snapshot.disk_only = disk_only;
    return snapshot_check(&snapshot, &err) < 0 ? err.code : ERROR_NONE;
}

static void version_1_is_read(UNUSED void **state)
{
    SCOPED_BUFFER struct buffer session = {0};
    struct snapshot_info info;

    assert_int_equal(check(false), ERROR_NONE);
    assert_int_equal(snapshot_describe(snapshot.file, &info, &err), 0);
    assert_true(info.has_memory && info.has_base && info.vm_size.cpus == 2);
    assert_true(info.vm_size.memory == MEMORY && info.vm_size.disk == DISK);
    assert_string_equal(info.image_digest, DIGEST);
    assert_int_equal(snapshot_read_session(snapshot.file, &session, &err), 0);
    assert_string_equal(session.data, "{}");
}

static void version_1_is_written(UNUSED void **state)
{
    const struct snapshot_source source = {{MEMORY, DISK, 2}, DIGEST, .session = "{}", 2};
    SCOPED_FD int file = memfd_create("written", 0);
    SCOPED_BUILDER struct snapshot_builder to = snapshot_builder_for(file, &source);
    const uint8_t *disk = bytes + AT_DISK;
    struct base_seal seal;

    assert_int_equal(base_seal(snapshot.base, &source.vm_size, &seal), 0);
    to.header.has_base = true;
    to.header.base_checksum = seal.checksum;
    assert_int_equal(snapshot_builder_add(&to, SECTION_DISK, 0, disk, PAGE), 0);
    assert_int_equal(snapshot_builder_add(&to, SECTION_DISK, PAGE, disk, PAGE), 0);
    assert_int_equal(snapshot_builder_add(&to, SECTION_DISK, DISK - PAGE, disk, PAGE), 0);
    assert_int_equal(snapshot_builder_add(&to, SECTION_MEMORY, MIB, bytes + AT_MEMORY, PAGE), 0);
    assert_int_equal(snapshot_builder_add(&to, SECTION_MACHINE, 0, "state", 5), 0);
    assert_int_equal(snapshot_builder_finish(&to), 0);
    assert_holds(file, AT_END);
}

static void damage_anywhere_is_refused_and_spares_the_disk(UNUSED void **state)
{
    for (size_t at = 0; at < AT_END; at += at < 256 || at > AT_MEMORY_INDEX ? 1 : 13) {
        bytes[at] ^= 0x10;
        store(AT_END);
        assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
        const bool in_disk = at >= AT_DISK && at < AT_SESSION;
        assert_int_equal(strstr(err.message, "--disk-only") == NULL, in_disk);
        assert_int_equal(check(true), in_disk ? ERROR_BAD_SNAPSHOT : ERROR_NONE);
        assert_holds(snapshot.file, AT_END);
        bytes[at] ^= 0x10;
    }
}

static void a_file_of_another_length_is_refused(UNUSED void **state)
{
    static const size_t sizes[] = {0, 4096, AT_SESSION - 1, AT_SESSION, AT_MEMORY, AT_END - 1};

    assert_int_equal(ftruncate(snapshot.file, AT_END + 1), 0);
    assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
    for (size_t i = 0; i < ARRAY_LEN(sizes); i++) {
        store(sizes[i]);
        assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
        assert_int_equal(check(true), sizes[i] < AT_SESSION ? ERROR_BAD_SNAPSHOT : ERROR_NONE);
    }
}

static void a_base_that_is_damaged_or_missing_is_refused(UNUSED void **state)
{
    struct base_seal seal;

    assert_int_equal(check(false), ERROR_NONE);
    write_page(snapshot.base, DISK + 2 * MIB, 'x');
    assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
    /* A sound template, but another one. */
    assert_int_equal(base_seal(snapshot.base, &(struct vm_size){MEMORY, DISK, 2}, &seal), 0);
    assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
    fd_close(&snapshot.base);
    assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
    assert_contains(err.message, "missing");
    assert_int_equal(check(true), ERROR_NONE);
}

static void right_checksums_do_not_excuse_wrong_numbers(UNUSED void **state)
{
    static const struct {
        size_t offset, width;
        uint64_t number;
        enum error_code code;
    } lies[] = {
        {20, 4, 2, ERROR_INCOMPATIBLE_SNAPSHOT},
        {24, 4, 243, ERROR_INCOMPATIBLE_SNAPSHOT},
        {28, 4, 33, ERROR_BAD_SNAPSHOT},
        {32, 8, MEMORY + PAGE, ERROR_BAD_SNAPSHOT},
        {40, 8, UINT64_C(1) << 63, ERROR_BAD_SNAPSHOT},
        {60, 1, '/', ERROR_BAD_SNAPSHOT},
        {119, 1, 'a', ERROR_BAD_SNAPSHOT},
        {AT_DISK_INDEX + 24, 8, PAGE, ERROR_BAD_SNAPSHOT}, /* over the first */
        {AT_DISK_INDEX + 24, 8, DISK, ERROR_BAD_SNAPSHOT},
        {AT_MEMORY_INDEX, 8, -(uint64_t)PAGE, ERROR_BAD_SNAPSHOT},
        {AT_MEMORY_INDEX, 8, 1, ERROR_BAD_SNAPSHOT},
        {AT_MEMORY_INDEX + 8, 8, 2 * PAGE, ERROR_BAD_SNAPSHOT}, /* more than the file has */
        {AT_MEMORY_INDEX + 16, 8, 0, ERROR_BAD_SNAPSHOT},
    };

    for (size_t i = 0; i < ARRAY_LEN(lies); i++) {
        set_up(NULL);
        put(lies[i].offset, lies[i].number, lies[i].width);
        put_checksums();
        store(AT_END);
        assert_int_equal(check(false), lies[i].code);
    }
}

static void a_check_is_remembered_until_the_file_changes(UNUSED void **state)
{
    const uint32_t checksum =
        snapshot_header_checksum(memcpy(&(struct snapshot_header){0}, bytes, 4096));
    struct stat info;

    assert_int_equal(check(true), ERROR_NONE);
    assert_false(check_stamp_holds(snapshot.file, checksum));
    assert_int_equal(check(false), ERROR_NONE);
    assert_true(check_stamp_holds(snapshot.file, checksum));
    assert_int_equal(fstat(snapshot.file, &info), 0);

    /* A copy that keeps the times is still read. */
    SCOPED_FD int original = snapshot.file;
    snapshot.file = memfd_create("copy", 0);
    bytes[AT_MEMORY]++;
    store(AT_END);
    assert_int_equal(futimens(snapshot.file, (struct timespec[]){info.st_atim, info.st_mtim}), 0);
    assert_int_equal(check(false), ERROR_BAD_SNAPSHOT);
    write_page(original, AT_MEMORY, 'x');
    assert_false(check_stamp_holds(original, checksum));
}

static void a_base_whose_name_has_gone_is_copied(UNUSED void **state)
{
    char path[] = "/tmp/mayfly-unit-XXXXXX";
    SCOPED_FD int folder = open(mkdtemp(path), O_RDONLY | O_DIRECTORY);
    struct stat info;

    assert_int_equal(snapshot_pin_base(snapshot.base, folder, "first", &err), 0);
    fd_close(&snapshot.base);
    snapshot.base = openat(folder, "first", O_RDONLY);
    assert_int_equal(check(false), ERROR_NONE);
    for (int i = 0; i < 2; i++)
        assert_int_equal(snapshot_pin_base(snapshot.base, folder, "second", &err), 0);
    assert_int_equal(fstat(snapshot.base, &info), 0);
    assert_int_equal(info.st_nlink, 2);
    assert_true(!unlinkat(folder, "first", 0) && !unlinkat(folder, "second", 0) && !rmdir(path));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(version_1_is_read, set_up),
        cmocka_unit_test_setup(version_1_is_written, set_up),
        cmocka_unit_test_setup(damage_anywhere_is_refused_and_spares_the_disk, set_up),
        cmocka_unit_test_setup(a_file_of_another_length_is_refused, set_up),
        cmocka_unit_test_setup(a_base_that_is_damaged_or_missing_is_refused, set_up),
        cmocka_unit_test_setup(right_checksums_do_not_excuse_wrong_numbers, set_up),
        cmocka_unit_test_setup(a_check_is_remembered_until_the_file_changes, set_up),
        cmocka_unit_test_setup(a_base_whose_name_has_gone_is_copied, set_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
