#include "vmm/image/convert/blob.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/reference.h"

void blob_close(struct blob *blob)
{
    if (blob->owned)
        fd_close(&blob->fd);
    *blob = BLOB_NONE;
}

ssize_t blob_read(struct blob *blob, void *data, size_t size, struct error *err)
{
    ssize_t count;

    if (blob->part) {
        size = MIN(size, blob->length - blob->done);
        count = fd_read_at(blob->fd, data, size, blob->start + blob->done) < 0 ? -1 : (ssize_t)size;
    } else {
        count = fd_read_full(blob->fd, data, size);
    }
    if (count < 0)
        return fail_errno(err, "cannot read the image");
    if (blob->done == 0)
        sha256_begin(&blob->hash);
    if (blob->digest)
        sha256_add(&blob->hash, data, (size_t)count);
    blob->done += (uint64_t)count;
    if (blob->done > blob->size)
        return fail(err, ERROR_BAD_IMAGE,
                    "it is corrupt: it is longer than the %" PRIu64
                    " bytes that go with its digest",
                    blob->size);
    supervisor_advance((uint64_t)count);
    return count;
}

int blob_verify(struct blob *blob, struct error *err)
{
    char rest[64 * KIB];
    ssize_t count;

    if (!blob->digest)
        return 0;
    while ((count = blob_read(blob, rest, sizeof(rest), err)) > 0)
        continue;
    if (count < 0)
        return -1;
    if (blob->size != SIZE_UNKNOWN && blob->done != blob->size)
        return fail(err, ERROR_BAD_IMAGE,
                    "it is corrupt: it has %" PRIu64 " of the %" PRIu64
                    " bytes that go with its digest",
                    blob->done, blob->size);
    struct sha256 hash = blob->hash;
    struct sha256_digest found = sha256_end(&hash);
    if (strcmp(found.hex, image_digest_hex(blob->digest)) != 0)
        return fail(err, ERROR_BAD_IMAGE, "it is corrupt: its content has the digest sha256:%s",
                    found.hex);
    return 0;
}

int blob_read_all(struct blob *blob, struct buffer *text, struct error *err)
{
    char chunk[64 * KIB];
    ssize_t count;

    do {
        count = blob_read(blob, chunk, sizeof(chunk), err);
        if (count < 0)
            return -1;
        buffer_append(text, chunk, (size_t)count);
        if (text->size > IMAGE_DOCUMENT_MAX)
            return fail(err, ERROR_TOO_LARGE, "it is over the limit of 8 MiB");
    } while (count > 0);
    return blob_verify(blob, err);
}
