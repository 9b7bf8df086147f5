#include "vmm/audit/live.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/lock.h"

#define REOPENINGS_MAX 1000

int live_open(const char *path, int flags, struct error *err)
{
    int fd = open(path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
    struct stat info;

    if (fd < 0)
        return fail_errno(err, "cannot open it");
    if (fstat(fd, &info) == 0 && S_ISREG(info.st_mode))
        return fd;
    close(fd);
    return fail(err, ERROR_AUDIT_ERROR, "it is not a regular file");
}

bool live_is_current(int fd, const char *path, uint64_t *size)
{
    struct stat held;
    struct stat named;

    if (fstat(fd, &held) < 0 || stat(path, &named) < 0 || held.st_ino != named.st_ino ||
        held.st_dev != named.st_dev)
        return false;
    *size = (uint64_t)held.st_size;
    return true;
}

int live_lock(int *fd, const char *path, int flags, uint64_t *size, struct error *err)
{
    for (int i = 0; i < REOPENINGS_MAX; i++) {
        if (*fd < 0)
            *fd = live_open(path, flags, err);
        if (*fd < 0)
            return -1;
        if (lock_take(*fd, 0) < 0)
            return fail_errno(err, "cannot lock it");
        if (live_is_current(*fd, path, size))
            return 0;
        fd_close(fd);
    }
    return fail(err, ERROR_AUDIT_ERROR, "it keeps being replaced");
}

void live_unlock(int fd)
{
    lock_release(fd, 0);
}
