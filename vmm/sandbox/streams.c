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

/* The most that a writable terminal is sure to accept without blocking. For a pipe: PIPE_BUF. */
#define TERMINAL_WRITE_MAX 256

void output_stream_close(struct output_stream *output)
{
    if (output->method == OUTPUT_STREAM_REOPENED)
        fd_close(&output->fd);
    fifo_free(&output->pending);
}

static bool is_pipe_or_terminal(int fd)
{
    struct stat info;

    return fstat(fd, &info) == 0 &&
           (S_ISFIFO(info.st_mode) || (S_ISCHR(info.st_mode) && isatty(fd)));
}

/* Opens `fd` again, non-blocking. Setting O_NONBLOCK on the caller's descriptor would affect every
 * process that shares it. */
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

ssize_t input_stream_read(struct input_stream *input_stream, void *data, size_t size)
{
    if (!input_stream->prepared && is_pipe_or_terminal(input_stream->fd))
        input_stream->reopened = reopen(input_stream->fd, O_RDONLY);
    input_stream->prepared = true;
    if (input_stream->reopened >= 0)
        return read(input_stream->reopened, data, size);
    ssize_t count = recv(input_stream->fd, data, size, MSG_DONTWAIT);
    return count < 0 && errno == ENOTSOCK ? read(input_stream->fd, data, size) : count;
}

void input_stream_close(struct input_stream *input_stream)
{
    fd_close(&input_stream->reopened);
}

/* Where a pipe or a terminal cannot be reopened, writes are kept small enough to fit. */
static void choose_method(struct output_stream *output)
{
    struct stat info;

    if (!is_pipe_or_terminal(output->fd)) {
        bool is_socket = fstat(output->fd, &info) == 0 && S_ISSOCK(info.st_mode);
        output->method = is_socket ? OUTPUT_STREAM_SOCKET : OUTPUT_STREAM_PLAIN;
        return;
    }
    int fd = reopen(output->fd, O_WRONLY);
    output->method = fd < 0 ? OUTPUT_STREAM_POLLED : OUTPUT_STREAM_REOPENED;
    output->fd = fd < 0 ? output->fd : fd;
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

/* Returns how many bytes were written, or dropped because the reader has gone. */
static ssize_t write_some(struct output_stream *output, const char *data, size_t size,
                          struct error *err)
{
    if (output->method == OUTPUT_STREAM_UNKNOWN)
        choose_method(output);
    ssize_t count = output->method == OUTPUT_STREAM_POLLED ? write_polled(output->fd, data, size)
                    : output->method == OUTPUT_STREAM_SOCKET
                        ? send(output->fd, data, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                        : write(output->fd, data, size);
    if (count >= 0)
        return count;
    if (errno == EAGAIN || errno == EINTR)
        return 0;
    output->broken = true;
    if (errno != EPIPE && errno != ECONNRESET)
        return fail(err, room_ran_out(errno) ? ERROR_DISK_FULL : ERROR_HOST_ERROR,
                    "cannot write the command's output: %s", strerror(errno));
    return (ssize_t)size;
}

int output_stream_write(struct output_stream *output, struct error *err)
{
    size_t size = fifo_size(&output->pending);
    ssize_t count = (ssize_t)size;

    if (size > 0 && !output->broken)
        count = write_some(output, fifo_front(&output->pending), size, err);
    if (count < 0)
        return -1;
    fifo_drop(&output->pending, (size_t)count);
    return 0;
}

int output_stream_put(struct output_stream *output, const char *data, size_t size,
                      struct error *err)
{
    if (output->fd < 0) {
        size_t kept = MIN(size, output->limit - output->capture->bytes.size);
        output->capture->truncated |= kept < size;
        return buffer_append(&output->capture->bytes, data, kept, err);
    }
    if (output->broken)
        return 0;
    ssize_t count = fifo_size(&output->pending) ? 0 : write_some(output, data, size, err);
    return count < 0 ? -1 : fifo_append(&output->pending, data + count, size - (size_t)count, err);
}
