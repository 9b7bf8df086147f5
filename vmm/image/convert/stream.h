/* A blob's bytes after decompression, counted against the limits on size. */
#pragma once

#include "vmm/image/convert/blob.h"
#include "vmm/image/convert/codec.h"

#define STREAM_CHUNK (128 * KIB)

/* Shared by all layers of an image. */
struct budget {
    uint64_t max_size; /* as the user named it, or 0 */
    uint64_t quota;    /* of the image's owner, or 0 */
    uint64_t packed;
    uint64_t unpacked;
    double scale;   /* bytes of the user's input for each packed byte */
    bool repeating; /* this layer was read before, so it does not add to `packed` */
};

/* Fails with ERROR_TOO_LARGE if unpacking `coming` more bytes, from at most `unread` more bytes of
 * input, would pass a limit. */
MUST_CHECK int budget_check(const struct budget *budget, uint64_t coming, uint64_t unread,
                            struct error *err);

/* Counts `size` more unpacked bytes, and then checks. */
MUST_CHECK int budget_spend(struct budget *budget, uint64_t size, struct error *err);

struct stream {
    struct blob *blob;
    struct budget *budget;
    const char *digest; /* of the unpacked bytes, or NULL */
    uint64_t done;

    const struct codec *codec;
    union codec_state state;
    bool in_member;
    struct codec_window window;
    struct sha256 hash;
    unsigned char in[STREAM_CHUNK];
    unsigned char out[STREAM_CHUNK];
};

/* The arguments are borrowed. */
MUST_CHECK struct stream *stream_open(struct blob *blob, const char *digest, struct budget *budget,
                                      struct error *err);
void stream_close(struct stream **stream);
#define SCOPED_STREAM SCOPED(stream_close)

/* Points *data at the next bytes, which last until the next call. Returns 0 at the end. */
MUST_CHECK ssize_t stream_next(struct stream *stream, const void **data, struct error *err);
/* Reads what is left, and checks both digests. */
MUST_CHECK int stream_finish(struct stream *stream, struct error *err);
