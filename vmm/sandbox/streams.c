#include "vmm/sandbox/streams.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/room.h"

/* What a terminal that polls as writable is sure to take. A pipe takes PIPE_BUF. */
#define TERMINAL_WRITE_MAX 256

void outlet_close(struct outlet *outlet)
{
    if (outlet->method == OUTLET_REOPENED)
        fd_close(&outlet->fd);
    fifo_free(&outlet->pending);
}

static bool is_pipe_or_terminal(int fd)
{
    struct stat info;

    return fstat(fd, &info) == 0 &&
           (S_ISFIFO(info.st_mode) || (S_ISCHR(info.st_mode) && isatty(fd)));
}

/* O_NONBLOCK on the caller's descriptor would reach every process that shares it. */
static int reopen(int fd, int mode)
{
    struct fd_path self = fd_path(fd);
    int flags = fcntl(fd, F_GETFL) & O_ACCMODE;
    unsigned number;

    /* Opening a terminal's master side again would make another terminal. */
    if ((flags != mode && flags != O_RDWR) || ioctl(fd, TIOCGPTN, &number) == 0)
        return -1;
    return open(self.text, mode | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
}

ssize_t inlet_read(struct inlet *inlet, void *data, size_t size)
{
    if (!inlet->prepared && is_pipe_or_terminal(inlet->fd))
        inlet->reopened = reopen(inlet->fd, O_RDONLY);
    inlet->prepared = true;
    if (inlet->reopened >= 0)
        return read(inlet->reopened, data, size);
    ssize_t count = recv(inlet->fd, data, size, MSG_DONTWAIT);
    return count < 0 && errno == ENOTSOCK ? read(inlet->fd, data, size) : count;
}

void inlet_close(struct inlet *inlet)
{
    fd_close(&inlet->reopened);
}

/* Where a pipe or a terminal cannot be reopened, writes are kept small enough to fit. */
static void choose_method(struct outlet *outlet)
{
    struct stat info;

    if (!is_pipe_or_terminal(outlet->fd)) {
        bool is_socket = fstat(outlet->fd, &info) == 0 && S_ISSOCK(info.st_mode);
        outlet->method = is_socket ? OUTLET_SOCKET : OUTLET_PLAIN;
        return;
    }
    int fd = reopen(outlet->fd, O_WRONLY);
    outlet->method = fd < 0 ? OUTLET_POLLED : OUTLET_REOPENED;
    outlet->fd = fd < 0 ? outlet->fd : fd;
}

static ssize_t write_polled(int fd, const char *data, size_t size)
{
    size_t step = isatty(fd) ? TERMINAL_WRITE_MAX : PIPE_BUF;
    struct pollfd writable = {fd, POLLOUT, 0};
    size_t done = 0;

    while (done < size && poll(&writable, 1, 0) > 0) {
        ssize_t count = write(fd, data + done, MIN(size - done, step));
        if (count < 0)
            return done ? (ssize_t)done : -1;
        done += (size_t)count;
    }
    return (ssize_t)done;
}

/* Returns how many bytes need not be kept. */
static ssize_t write_some(struct outlet *outlet, const char *data, size_t size, struct error *err)
{
    if (outlet->method == OUTLET_UNKNOWN)
        choose_method(outlet);
    ssize_t count = outlet->method == OUTLET_POLLED ? write_polled(outlet->fd, data, size)
                    : outlet->method == OUTLET_SOCKET
                        ? send(outlet->fd, data, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                        : write(outlet->fd, data, size);
    if (count >= 0) {
        outlet->passed += (size_t)count;
        return count;
    }
    if (errno == EAGAIN || errno == EINTR)
        return 0;
    outlet->broken = true;
    if (errno != EPIPE && errno != ECONNRESET)
        return fail(err, room_ran_out(errno) ? "disk_full" : "host_error",
                    "cannot write the command's output: %s", strerror(errno));
    return (ssize_t)size;
}

int outlet_write(struct outlet *outlet, struct error *err)
{
    size_t size = fifo_size(&outlet->pending);
    ssize_t count = (ssize_t)size;

    if (size > 0 && !outlet->broken)
        count = write_some(outlet, fifo_front(&outlet->pending), size, err);
    if (count < 0)
        return -1;
    fifo_drop(&outlet->pending, (size_t)count);
    return 0;
}

int outlet_put(struct outlet *outlet, const char *data, size_t size, struct error *err)
{
    if (outlet->fd < 0) {
        size_t kept = MIN(size, outlet->limit - outlet->capture->bytes.size);
        outlet->capture->truncated |= kept < size;
        outlet->passed += size;
        return buffer_append(&outlet->capture->bytes, data, kept, err);
    }
    if (outlet->broken)
        return 0;
    ssize_t count = fifo_size(&outlet->pending) ? 0 : write_some(outlet, data, size, err);
    return count < 0 ? -1 : fifo_append(&outlet->pending, data + count, size - (size_t)count, err);
}
