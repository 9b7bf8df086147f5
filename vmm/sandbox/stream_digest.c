#include "vmm/sandbox/stream_digest.h"

#include "vmm/protocol/guest_text.h"

#define TEXT_KEPT_MAX (8 * MIB)

void stream_digest_begin(struct stream_digest *digest, bool keeps_text)
{
    *digest = (struct stream_digest){.keeps_text = keeps_text};
    sha256_begin(&digest->hash);
}

void stream_digest_add(struct stream_digest *digest, const void *data, size_t size)
{
    digest->size += size;
    sha256_add(&digest->hash, data, size);
    if (digest->keeps_text)
        buffer_append(&digest->text, data, MIN(size, TEXT_KEPT_MAX - digest->text.size));
}

json_object *stream_digest_end(struct stream_digest *digest)
{
    json_object *record = json_new_object();

    json_set_int(record, "size", (int64_t)digest->size);
    json_set_text(record, "sha256", sha256_end(&digest->hash).hex);
    if (digest->keeps_text || digest->text.data) {
        json_set_bytes(record, "text", digest->text.data, digest->text.size);
        json_set_flag(record, "truncated", digest->text.size < digest->size);
    }
    buffer_free(&digest->text);
    return record;
}
