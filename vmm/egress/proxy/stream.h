/* A non-blocking socket, with or without TLS, and the bytes on their way in and out of it. */
#pragma once

#include <openssl/ssl.h>
#include <stdbool.h>

#include "vmm/base/error.h"
#include "vmm/base/fifo.h"

/* The most that is read at once. No more is read while this much waits to go out. */
#define STREAM_CHUNK (64 * KIB)

struct stream {
    int fd;
    SSL *tls;
    struct fifo in;
    struct fifo out;
    short awaited; /* the poll events that blocked reads or writes since the last wait */
    bool ended;    /* nothing more will arrive */
    bool cut;      /* it ended with an error */
    bool broken;   /* nothing more can be sent */
    bool finished; /* we have ended our side */
};
#define STREAM_OVER(socket) ((struct stream){.fd = (socket)})

void stream_close(struct stream *stream);

static inline bool stream_has_room(const struct stream *stream)
{
    return fifo_size(&stream->out) < STREAM_CHUNK;
}

/* These never wait, and return whether anything changed. */
bool stream_fill(struct stream *stream);
bool stream_drain(struct stream *stream);
/* Half-closes, once all that was queued has gone. */
bool stream_finish(struct stream *stream);

/* Whether a TLS call that returned `result` would block. If so, updates `awaited`. */
bool stream_tls_waits(struct stream *stream, int result);

/* Waits until any of the streams is ready, or fails with ERROR_IDLE after `timeout`. */
MUST_CHECK int stream_wait_any(struct stream **streams, size_t count, int64_t timeout,
                               struct error *err);
/* The same for two. `other` may be NULL. */
MUST_CHECK int stream_wait(struct stream *one, struct stream *other, int64_t timeout,
                           struct error *err);
/* Waits for more input, while sending what is queued. Fails with ERROR_CLOSED at end of input. */
MUST_CHECK int stream_await(struct stream *stream, int64_t timeout, struct error *err);
