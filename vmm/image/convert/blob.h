/* A run of input bytes, as they are stored: read once, in order, and checked at the end. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "vmm/base/buffer.h"
#include "vmm/base/sha256.h"

#define SIZE_UNKNOWN UINT64_MAX

struct blob {
    int fd;
    bool owned; /* closed with the blob */
    /* A part of a file that can seek. Without `part`, all that can still be read from `fd`. */
    bool part;
    uint64_t start;
    uint64_t length;

    /* What the image promises */
    const char *digest; /* or NULL */
    uint64_t size;      /* or SIZE_UNKNOWN */

    uint64_t done;
    struct sha256 hash;
};
#define BLOB_NONE ((struct blob){.fd = -1, .size = SIZE_UNKNOWN})

void blob_close(struct blob *blob);
#define SCOPED_BLOB SCOPED(blob_close)

/* At most how many bytes are still to come. */
static inline uint64_t blob_unread(const struct blob *blob)
{
    return (blob->part ? blob->length : blob->size) - blob->done;
}

/* Reads `size` bytes, or fewer only at the end. */
MUST_CHECK ssize_t blob_read(struct blob *blob, void *data, size_t size, struct error *err);
/* Reads what is left, and holds the blob to its promises. Leaves `err` alone if it keeps them. */
MUST_CHECK int blob_verify(struct blob *blob, struct error *err);
/* Reads and verifies a whole document. */
MUST_CHECK int blob_read_all(struct blob *blob, struct buffer *text, struct error *err);
