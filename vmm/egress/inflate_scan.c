#include "vmm/egress/inflate_scan.h"

#include <stdatomic.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/scrub.h"

/* Added to the window bits, this makes zlib accept either a zlib or a gzip header. */
#define EITHER_HEADER 32
/* The most input that one step reads, and the most text that it produces. */
#define STEP_SIZE (64 * KIB)
/* The most bytes, of compressed data and its checkpoints, that may wait for release. */
#define HELD_MAX MIB
/* Only a few scans at a time may hold more than this, so that all fit in the broker's memory. */
#define HELD_USUAL (2 * STEP_SIZE)
#define LARGE_SCANS_MAX 16

static atomic_uint large_scans;

/* The first `compressed` bytes of the body inflate to exactly `text` bytes. */
struct checkpoint {
    uint64_t compressed;
    uint64_t text;
};

int inflate_scan_begin(struct inflate_scan *scan, const char *coding, struct error *err)
{
    if (!*coding || !strcasecmp(coding, "identity"))
        return 0;
    if (strcasecmp(coding, "gzip") != 0 && strcasecmp(coding, "x-gzip") != 0 &&
        strcasecmp(coding, "deflate") != 0)
        return fail(err, ERROR_UPSTREAM,
                    "the response has an encoding that was not asked for, and that could hide a "
                    "secret");
    memory_require(inflateInit2(&scan->stream, MAX_WBITS + EITHER_HEADER) == Z_OK);
    scan->active = true;
    return 0;
}

void inflate_scan_free(struct inflate_scan *scan)
{
    if (scan->active)
        inflateEnd(&scan->stream);
    if (scan->is_large)
        large_scans--;
    fifo_free(&scan->held);
    fifo_free(&scan->text);
    fifo_free(&scan->checkpoints);
}

static int refuse_secrets(const struct buffer *patterns, const struct fifo *bytes,
                          struct error *err)
{
    if (scrub_finds(patterns, bytes))
        return fail(err, ERROR_UPSTREAM,
                    "the compressed response holds a secret, so it was cut off");
    return 0;
}

static size_t count_uninflated(const struct inflate_scan *scan)
{
    return fifo_size(&scan->held) - (size_t)(scan->inflated - scan->released);
}

/* The compressed bytes are searched too, since gzip's header has plain text: a name, a comment. */
static int take_input(struct inflate_scan *scan, const struct buffer *patterns, struct fifo *in,
                      struct error *err)
{
    const size_t size = MIN(fifo_size(in), STEP_SIZE);
    const size_t held = fifo_size(&scan->held) + fifo_size(&scan->checkpoints) + size;

    if (held > HELD_MAX)
        return fail(err, ERROR_UPSTREAM,
                    "the response has over 1 MiB of compressed data within one word of its text");
    if (held > HELD_USUAL && !scan->is_large) {
        scan->is_large = true;
        if (++large_scans > LARGE_SCANS_MAX)
            return fail(err, ERROR_UPSTREAM,
                        "over %d compressed responses are being held back at once: try again",
                        LARGE_SCANS_MAX);
    }
    fifo_append(&scan->held, fifo_front(in), size);
    fifo_drop(in, size);
    return refuse_secrets(patterns, &scan->held, err);
}

/* Gives zlib half of the remaining input. Checkpoints are then closest together at the end of the
 * input, so little more than the last word of the text is held back. */
static int inflate_some(struct inflate_scan *scan, struct error *err)
{
    z_stream *stream = &scan->stream;
    const char *next = fifo_front(&scan->held) + (scan->inflated - scan->released);
    const size_t offered = (count_uninflated(scan) + 1) / 2;
    size_t zeros = 0;

    /* tar pads a compressed archive with zeros when it writes to a pipe or a tape. */
    while (!scan->in_member && zeros < offered && next[zeros] == 0)
        zeros++;
    scan->inflated += zeros;
    if (zeros > 0)
        return 0;
    stream->next_out = (Bytef *)fifo_reserve(&scan->text, STEP_SIZE);
    stream->avail_out = STEP_SIZE;
    stream->next_in = (Bytef *)next;
    stream->avail_in = (uInt)offered;
    const int status = inflate(stream, Z_SYNC_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR)
        return fail(err, ERROR_UPSTREAM, "the response's compression is damaged");
    scan->inflated += offered - stream->avail_in;
    fifo_commit(&scan->text, STEP_SIZE - stream->avail_out);
    scan->in_member = status != Z_STREAM_END;
    scan->more_output = scan->in_member && stream->avail_out == 0;
    /* Another gzip member may follow. */
    if (!scan->in_member)
        inflateReset(stream);
    return 0;
}

/* Searches the new text, and moves `safe` to the last checkpoint that has only clean text. */
static int check_text(struct inflate_scan *scan, const struct buffer *patterns, struct error *err)
{
    struct fifo *checkpoints = &scan->checkpoints;
    struct checkpoint point = {scan->inflated, scan->clean + fifo_size(&scan->text)};

    if (refuse_secrets(patterns, &scan->text, err) < 0)
        return -1;
    if (!scan->more_output)
        fifo_append(checkpoints, &point, sizeof(point));
    const size_t releasable = scrub_settled(patterns, &scan->text);
    fifo_drop(&scan->text, releasable);
    scan->clean += releasable;
    for (; fifo_size(checkpoints) > 0; fifo_drop(checkpoints, sizeof(point))) {
        memcpy(&point, fifo_front(checkpoints), sizeof(point));
        if (point.text > scan->clean)
            break;
        scan->safe = point.compressed;
    }
    return 0;
}

static void release(struct inflate_scan *scan, size_t size, struct fifo *out)
{
    fifo_append(out, fifo_front(&scan->held), size);
    fifo_drop(&scan->held, size);
    scan->released += size;
}

static bool has_work(const struct inflate_scan *scan)
{
    return scan->more_output || count_uninflated(scan) > 0;
}

int inflate_scan_step(struct inflate_scan *scan, const struct buffer *patterns, struct fifo *in,
                      struct fifo *out, struct error *err)
{
    if (!has_work(scan) && fifo_size(in) == 0)
        return 0;
    if ((!has_work(scan) && take_input(scan, patterns, in, err) < 0) ||
        inflate_some(scan, err) < 0 || check_text(scan, patterns, err) < 0)
        return -1;
    /* Release nothing from a piece of input until all of it has been searched. */
    if (has_work(scan))
        return 1;
    const size_t size =
        MIN((size_t)(scan->safe - scan->released), scrub_settled(patterns, &scan->held));
    release(scan, size, out);
    return 1;
}

int inflate_scan_finish(struct inflate_scan *scan, struct fifo *out, struct error *err)
{
    if (scan->in_member)
        return fail(err, ERROR_UPSTREAM, "the response's compression is cut short");
    release(scan, fifo_size(&scan->held), out);
    return 0;
}
