#include "guest-agent/files/upload.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

#define FILE_MODE 0644
#define PIECE_SIZE (256 * KIB)

int upload_stage(const char *path)
{
    const int flags = O_RDWR | O_TMPFILE | O_CLOEXEC;
    char real[PATH_MAX];

    if (!realpath(path, real))
        snprintf(real, sizeof(real), "%s", path);
    int fd = open(dirname(real), flags, FILE_MODE);
    /* Files in /proc and /sys can be written, though none can be made there. */
    return fd < 0 && errno != ENOSPC ? open("/", flags, FILE_MODE) : fd;
}

/* Each piece is freed in the staged file before it is written, so the move needs no extra space. */
static int move_content(int staged, int fd)
{
    SCOPED_FREE char *piece = memory_new(PIECE_SIZE, 1);

    for (off_t offset = 0;;) {
        const ssize_t size = pread(staged, piece, PIECE_SIZE, offset);
        if (size <= 0)
            return (int)size;
        fallocate(staged, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, PIECE_SIZE);
        if (fd_write_all(fd, piece, (size_t)size) < 0)
            return -1;
        offset += size;
    }
}

static int give_name(int staged, const char *path, const struct account *owner)
{
    /* Setting only the mtime makes inotify report a write, which linking the file does not. */
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {.tv_nsec = UTIME_NOW}};

    if (linkat(AT_FDCWD, fd_path(staged).text, AT_FDCWD, path, AT_SYMLINK_FOLLOW) < 0)
        return -1;
    /* Changes through `staged` would be reported under a name that the file never had. */
    SCOPED_FD int fd = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    return fd < 0 || fchown(fd, owner->uid, owner->gid) < 0 || futimens(fd, times) < 0
               ? -1
               : fd_take(&fd);
}

int upload_commit(int staged, const char *path, const struct account *owner)
{
    SCOPED_FD int fd = give_name(staged, path, owner);

    if (fd >= 0 || (errno != EEXIST && errno != EXDEV))
        return fd_take(&fd);
    fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, FILE_MODE);
    return fd < 0 || move_content(staged, fd) < 0 ? -1 : fd_take(&fd);
}
