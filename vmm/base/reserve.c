#include "vmm/base/reserve.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"

/* Space is freed in small parts, since whatever filled the file system may take it too. */
#define RELEASE_STEP (64 * KIB)

void reserve_fill(int state)
{
    struct rlimit limit;
    struct stat info;

    if (fstatat(state, RESERVE_FILE, &info, AT_SYMLINK_NOFOLLOW) == 0 &&
        (uint64_t)info.st_size >= RESERVE_SIZE)
        return;
    /* Passing the limit on file size would raise SIGXFSZ. */
    if (room_check(state, 0, RESERVE_SIZE) < 0 || getrlimit(RLIMIT_FSIZE, &limit) < 0 ||
        limit.rlim_cur < RESERVE_SIZE)
        return;
    SCOPED_FD int fd = openat(state, RESERVE_FILE, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    /* After a failure it is still short, so the next call tries again. */
    if (fd >= 0)
        posix_fallocate(fd, 0, RESERVE_SIZE);
}

static bool shrink(uint64_t least)
{
    struct error ignored;
    struct stat info;
    SCOPED_FD int state = paths_open_state(".", &ignored);
    SCOPED_FD int fd = openat(state, RESERVE_FILE, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);

    if (fd < 0 || fstat(fd, &info) < 0 || (uint64_t)info.st_size < least + RELEASE_STEP ||
        ftruncate(fd, info.st_size - (off_t)RELEASE_STEP) < 0)
        return false;
    /* A journalling file system reuses blocks only once their release is committed. */
    fsync(fd);
    return true;
}

bool reserve_release(enum reserve_use use)
{
    const int cause = errno;
    const bool released = (cause == ENOSPC || cause == EDQUOT) &&
                          shrink(use == RESERVE_FOR_KEYS ? 0 : RESERVE_SIZE / 2);

    errno = cause;
    return released;
}

int reserve_write_all(int fd, const void *data, size_t size, enum reserve_use use)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = TEMP_FAILURE_RETRY(write(fd, (const char *)data + done, size - done));

        if (count < 0 && !reserve_release(use))
            return -1;
        done += (size_t)MAX(count, 0);
    }
    return 0;
}
