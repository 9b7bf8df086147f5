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
};

void stream_digest_begin(struct stream_digest *digest, bool keeps_text);
void stream_digest_add(struct stream_digest *digest, const void *data, size_t size);
/* Frees the digest's text, and returns the digest as JSON for an event. */
json_object *stream_digest_end(struct stream_digest *digest);
