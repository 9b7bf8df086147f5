/* Streams the request's body and the response at the same time, each with backpressure. */
#include <string.h>

#include "vmm/egress/inflate_scan.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/scrub.h"

#define SWITCHING_PROTOCOLS 101
#define PARTIAL_CONTENT 206
#define RANGE_NOT_SATISFIABLE 416

struct exchange {
    struct session *session;
    struct http_message *request;
    struct exchange_options *options;
    bool request_sent;

    struct http_message response;
    /* The body passes through one of these two, if the host gets a secret. */
    struct scrubber scrubber;
    struct inflate_scan compressed;
    struct fifo checked; /* what they have released */
    struct byte_cut cut; /* what remains to skip and to keep, if the response has margins */
    bool cuts;
    bool chunked; /* towards the guest */
    bool keep_alive;
    bool delivered;
};

static void exchange_free(struct exchange *x)
{
    http_free(&x->response);
    scrubber_free(&x->scrubber);
    inflate_scan_free(&x->compressed);
    fifo_free(&x->checked);
}

static void expect_response(struct exchange *x)
{
    http_free(&x->response);
    http_begin(&x->response, HTTP_RESPONSE);
    x->response.answers_head = x->request->parser.method == HTTP_HEAD;
}

/* These steps return whether anything moved, or -1. */
static int send_body(struct exchange *x, struct error *err)
{
    struct stream *guest = &x->session->guest;
    struct stream *upstream = &x->session->upstream;
    struct http_message *request = x->request;

    if (x->request_sent || upstream->broken || !stream_has_room(upstream))
        return 0;
    const bool filled = !request->complete && stream_fill(guest);
    if (http_feed(request, &guest->in, guest->ended, err) < 0)
        return fail_within(err, "the request is malformed");
    const size_t size = fifo_size(&request->body);
    if (egress_usage_charge(x->session, size, 0, err) < 0)
        return -1;
    http_put_body(&upstream->out, request->chunked, fifo_front(&request->body), size,
                  request->complete);
    fifo_drop(&request->body, size);
    x->request_sent = request->complete;
    return filled || size > 0 || request->complete;
}

static int choose_decoding(struct exchange *x, struct error *err)
{
    const struct http_message *response = &x->response;
    const char *coding = http_field(response, "Content-Encoding");

    if (!coding || !response->has_body || x->options->patterns.size == 0)
        return 0;
    return inflate_scan_begin(
        &x->compressed, http_count(response, "Content-Encoding") == 1 ? coding : "several", err);
}

/* Decides whether the response has margins to cut off (byte_range.h). Ranges in units other than
 * bytes, such as rows, cannot split a secret. */
static int choose_cut(struct exchange *x, struct error *err)
{
    const struct http_message *response = &x->response;
    const char *sent = http_field(response, "Content-Range");

    x->cuts = response->parser.status_code == PARTIAL_CONTENT && response->has_body &&
              x->options->patterns.size > 0 && (!sent || strcasestr(sent, "bytes"));
    if (!x->cuts)
        return 0;
    /* Compressed bytes can be inflated only from their start. */
    if (!sent || (x->compressed.active && strncasecmp(sent, "bytes 0-", 8) != 0) ||
        !byte_range_narrow(&x->options->range, sent, &x->cut))
        return fail(err, ERROR_UPSTREAM,
                    "the response is a range that could hold part of a secret");
    return 0;
}

static unsigned status_for_guest(const struct exchange *x)
{
    return x->cuts && x->cut.keep == 0 ? RANGE_NOT_SATISFIABLE : x->response.parser.status_code;
}

/* A compressed body's length is withheld. A body that holds a secret compresses better when it also
 * echoes a correct guess at part of that secret. So the length would let a guest guess the secret
 * byte by byte (as in BREACH). */
static uint64_t length_for_guest(const struct exchange *x)
{
    if (x->cuts)
        return x->cut.keep;
    return x->compressed.active ? HTTP_NO_LENGTH : x->response.length;
}

/* Queues the response's head, scrubbed. `connection` is the Connection header lines for the guest,
 * if any. */
static void pass_head(struct exchange *x, const char *connection, uint64_t length)
{
    const struct http_message *response = &x->response;
    static const char *const of_range[] = {"Content-Range", "Content-MD5", "Content-Digest", NULL};
    static const char *const none[] = {NULL};
    const unsigned status = status_for_guest(x);
    const bool has_reason = response->line.data && status == response->parser.status_code;
    SCOPED_BUFFER struct buffer head = {0};
    SCOPED_BUFFER struct buffer framing = {0};
    SCOPED(scrubber_free) struct scrubber scrubber = {0};
    struct fifo *out = &x->session->guest.out;

    buffer_printf(&head, "HTTP/1.1 %u %s\r\n", status, has_reason ? response->line.data : "");
    http_copy_fields(response, x->cuts ? of_range : none, &head);
    if (x->cuts)
        buffer_printf(&head, "Content-Range: %s\r\n", x->cut.text);
    fifo_append(&scrubber.text, head.data, head.size);
    scrub_release(&x->options->patterns, &scrubber, head.size, out);
    buffer_printf(&framing, "%s", connection);
    http_end_head(&framing, x->chunked, length);
    fifo_append(out, framing.data, framing.size);
}

