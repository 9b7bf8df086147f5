/* Relays bytes that are not HTTP requests to the broker: TLS, a forwarded port, a WebSocket. */
#include "vmm/egress/proxy/credentials.h"
#include "vmm/egress/scrub.h"

/* Tracks the frames that a WebSocket's server sends (RFC 6455, 5.2). A server's frames have no
 * masking key, so they can be scrubbed. */
struct frames {
    struct masks *masks;
    struct scrubber scrubber;
    unsigned head_seen;
    unsigned head_size;
    uint64_t left; /* of the payload */
};

static void frames_free(struct frames *frames)
{
    scrubber_free(&frames->scrubber);
}

static void parse_head_byte(struct frames *frames, unsigned char byte)
{
    if (++frames->head_seen == 2) {
        const unsigned length = byte & 0x7fU;
        frames->head_size = 2 + (length == 126 ? 2U : 0) + (length == 127 ? 8U : 0);
        frames->left = length < 126 ? length : 0;
    } else if (frames->head_seen > 2) {
        frames->left = frames->left << 8 | byte;
    }
    if (frames->head_seen == frames->head_size)
        frames->head_seen = 0;
}

/* Tracks frame boundaries. Returns the offset in `data` of an unfinished payload, or `size` if
 * there is none. */
static size_t track_frames(struct frames *frames, const char *data, size_t size)
{
    for (size_t at = 0; at < size;) {
        if (frames->head_seen > 0 || frames->left == 0) {
            parse_head_byte(frames, (unsigned char)data[at++]);
        } else if (frames->left > size - at) {
            frames->left -= size - at;
            return at;
        } else {
            at += frames->left;
            frames->left = 0;
        }
    }
    return size;
}

/* A complete frame is never held back, since no more data may come to release it. */
static void pass_frames(struct frames *frames, struct fifo *in, struct fifo *out)
{
    struct fifo *text = &frames->scrubber.text;
    const size_t held = fifo_size(text);
    const size_t whole = track_frames(frames, fifo_front(in), fifo_size(in));

    credential_refresh(frames->masks);
    fifo_append(text, fifo_front(in), fifo_size(in));
    fifo_drop(in, fifo_size(in));
    const struct buffer *patterns = &frames->masks->patterns;
    const size_t size = MAX(scrub_settled(patterns, text), whole ? held + whole : 0);
    scrub_release(patterns, &frames->scrubber, size, out);
}

/* Returns whether anything moved, or -1. `frames` is NULL unless they are scrubbed. */
static int relay(struct usage *usage, struct stream *from, struct stream *to, bool upwards,
                 struct frames *frames, struct error *err)
{
    bool moved = false;

    if (fifo_size(&to->out) == 0 && !to->broken) {
        moved = fifo_size(&from->in) > 0 || stream_fill(from);
        const size_t size = fifo_size(&from->in);
        if (egress_usage_charge(usage, upwards ? size : 0, upwards ? 0 : size, err) < 0)
            return -1;
        if (!frames) {
            const struct fifo emptied = to->out;
            to->out = from->in;
            from->in = emptied;
        } else if (size > 0)
            pass_frames(frames, &from->in, &to->out);
    }
    moved |= stream_drain(to);
    return (from->ended && fifo_size(&from->in) == 0 && stream_finish(to)) || moved;
}

int tunnel_run(struct session *session, struct usage *usage, struct stream *upstream,
               struct masks *masks, struct error *err)
{
    SCOPED(frames_free) struct frames frames = {.masks = masks};
    struct frames *scrubbed = masks && masks->patterns.size > 0 ? &frames : NULL;
    struct stream *guest = &session->guest;

    while (!(guest->finished || guest->broken) || !(upstream->finished || upstream->broken)) {
        const int up = relay(usage, guest, upstream, true, NULL, err);
        const int down = up < 0 ? -1 : relay(usage, upstream, guest, false, scrubbed, err);
        if (down < 0 || (!up && !down && stream_wait(guest, upstream, session->timeout, err) < 0))
            return -1;
    }
    return 0;
}
