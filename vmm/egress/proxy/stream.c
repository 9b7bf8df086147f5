#include "vmm/egress/proxy/stream.h"

#include <errno.h>
#include <openssl/err.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/units.h"

void stream_close(struct stream *stream)
{
    SSL_free(stream->tls);
    fd_close(&stream->fd);
    fifo_free(&stream->in);
    fifo_free(&stream->out);
    *stream = STREAM_OVER(-1);
}

bool stream_tls_waits(struct stream *stream, int result)
{
    const int cause = SSL_get_error(stream->tls, result);

    if (cause != SSL_ERROR_WANT_READ && cause != SSL_ERROR_WANT_WRITE)
        return false;
    stream->awaited |= cause == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
    return true;
}

/* Reads for POLLIN and writes for POLLOUT. Returns as read() does. On EAGAIN, adds the event to
 * wait for to stream->awaited. */
static ssize_t transfer(struct stream *stream, short direction, char *data, size_t size)
{
    if (!stream->tls) {
        ssize_t count = TEMP_FAILURE_RETRY(direction == POLLIN ? read(stream->fd, data, size)
                                                               : write(stream->fd, data, size));
        if (count < 0 && errno == EAGAIN)
            stream->awaited |= direction;
        return count;
    }
    ERR_clear_error();
    const int count = direction == POLLIN ? SSL_read(stream->tls, data, (int)size)
                                          : SSL_write(stream->tls, data, (int)size);
    if (count > 0 || SSL_get_error(stream->tls, count) == SSL_ERROR_ZERO_RETURN)
        return MAX(count, 0);
    errno = stream_tls_waits(stream, count) ? EAGAIN : EPROTO;
    return -1;
}

bool stream_fill(struct stream *stream)
{
    size_t size = 0;

    if (stream->ended)
        return false;
    char *room = fifo_reserve(&stream->in, STREAM_CHUNK);
    ssize_t count;
    /* TLS gives a record at a time. */
    while ((count = transfer(stream, POLLIN, room + size, STREAM_CHUNK - size)) > 0) {
        size += (size_t)count;
        if (!stream->tls || size == STREAM_CHUNK)
            break;
    }
    stream->cut = count < 0 && errno != EAGAIN;
    stream->ended = stream->cut || count == 0;
    fifo_commit(&stream->in, size);
    return size > 0 || stream->ended;
}

bool stream_drain(struct stream *stream)
{
    const size_t before = fifo_size(&stream->out);

    while (fifo_size(&stream->out) > 0 && !stream->broken) {
        const ssize_t count =
            transfer(stream, POLLOUT, (char *)fifo_front(&stream->out), fifo_size(&stream->out));
        if (count < 0 && errno == EAGAIN)
            break;
        stream->broken = count <= 0;
        fifo_drop(&stream->out, (size_t)MAX(count, 0));
    }
    if (stream->broken)
        fifo_drop(&stream->out, fifo_size(&stream->out));
    return fifo_size(&stream->out) < before;
}

bool stream_finish(struct stream *stream)
{
    if (stream->finished || fifo_size(&stream->out) > 0)
        return false;
    if (stream->tls && !stream->broken && !stream->cut && SSL_is_init_finished(stream->tls)) {
        ERR_clear_error();
        const int result = SSL_shutdown(stream->tls);
        if (result < 0 && stream_tls_waits(stream, result))
            return false;
    }
    shutdown(stream->fd, SHUT_WR);
    stream->finished = true;
    return true;
}

/* A stream that is waiting for nothing is still watched until it hangs up. */
static struct pollfd make_pollfd(struct stream *stream)
{
    if (stream->broken && !stream->awaited)
        return (struct pollfd){.fd = -1};
    return (struct pollfd){stream->fd, stream->awaited, 0};
}

int stream_wait_any(struct stream **streams, size_t count, int64_t timeout, struct error *err)
{
    SCOPED_FREE struct pollfd *waits = memory_new(count, sizeof(*waits));
    const int64_t deadline = timeout == NO_DEADLINE ? NO_DEADLINE : clock_now() + timeout;

    for (size_t i = 0; i < count; i++)
        waits[i] = make_pollfd(streams[i]);
    const long ready = TEMP_FAILURE_RETRY(poll(waits, count, clock_poll_timeout(deadline)));
    for (size_t i = 0; i < count; i++) {
        streams[i]->awaited = 0;
        streams[i]->broken |= (waits[i].revents & (POLLHUP | POLLERR)) != 0;
    }
    if (ready == 0)
        return fail(err, ERROR_IDLE, "nothing moved for %s", units_format_duration(timeout).text);
    return ready < 0 ? fail_errno(err, "cannot wait") : 0;
}

int stream_wait(struct stream *one, struct stream *other, int64_t timeout, struct error *err)
{
    return stream_wait_any((struct stream *[]){one, other}, other ? 2 : 1, timeout, err);
}

int stream_await(struct stream *stream, int64_t timeout, struct error *err)
{
    const size_t before = fifo_size(&stream->in);

    for (;;) {
        stream_drain(stream);
        stream_fill(stream);
        if (fifo_size(&stream->in) > before)
            return 0;
        if (stream->ended)
            return fail(err, ERROR_CLOSED, "the guest closed the connection");
        if (stream_wait(stream, NULL, timeout, err) < 0)
            return -1;
    }
}
