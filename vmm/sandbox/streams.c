#include "vmm/sandbox/streams.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/room.h"

/* The longest that one read or write waits for the other end. */
#define WAIT_MAX (5 * MILLISECOND)
/* Ignored by default, and otherwise unused. */
#define WAKE_SIGNAL SIGURG

static void wake(int number)
{
    (void)number;
}

/* Makes a timer that interrupts this thread's system calls until it is deleted. It repeats, since
 * its first signal may come before the call has begun. */
static int start_interrupting(timer_t *timer)
{
    const struct itimerspec interval = {{0, WAIT_MAX}, {0, WAIT_MAX}};
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = WAKE_SIGNAL, ._sigev_un._tid = gettid()};
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, WAKE_SIGNAL);
    sigaction(WAKE_SIGNAL, &(struct sigaction){.sa_handler = wake}, NULL);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
    if (timer_create(CLOCK_MONOTONIC, &event, timer) < 0) {
        /* Its EAGAIN means that RLIMIT_SIGPENDING is used up, and a retry would not help. */
        errno = ENOMEM;
        return -1;
    }
    timer_settime(*timer, 0, &interval, NULL);
    return 0;
}

/* Reads for POLLIN, and writes for POLLOUT. Fails with EAGAIN if `fd` is not ready. poll() alone
 * would not do: it does not say how much fits, and another process may get there first. */
static ssize_t transfer(int fd, short direction, void *data, size_t size)
{
    timer_t timer;
    ssize_t count = -1;

    errno = EAGAIN;
    if (poll(&(struct pollfd){fd, direction, 0}, 1, 0) > 0 && start_interrupting(&timer) == 0) {
        count = direction == POLLIN ? read(fd, data, size) : write(fd, data, size);
        timer_delete(timer);
    }
    if (count < 0 && errno == EINTR)
        errno = EAGAIN;
    return count;
}

ssize_t input_stream_read(int fd, void *data, size_t size)
{
    return transfer(fd, POLLIN, data, size);
}

void output_stream_close(struct output_stream *output)
{
    fifo_free(&output->pending);
}

/* Returns how many bytes were written, or dropped because the reader has gone. */
static ssize_t write_some(struct output_stream *output, const char *data, size_t size,
                          struct error *err)
{
    const ssize_t count = transfer(output->fd, POLLOUT, (void *)data, size);

    if (count >= 0)
        return count;
    if (errno == EAGAIN)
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
        buffer_append(&output->capture->bytes, data, kept);
        return 0;
    }
    if (output->broken)
        return 0;
    ssize_t count = fifo_size(&output->pending) ? 0 : write_some(output, data, size, err);
    if (count < 0)
        return -1;
    fifo_append(&output->pending, data + count, size - (size_t)count);
    return 0;
}
