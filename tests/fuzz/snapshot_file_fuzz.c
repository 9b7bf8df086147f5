/*
 * The reader of snapshot files, on one that was imported. Its checksums are mended, as an
 * attacker's would be. The input is the header's numbers, then the two indexes; the rest of the
 * file is holes. Whatever passes the check must be safe for a monitor to load, and must survive an
 * export.
 */
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/engine/snapshot_format.h"
#include "vmm/monitor/ram.h"
#include "vmm/monitor/saved.h"

#define DIGEST "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define HEADER_USED offsetof(struct snapshot_header, unused)
#define FILE_SIZE_MAX (256 * KIB)

static uint8_t bytes[FILE_SIZE_MAX];

void fuzz_set_up(void)
{
    SCOPED_FD int file = memory_file();

    require(file == MONITOR_FD_SNAPSHOT ? fd_take(&file) : dup2(file, MONITOR_FD_SNAPSHOT) >= 0);
}

/* Sections that would not fit are left out of the file, and so keep their wrong checksums. */
static void make_file(struct input *input)
{
    struct snapshot_header header = {0};
    size_t at = SNAPSHOT_HEADER_COPIES * sizeof(header);

    take_copy(input, &header, HEADER_USED);
    memset(bytes, 0, sizeof(bytes));
    for (unsigned i = 0; i < SECTION_COUNT && header.sections[i].size <= sizeof(bytes) - at; i++) {
        const size_t size = header.sections[i].size;

        if (i == SECTION_DISK_INDEX || i == SECTION_MEMORY_INDEX)
            take_copy(input, bytes + at, size);
        header.sections[i].checksum = (uint32_t)crc32_z(0, bytes + at, size);
        at += size;
    }
    header.checksum = snapshot_header_checksum(&header);
    memcpy(mempcpy(bytes, &header, sizeof(header)), &header, sizeof(header));
    fill_file(MONITOR_FD_SNAPSHOT, bytes, at);
}

static void load(const struct vm_snapshot *snapshot, const struct snapshot_info *info)
{
    struct monitor_launch launch = monitor_launch_for(MONITOR_CLONE, &info->vm_size);
    struct iovec part = {bytes, 3 * SAVE_PAGE};
    struct error err;

    require(snapshot_hand_over(snapshot, &launch, &err) == 0 &&
            saved_open(&launch.config, &err) == 0);
    for (size_t i = 0; i < saved_disk.count; i++)
        require(saved_read_disk(saved_disk.extents[i].start,
                                (struct virtio_span){&part, 1, part.iov_len}) == 0);
    if (info->has_memory && !snapshot->disk_only && info->vm_size.memory <= GIB) {
        uint8_t *ram = ram_map(&launch.config, &err);

        require(ram);
        /* A page that is mapped from past the end of the file would raise SIGBUS. */
        for (const struct saved_extent *each = saved_memory.extents;
             each < saved_memory.extents + saved_memory.count; each++)
            require(ram[each->start] == 0 && ram[each->start + each->size - 1] == 0);
        munmap(ram, info->vm_size.memory);
    }
    free((void *)saved_disk.extents);
    free((void *)saved_memory.extents);
}

bool fuzz_one(struct input *input)
{
    const struct vm_snapshot snapshot = {MONITOR_FD_SNAPSHOT, -1, take8(input) & 1};
    SCOPED_FD int copy = memory_file();
    struct snapshot_info info;
    struct error err = {0};

    make_file(input);
    if (snapshot_check(&snapshot, &err) < 0) {
        require(err.code == ERROR_BAD_SNAPSHOT || err.code == ERROR_INCOMPATIBLE_SNAPSHOT);
        return refused(&err, ERROR_NONE);
    }
    require(snapshot_describe(snapshot.file, &info, &err) == 0);
    load(&snapshot, &info);
    require(snapshot_flatten(&snapshot, true, copy, &err) == 0 && futimens(copy, NULL) == 0);
    require(snapshot_check(&(struct vm_snapshot){copy, -1, false}, &err) == 0);
    return true;
}

void fuzz_seed(void)
{
    static uint8_t saved[FILE_SIZE_MAX];
    const struct snapshot_source source = {{64 * MIB, 8 * MIB, 1}, DIGEST, .session = "\0", 2};
    SCOPED_FD int file = memory_file();
    SCOPED_BUILDER struct snapshot_builder builder = snapshot_builder_for(file, &source);

    for (enum snapshot_section pages = SECTION_DISK; pages <= SECTION_MEMORY;
         pages += SECTION_MEMORY) {
        require(snapshot_builder_add(&builder, pages, 0, bytes, SAVE_PAGE) == 0);
        require(snapshot_builder_add(&builder, pages, MIB, bytes, 4 * SAVE_PAGE) == 0);
    }
    require(snapshot_builder_add(&builder, SECTION_MACHINE, 0, bytes, 8) == 0);
    require(snapshot_builder_finish(&builder) == 0 && read(file, saved, sizeof(saved)) > 0);
    for (uint64_t disk_only = 0; disk_only < 2; disk_only++) {
        seed_number(disk_only, 1);
        seed_bytes(saved, HEADER_USED);
        seed_bytes(saved + snapshot_section_offset(&builder.header, SECTION_DISK_INDEX),
                   2 * sizeof(struct saved_extent));
        seed_bytes(saved + snapshot_section_offset(&builder.header, SECTION_MEMORY_INDEX),
                   2 * sizeof(struct saved_extent));
        seed_end();
    }
}
