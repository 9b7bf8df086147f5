/* The host's ends of a process's streams. None of them ever blocks. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"

struct capture {
    struct buffer bytes;
    bool truncated; /* there was more than the limit */
};

struct outlet {
    int fd; /* borrowed; -1 to keep up to `limit` bytes in `capture` */
    size_t limit;
    struct capture *capture;

    struct fifo pending;
    size_t passed; /* bytes dealt with, since the caller last cleared this */
    bool broken;   /* the reader has gone, and the rest is dropped */

    enum {
        OUTLET_UNKNOWN,
        OUTLET_PLAIN,
        OUTLET_SOCKET,
        OUTLET_REOPENED,
        OUTLET_POLLED
    } method;
};

void outlet_close(struct outlet *outlet);

MUST_CHECK int outlet_put(struct outlet *outlet, const char *data, size_t size, struct error *err);
/* Writes as much of `pending` as `fd` takes now. */
MUST_CHECK int outlet_write(struct outlet *outlet, struct error *err);

struct inlet {
    int fd;       /* borrowed; the one to poll */
    int reopened; /* the same pipe or terminal, non-blocking; or -1 */
    bool prepared;
};
#define INLET_FROM(source) ((struct inlet){.fd = (source), .reopened = -1})

/* Like read(), but fails with EAGAIN if another process has just taken what poll() announced. */
ssize_t inlet_read(struct inlet *inlet, void *data, size_t size);
void inlet_close(struct inlet *inlet);
