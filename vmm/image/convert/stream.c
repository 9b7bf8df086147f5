#include "vmm/image/convert/stream.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/units.h"
#include "vmm/image/reference.h"

int budget_check(const struct budget *budget, uint64_t coming, uint64_t unread, struct error *err)
{
    uint64_t limit = budget->max_size ? budget->max_size : IMAGE_SIZE_DEFAULT;

    if (coming > limit || budget->unpacked > limit - coming)
        return fail(err, ERROR_TOO_LARGE,
                    "the image unpacks to more than the limit of %s (--max-size)",
                    units_format_size(limit).text);
    double input = ((double)budget->packed + (double)unread) * budget->scale;
    if (!budget->max_size &&
        (double)(budget->unpacked + coming) > IMAGE_EXPANSION_FLOOR + IMAGE_EXPANSION_MAX * input)
        return fail(err, ERROR_TOO_LARGE,
                    "the image unpacks to over %d times its size, as a decompression bomb does "
                    "(if it is sound, name a limit with --max-size)",
                    IMAGE_EXPANSION_MAX);
    return 0;
}

int budget_spend(struct budget *budget, uint64_t size, struct error *err)
{
    budget->unpacked += size;
    return budget_check(budget, 0, 0, err);
}

/* Leaves the input empty only at the end of the blob. */
static int refill(struct stream *stream, struct error *err)
{
    if (stream->window.in_size > 0)
        return 0;
    ssize_t count = blob_read(stream->blob, stream->in, sizeof(stream->in), err);
    if (count < 0)
        return -1;
    stream->window.in = stream->in;
    stream->window.in_size = (size_t)count;
    if (!stream->budget->repeating)
        stream->budget->packed += (uint64_t)count;
    return 0;
}

struct stream *stream_open(struct blob *blob, const char *digest, struct budget *budget,
                           struct error *err)
{
    SCOPED_STREAM struct stream *stream = memory_new(1, sizeof(*stream));

    stream->blob = blob;
    stream->budget = budget;
    stream->digest = digest;
    sha256_begin(&stream->hash);
    if (refill(stream, err) < 0)
        return NULL;
    stream->codec = codec_detect(stream->in, stream->window.in_size);
    return TAKE(stream);
}

void stream_close(struct stream **stream)
{
    if (*stream && (*stream)->in_member)
        (*stream)->codec->end(&(*stream)->state);
    free(TAKE(*stream));
}

/* Between members, skips padding and begins the next. Returns 0 if there is none. */
static int enter_member(struct stream *stream, struct error *err)
{
    struct codec_window *window = &stream->window;

    while (!stream->in_member) {
        if (refill(stream, err) < 0)
            return -1;
        if (window->in_size == 0)
            return 0;
        if (*window->in == 0) {
            window->in++;
            window->in_size--;
        } else {
            stream->in_member = stream->codec->begin(&stream->state);
            memory_require(stream->in_member);
        }
    }
    return 1;
}

static ssize_t decompress(struct stream *stream, struct error *err)
{
    const struct codec *codec = stream->codec;
    struct codec_window *window = &stream->window;

    window->out = stream->out;
    window->out_size = sizeof(stream->out);
    while (window->out == stream->out) {
        int entered = enter_member(stream, err);

        if (entered <= 0)
            return entered;
        if (refill(stream, err) < 0)
            return -1;
        bool starved = window->in_size == 0;
        enum codec_result result = codec->step(&stream->state, window);
        if (result == CODEC_CORRUPT)
            return fail(err, ERROR_BAD_IMAGE, "its %s data is corrupt", codec->name);
        if (result == CODEC_END) {
            codec->end(&stream->state);
            stream->in_member = false;
        } else if (starved && window->out == stream->out) {
            return fail(err, ERROR_BAD_IMAGE, "its %s data is cut short", codec->name);
        }
    }
    return window->out - stream->out;
}

ssize_t stream_next(struct stream *stream, const void **data, struct error *err)
{
    ssize_t count;

    if (stream->codec) {
        count = decompress(stream, err);
        *data = stream->out;
    } else {
        count = refill(stream, err) < 0 ? -1 : (ssize_t)stream->window.in_size;
        stream->window.in_size = 0;
        *data = stream->in;
    }
    if (count < 0)
        return -1;
    if (stream->digest)
        sha256_add(&stream->hash, *data, (size_t)count);
    stream->done += (uint64_t)count;
    return budget_spend(stream->budget, (uint64_t)count, err) < 0 ? -1 : count;
}

int stream_finish(struct stream *stream, struct error *err)
{
    const void *data;
    ssize_t count;

    while ((count = stream_next(stream, &data, err)) > 0)
        continue;
    if (count < 0 || blob_verify(stream->blob, err) < 0)
        return -1;
    if (stream->digest &&
        strcmp(sha256_end(&stream->hash).hex, image_digest_hex(stream->digest)) != 0)
        return fail(err, ERROR_BAD_IMAGE, "it is corrupt: it does not unpack to the digest %s",
                    stream->digest);
    return 0;
}
