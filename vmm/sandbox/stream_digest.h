/* What the audit log says of a stream: its size and hash, and optionally its text. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"
#include "vmm/base/sha256.h"

struct stream_digest {
    uint64_t size;
    struct sha256 hash;
    bool keeps_text;
    struct buffer text;
    bool keeps_tail; /* its owner may set this, after stream_digest_begin() */
    struct buffer tail;
};

void stream_digest_begin(struct stream_digest *digest, bool keeps_text);
void stream_digest_add(struct stream_digest *digest, const void *data, size_t size);
/* Overwrites each `value` in the tail with stars. */
void stream_digest_mask_tail(struct stream_digest *digest, const char *value);
/* Frees the digest's text, and returns the digest as JSON for an event. If `keeps_tail` is still
 * set, "tail" has the stream's end, unless "text" has that already. */
json_object *stream_digest_end(struct stream_digest *digest);
void stream_digest_free(struct stream_digest *digest);
