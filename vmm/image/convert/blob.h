/* Input bytes as stored, before decompression. They are read once, in order, and verified at the
 * end. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "vmm/base/buffer.h"
#include "vmm/base/sha256.h"

#define SIZE_UNKNOWN UINT64_MAX

struct blob {
    int fd;
    bool owned; /* closed with the blob */
    /* If set, the blob is the range `start` and `length` of a seekable file. Otherwise it is the
     * rest of `fd`. */
    bool part;
    uint64_t start;
    uint64_t length;

    /* Expected values, from the image's metadata */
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
/* Reads the rest, and checks the size and the digest. Leaves `err` alone on success. */
MUST_CHECK int blob_verify(struct blob *blob, struct error *err);
/* Reads and verifies a whole document. */
MUST_CHECK int blob_read_all(struct blob *blob, struct buffer *text, struct error *err);