static int begin_response(struct exchange *x, struct error *err)
{
    const struct http_message *response = &x->response;
    const unsigned status = response->parser.status_code;
    const bool is_1_1 = http_is_1_1(x->request);

    if (status < 100 || (status == SWITCHING_PROTOCOLS && !x->options->upgrades))
        return fail(err, ERROR_UPSTREAM, "the response has a status that is out of place");
    if (status < 200 && status != SWITCHING_PROTOCOLS) {
        if (is_1_1)
            pass_head(x, "", HTTP_NO_LENGTH);
        expect_response(x);
        return 0;
    }
    if (choose_decoding(x, err) < 0 || choose_cut(x, err) < 0)
        return -1;
    const uint64_t length = length_for_guest(x);
    x->chunked = response->has_body && length == HTTP_NO_LENGTH && is_1_1;
    x->keep_alive = is_1_1 && x->request->keeps_alive && x->request->complete;
    x->session->entry.status = status_for_guest(x);
    x->session->answered = true;
    if (status == SWITCHING_PROTOCOLS)
        pass_head(x, "Connection: Upgrade\r\nUpgrade: websocket\r\n", HTTP_NO_LENGTH);
    else
        pass_head(x, x->keep_alive ? "" : "Connection: close\r\n", length);
    return 0;
}

/* These two move the body received so far to x->checked, and set x->delivered at its end. */
static int mask_body(struct exchange *x)
{
    const struct buffer *patterns = &x->options->patterns;
    struct fifo *body = &x->response.body;
    struct fifo *text = &x->scrubber.text;
    const size_t size = fifo_size(body);

    x->delivered = x->response.complete;
    if (size == 0 && !x->delivered)
        return 0;
    fifo_append(text, fifo_front(body), size);
    fifo_drop(body, size);
    const size_t releasable = x->delivered ? fifo_size(text) : scrub_settled(patterns, text);
    scrub_release(patterns, &x->scrubber, releasable, &x->checked);
    return 1;
}

static int scan_compressed_body(struct exchange *x, struct error *err)
{
    const int moved = inflate_scan_step(&x->compressed, &x->options->patterns, &x->response.body,
                                        &x->checked, err);

    if (moved != 0 || !x->response.complete)
        return moved;
    x->delivered = true;
    /* A range may end in the middle of the compressed stream. */
    if (x->cuts && x->cut.keep == 0)
        return 1;
    return inflate_scan_finish(&x->compressed, &x->checked, err) < 0 ? -1 : 1;
}

static int pass_body(struct exchange *x, struct error *err)
{
    struct fifo *text = &x->checked;
    const int moved = x->compressed.active ? scan_compressed_body(x, err) : mask_body(x);

    if (moved <= 0)
        return moved;
    const size_t size = fifo_size(text);
    const size_t skipped = MIN(size, x->cut.skip);
    const size_t kept = x->cuts ? MIN(size - skipped, x->cut.keep) : size;
    fifo_drop(text, skipped);
    http_put_body(&x->session->guest.out, x->chunked, fifo_front(text), kept, x->delivered);
    fifo_drop(text, size - skipped);
    x->cut.skip -= skipped;
    x->cut.keep -= x->cuts ? kept : 0;
    if (x->delivered && x->cut.keep > 0)
        return fail(err, ERROR_UPSTREAM, "the response is shorter than its range");
    return 1;
}

static int read_response(struct exchange *x, struct error *err)
{
    struct session *session = x->session;
    struct stream *upstream = &session->upstream;
    const size_t before = fifo_size(&upstream->in);
    const bool moved = before > 0 || stream_fill(upstream);
    const bool over = upstream->ended && fifo_size(&upstream->in) == 0;

    if (egress_usage_charge(session, 0, fifo_size(&upstream->in) - before, err) < 0)
        return -1;
    credential_refresh(x->options);
    if (over && (upstream->cut || session->entry.received == 0)) {
        /* On a reused connection, close without a 502: clients expect that of keep-alive
         * connections, and handle it. */
        session->answered |= x->options->reused;
        return fail(err, ERROR_UPSTREAM, "the upstream closed the connection");
    }
    if (http_feed(&x->response, &upstream->in, over, err) < 0) {
        err->code = ERROR_UPSTREAM;
        return fail_within(err, "the response is malformed");
    }
    return moved || over;
}

static int receive(struct exchange *x, struct error *err)
{
    if (x->delivered || !stream_has_room(&x->session->guest))
        return 0;
    int moved = x->session->answered ? pass_body(x, err) : 0;
    if (moved != 0)
        return moved;
    moved = read_response(x, err);
    if (moved < 0 || !x->response.has_head)
        return moved;
    if (!x->session->answered && begin_response(x, err) < 0)
        return -1;
    /* What has come so far goes out in one write. */
    return x->session->answered && pass_body(x, err) < 0 ? -1 : moved;
}

int exchange_run(struct session *session, struct http_message *request,
                 struct exchange_options *options, struct error *err)
{
    SCOPED(exchange_free) struct exchange x = {session, request, .options = options};
    struct stream *guest = &session->guest;
    struct stream *upstream = &session->upstream;

    expect_response(&x);
    while (!x.delivered || fifo_size(&guest->out) > 0) {
        if (guest->broken)
            return fail(err, ERROR_CLOSED, "the guest closed the connection");
        const int sent = send_body(&x, err);
        if (sent < 0)
            return -1;
        bool moved = stream_drain(upstream);
        const int received = receive(&x, err);
        if (received < 0)
            return -1;
        moved |= stream_drain(guest);
        if (!moved && !sent && !received && stream_wait(guest, upstream, session->timeout, err) < 0)
            return -1;
    }
    /* A compressed body may have made the queue large. */
    if (x.compressed.is_large)
        fifo_free(&guest->out);
    if (session->entry.status == SWITCHING_PROTOCOLS)
        return tunnel_run(session, options, err);
    if (!x.response.keeps_alive || !x.request_sent || fifo_size(&upstream->out) > 0)
        stream_close(upstream);
    return x.keep_alive;
}
