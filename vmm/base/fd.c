#include "vmm/base/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "vmm/base/clock.h"

void fd_close(int *fd)
{
    int saved = errno;

    if (*fd >= 0)
        close(fd_take(fd));
    errno = saved;
}

ssize_t fd_read_full(int fd, void *data, size_t size)
{
    size_t done = 0;

    while (done < size) {
        ssize_t count = TEMP_FAILURE_RETRY(read(fd, (char *)data + done, size - done));
        if (count < 0)
            return -1;
        if (count == 0)
            break;
        done += (size_t)count;
    }
    return (ssize_t)done;
}

int fd_write_all(int fd, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = TEMP_FAILURE_RETRY(write(fd, (const char *)data + done, size - done));
        if (count < 0)
            return -1;
        done += (size_t)count;
    }
    return 0;
}

/* This and the next use the vectored calls, which the monitor's filter allows anyway. */
int fd_read_at(int fd, void *data, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        const struct iovec rest = {(char *)data + done, size - done};
        ssize_t count = TEMP_FAILURE_RETRY(preadv(fd, &rest, 1, (off_t)(offset + done)));
        if (count == 0)
            errno = ENODATA;
        if (count <= 0)
            return -1;
        done += (size_t)count;
    }
    return 0;
}

int fd_write_at(int fd, const void *data, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        const struct iovec rest = {(char *)data + done, size - done};
        ssize_t count = TEMP_FAILURE_RETRY(pwritev2(fd, &rest, 1, (off_t)(offset + done), 0));
        if (count < 0)
            return -1;
        done += (size_t)count;
    }
    return 0;
}

int fd_wait(int fd, short events, int64_t deadline)
{
    struct pollfd waited = {.fd = fd, .events = events};
    int ready = (int)TEMP_FAILURE_RETRY(poll(&waited, 1, clock_poll_timeout(deadline)));

    if (ready == 0)
        errno = ETIMEDOUT;
    return ready > 0 ? 0 : -1;
}

ssize_t fd_read_text(int dir, const char *path, char *text, size_t size)
{
    SCOPED_FD int fd = openat(dir, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : fd_read_full(fd, text, size - 1);

    text[MAX(length, 0)] = '\0';
    return length;
}

int fd_write_text(int dir, const char *path, const char *text)
{
    SCOPED_FD int fd = openat(dir, path, O_WRONLY | O_CLOEXEC);

    return fd < 0 ? -1 : fd_write_all(fd, text, strlen(text));
}

struct fd_path fd_path(int fd)
{
    struct fd_path path;

    snprintf(path.text, sizeof(path.text), "/proc/self/fd/%d", fd);
    return path;
}
