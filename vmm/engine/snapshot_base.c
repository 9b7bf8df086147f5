#include "vmm/engine/snapshot_base.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/engine/check_stamp.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot.h"
#include "vmm/monitor/control.h"

#define CHUNK_SIZE (256 * KIB)

int base_walk(const struct base_walk *walk, uint64_t start, uint64_t end)
{
    SCOPED_FREE uint8_t *chunk = memory_new(MIN(CHUNK_SIZE, end - start) + 1, 1);

    for (uint64_t at = start; at < end; at += CHUNK_SIZE) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        const off_t data = lseek(walk->file, (off_t)(walk->disk + at), SEEK_DATA);

        if (data < 0)
            return errno == ENXIO ? 0 : -1;
        at += ((uint64_t)data - walk->disk - at) / walk->page_size * walk->page_size;
        const size_t size = at < end ? MIN(CHUNK_SIZE, end - at) : 0;
        if (fd_read_at(walk->file, chunk, size, walk->disk + at) < 0)
            return -1;
        for (size_t done = 0; done < size; done += walk->page_size) {
            const uint8_t *page = chunk + done;
            const size_t length = MIN(walk->page_size, size - done);

            if ((page[0] || memcmp(page, page + 1, length - 1) != 0) &&
                walk->visit(walk->context, at + done, page, length) < 0)
                return -1;
        }
    }
    return 0;
}

static int add_to_checksum(void *context, uint64_t offset, const uint8_t *page, size_t size)
{
    uint32_t *checksum = context;

    *checksum =
        (uint32_t)crc32_z(crc32_z(*checksum, (const Bytef *)&offset, sizeof(offset)), page, size);
    return 0;
}

static int compute_checksum(int file, const struct base_seal *seal, uint32_t *checksum)
{
    const struct base_walk walk = {file, seal->disk, SAVE_PAGE, add_to_checksum, checksum};

    *checksum = 0;
    return base_walk(&walk, 0, seal->memory);
}

int base_seal(int file, const struct vm_size *vm_size, struct base_seal *seal)
{
    const uint64_t at = vm_size->disk + vm_size->memory + WORKING_SET_OFFSET(WORKING_SET_COUNT);

    *seal = (struct base_seal){BASE_MAGIC, .disk = vm_size->disk, .memory = vm_size->memory};
    if (compute_checksum(file, seal, &seal->checksum) < 0 ||
        scratch_resize(file, at + sizeof(*seal)) < 0)
        return -1;
    return fd_write_at(file, seal, sizeof(*seal), at);
}

static int fail_mismatch(void)
{
    errno = EBADMSG;
    return -1;
}

int base_read_seal(int file, struct base_seal *seal)
{
    struct stat info;

    if (fstat(file, &info) < 0)
        return -1;
    if (info.st_size < (off_t)sizeof(*seal))
        return fail_mismatch();
    const uint64_t at = (uint64_t)info.st_size - sizeof(*seal);
    if (fd_read_at(file, seal, sizeof(*seal), at) < 0)
        return -1;
    if (memcmp(seal->magic, BASE_MAGIC, sizeof(seal->magic)) != 0 || seal->disk > VM_DISK_MAX ||
        seal->memory > VM_MEMORY_MAX || seal->disk + seal->memory > at)
        return fail_mismatch();
    return 0;
}

int base_check(int file, struct base_seal *seal)
{
    uint32_t checksum;

    if (base_read_seal(file, seal) < 0)
        return -1;
    if (check_stamp_holds(file, seal->checksum))
        return 0;
    if (compute_checksum(file, seal, &checksum) < 0)
        return -1;
    if (checksum != seal->checksum)
        return fail_mismatch();
    check_stamp_set(file, checksum);
    return 0;
}

static int copy_base(int base, int copy)
{
    struct sparse_writer writer = {.fd = copy};
    struct base_seal seal;
    struct stat info;

    if (base_read_seal(base, &seal) < 0 || fstat(base, &info) < 0)
        return -1;
    const uint64_t state = seal.disk + seal.memory;
    if (scratch_resize(copy, (uint64_t)info.st_size) < 0 ||
        scratch_copy(base, &writer, seal.disk, state,
                     sparse_unit_for_mapping(&writer, TEMPLATE_GRAIN)) < 0 ||
        scratch_copy(base, &writer, state, (uint64_t)info.st_size, SPARSE_PAGE) < 0)
        return -1;
    return fsync(copy);
}

int snapshot_pin_base(int base, int folder, const char *name, struct error *err)
{
    struct stat wanted;
    struct stat found;

    if (fstat(base, &wanted) == 0 && fstatat(folder, name, &found, AT_SYMLINK_NOFOLLOW) == 0 &&
        wanted.st_dev == found.st_dev && wanted.st_ino == found.st_ino)
        return 0;
    unlinkat(folder, name, 0);
    if (linkat(AT_FDCWD, fd_path(base).text, folder, name, AT_SYMLINK_FOLLOW) == 0)
        return 0;
    SCOPED_FD int copy = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    if (copy >= 0 && copy_base(base, copy) == 0)
        return 0;
    room_set_error(err, "cannot keep the template that the snapshot rests on");
    if (copy >= 0)
        unlinkat(folder, name, 0);
    return -1;
}
