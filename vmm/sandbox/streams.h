/*
 * The host's ends of a process's streams: pipes, terminals, sockets or files.
 *
 * Other processes may share these descriptors, so O_NONBLOCK is never set on them. Instead a timer
 * interrupts any read or write that waits for more than a few milliseconds. This takes over SIGURG,
 * and the program must ignore SIGPIPE.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"

struct capture {
    struct buffer bytes;
    bool truncated; /* there was more than the limit */
};

struct output_stream {
    int fd; /* borrowed; -1 to keep up to `limit` bytes in `capture` */
    size_t limit;
    struct capture *capture;

    struct fifo pending;
    bool broken; /* the reader has gone, and the rest is dropped */
};

void output_stream_close(struct output_stream *output);

MUST_CHECK int output_stream_put(struct output_stream *output, const char *data, size_t size,
                                 struct error *err);
/* Writes as much of `pending` as `fd` takes now. */
MUST_CHECK int output_stream_write(struct output_stream *output, struct error *err);

/* Like read(), but fails with EAGAIN if another process took the data that poll() reported. */
ssize_t input_stream_read(int fd, void *data, size_t size);
