#include "vmm/sandbox/stream_digest.h"

#include <string.h>

#include "vmm/protocol/guest_text.h"

#define TEXT_KEPT_MAX (8 * MIB)
#define TAIL_KEPT_MAX (4 * KIB)
/* More is held than is recorded, so that a value across the tail's start can still be masked. */
#define TAIL_HELD_MAX (4 * TAIL_KEPT_MAX)

void stream_digest_begin(struct stream_digest *digest, bool keeps_text)
{
    *digest = (struct stream_digest){.keeps_text = keeps_text};
    sha256_begin(&digest->hash);
}

static void add_to_tail(struct buffer *tail, const char *data, size_t size)
{
    const size_t added = MIN(size, TAIL_HELD_MAX);
    const size_t kept = MIN(tail->size, TAIL_HELD_MAX - added);

    if (kept < tail->size)
        memmove(tail->data, tail->data + tail->size - kept, kept);
    tail->size = kept;
    buffer_append(tail, data + size - added, added);
}

void stream_digest_add(struct stream_digest *digest, const void *data, size_t size)
{
    digest->size += size;
    sha256_add(&digest->hash, data, size);
    if (digest->keeps_text)
        buffer_append(&digest->text, data, MIN(size, TEXT_KEPT_MAX - digest->text.size));
    if (digest->keeps_tail && size > 0)
        add_to_tail(&digest->tail, data, size);
}

void stream_digest_mask_tail(struct stream_digest *digest, const char *value)
{
    const struct buffer *tail = &digest->tail;
    const size_t size = strlen(value);

    for (size_t at = 0; at < tail->size && size > 0;) {
        char *found = memmem(tail->data + at, tail->size - at, value, size);
        if (!found)
            break;
        memset(found, '*', size);
        at = (size_t)(found - tail->data) + size;
    }
}

static void set_tail(json_object *record, const struct buffer *tail)
{
    size_t start = tail->size - MIN(tail->size, TAIL_KEPT_MAX);

    /* Begin at a whole character. */
    for (int i = 0; i < 3 && start > 0 && (tail->data[start] & 0xc0) == 0x80; i++)
        start++;
    json_set_bytes(record, "tail", tail->data + start, tail->size - start);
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
    if (digest->keeps_tail && digest->tail.size > 0 && digest->text.size < digest->size)
        set_tail(record, &digest->tail);
    stream_digest_free(digest);
    return record;
}

void stream_digest_free(struct stream_digest *digest)
{
    buffer_free(&digest->text);
    buffer_free(&digest->tail);
}
