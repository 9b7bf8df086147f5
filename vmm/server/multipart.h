/* Reads a multipart/form-data body (RFC 7578) as a stream, in constant memory. */
#pragma once

#include "vmm/base/fifo.h"
#include "vmm/server/exchange.h"

#define MULTIPART_BOUNDARY_MAX 70

struct multipart {
    /* Of the current part; NULL where it has none. A file's name is as sent, slashes and all. */
    char *name;
    char *filename;

    ssize_t (*read)(void *source, void *data, size_t size, struct error *err);
    void *source;
    char delimiter[sizeof("\r\n--") + MULTIPART_BOUNDARY_MAX];
    struct fifo window;
};

/* `parts` starts as zeros. A malformed body fails with ERROR_BAD_REQUEST. */
MUST_CHECK int multipart_open(struct multipart *parts, struct exchange *x, struct error *err);
/* The same, once `read` and `source` are set, for a body with this Content-Type. */
MUST_CHECK int multipart_begin(struct multipart *parts, const char *type, struct error *err);
void multipart_close(struct multipart *parts);
#define SCOPED_MULTIPART SCOPED(multipart_close)

/* Moves to the next part, and returns 1; or returns 0 after the last. */
MUST_CHECK int multipart_next(struct multipart *parts, struct error *err);
/* Returns some bytes of the current part, or 0 at its end. */
MUST_CHECK ssize_t multipart_read(struct multipart *parts, void *data, size_t size,
                                  struct error *err);
