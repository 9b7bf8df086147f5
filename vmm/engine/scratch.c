#include "vmm/engine/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"
#include "vmm/base/room.h"

#define FORMAT_TIME_LIMIT (60 * SECOND)
#define BYTES_PER_INODE (8 * KIB)
#define INODES_MAX (4 * MIB)

#define FEATURES                                                                                   \
    "none,extent,flex_bg,sparse_super,sparse_super2,large_file,huge_file,filetype,"                \
    "dir_index,dir_nlink,ext_attr,extra_isize"
#define OPTIONS "lazy_itable_init=1,nodiscard,root_owner=0:0"

struct layout {
    const char *features;
    const char *options;
};
/* No journal and no spare superblocks, as the disk never outlives one boot. */
static const struct layout passing = {FEATURES ",uninit_bg", OPTIONS ",num_backup_sb=0"};
static const struct layout lasting = {FEATURES ",has_journal,metadata_csum",
                                      OPTIONS ",lazy_journal_init=1"};

int scratch_resize(int fd, uint64_t size)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) < 0 || size <= limit.rlim_cur)
        return ftruncate(fd, (off_t)size);
    errno = EFBIG;
    return -1;
}

int scratch_create(uint64_t size, struct error *err)
{
    SCOPED_FD int folder = paths_open_state(".", err);
    char path[64];

    if (folder < 0)
        return -1;
    reserve_fill(folder);
    /* Not O_TMPFILE: NFS lacks it, as does overlayfs before Linux 6.10. */
    snprintf(path, sizeof(path), "%s/.scratch-XXXXXX", fd_path(folder).text);
    SCOPED_FD int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0 || unlink(path) < 0 || room_check(fd, 0, 0) < 0 || scratch_resize(fd, size) < 0)
        return fail_state_write(err, "cannot make a scratch disk in the state folder");
    return fd_take(&fd);
}

int scratch_copy(int from, struct sparse_writer *to, uint64_t start, uint64_t end, uint64_t unit)
{
    const uint64_t chunk_size = MAX(unit, 64 * KIB);
    SCOPED_FREE uint8_t *chunk = memory_new(chunk_size, 1);

    for (uint64_t at = start; at < end; at += chunk_size) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        const off_t data = lseek(from, (off_t)at, SEEK_DATA);

        if (data < 0)
            return errno == ENXIO ? 0 : -1;
        at = (uint64_t)data - ((uint64_t)data - start) % unit;
        const uint64_t size = at < end ? MIN(chunk_size, end - at) : 0;
        if (fd_read_at(from, chunk, size, at) < 0 || sparse_write(to, chunk, size, at, unit) < 0)
            return -1;
    }
    return 0;
}

/* mke2fs reads nothing that a guest wrote, so it runs unjailed. The disk is its standard input. */
static int run_mke2fs(int fd, uint64_t size, const struct layout *layout, struct error *err)
{
    static const char *const environment[] = {"MKE2FS_CONFIG=/dev/null", NULL};
    SCOPED_CHILD struct child child = CHILD_NONE;
    SCOPED_FD int log = memfd_create("mke2fs", MFD_CLOEXEC);
    char program[PATH_MAX];
    char inodes[24];
    char blocks[24];
    char output[256];

    if (paths_find_program("mke2fs", program) < 0)
        return fail(err, ERROR_NOT_INSTALLED, "mke2fs is missing: install the e2fsprogs package");
    snprintf(inodes, sizeof(inodes), "%" PRIu64, MIN(size / BYTES_PER_INODE, INODES_MAX));
    snprintf(blocks, sizeof(blocks), "%" PRIu64, size / 4096);
    const char *const argv[] = {
        program,          "-qF", "-b4096",        "-I256",           "-m0",  "-N", inodes, "-O",
        layout->features, "-E",  layout->options, "/proc/self/fd/0", blocks, NULL};
    const int fds[] = {fd, log, log};
    const struct child_spec spec = {.program = program,
                                    .argv = argv,
                                    .env = environment,
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds)};

    if (log < 0)
        return fail_errno(err, "cannot run mke2fs");
    if (child_spawn(&spec, &child, err) < 0)
        return -1;
    int status = child_wait(&child, clock_now() + FORMAT_TIME_LIMIT);
    if (status < 0)
        return fail_errno(err, "cannot format a scratch disk");
    if (status == 0)
        return 0;
    fd_read_text(AT_FDCWD, fd_path(log).text, output, sizeof(output));
    const char *line = output + strspn(output, "\n");
    return fail(err, ERROR_HOST_ERROR, "cannot format a scratch disk: mke2fs gave status %d: %.*s",
                status, (int)strcspn(line, "\n"), line);
}

/* mke2fs formats a memfd, which is then copied to disk, because mke2fs ignores some failed writes
 * and misreports others. */
static int format(int fd, uint64_t size, const struct layout *layout, struct error *err)
{
    SCOPED_FD int draft = memfd_create("scratch", MFD_CLOEXEC);
    struct sparse_writer writer = {.fd = fd};

    if (draft < 0 || scratch_resize(draft, size) < 0)
        return fail_state_write(err, "cannot format a scratch disk");
    if (run_mke2fs(draft, size, layout, err) < 0)
        return -1;
    if (scratch_copy(draft, &writer, 0, size, SPARSE_PAGE) < 0)
        return fail_state_write(err, "cannot format a scratch disk in the state folder");
    return 0;
}

int scratch_format(int fd, uint64_t size, struct error *err)
{
    return format(fd, size, &passing, err);
}

int scratch_format_lasting(int fd, uint64_t size, struct error *err)
{
    return format(fd, size, &lasting, err);
}
