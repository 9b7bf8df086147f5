/* Passes the upstream's response to the guest with its secrets masked, or the broker's own error.
 */
#include <string.h>

#include "vmm/egress/proxy/exchange.h"
#include "vmm/egress/scrub.h"

#define PARTIAL_CONTENT 206
#define RANGE_NOT_SATISFIABLE 416

static bool is_grpc(const struct http_message *request)
{
    const char *type = request->has_head ? http_field(request, "Content-Type") : NULL;

    return type && !strncasecmp(type, "application/grpc", 16);
}

/* A gRPC client shows only the status and the message of a response in its own form. */
static void add_grpc_error(struct http_message *head, const char *type, const char *status,
                           const char *reason)
{
    SCOPED_BUFFER struct buffer message = {0};

    for (const unsigned char *at = (const unsigned char *)reason; *at; at++)
        buffer_printf(&message, *at == '%' || *at > '~' ? "%%%02X" : "%c", *at);
    head->status = 200;
    http_add(&head->fields, "Content-Type", type);
    http_add(&head->fields, "grpc-status", status);
    http_add(&head->fields, "grpc-message", message.data);
}

/* Some clients show only the status line, so the reason is there too. */
void response_send_error(struct peer *guest, const struct http_message *request,
                         const struct error *why)
{
    static const struct {
        enum error_code code;
        unsigned status;
        const char *phrase;
        const char *grpc_status; /* PERMISSION_DENIED, INTERNAL, UNAVAILABLE */
    } answers[] = {{ERROR_DENIED, 403, "Forbidden", "7"},
                   {ERROR_BAD_HTTP, 400, "Bad Request", "13"},
                   {ERROR_IDLE, 504, "Gateway Timeout", "14"},
                   {ERROR_NONE, 502, "Bad Gateway", "14"}};
    SCOPED_HTTP struct http_message head = {.length = HTTP_NO_LENGTH};
    SCOPED_BUFFER struct buffer body = {0};
    size_t i = 0;

    while (answers[i].code && answers[i].code != why->code)
        i++;
    buffer_printf(&body, "mayfly: %s%s", i == 0 ? "denied: " : "", why->message);
    http_add(&head.fields, "Mayfly-Reason", why->message);
    if (guest->http2 && is_grpc(request)) {
        add_grpc_error(&head, "application/grpc", answers[i].grpc_status, body.data);
        peer_send_head(guest, &head, true);
        return;
    }
    buffer_printf(&body, "\n");
    buffer_printf(&head.line, "%s (mayfly: %s)", answers[i].phrase, why->message);
    http_add(&head.fields, "Content-Type", "text/plain");
    http_add(&head.fields, "Connection", "close");
    head.status = answers[i].status;
    head.length = body.size;
    head.has_body = !http_is_method(request, "HEAD");
    peer_send_head(guest, &head, !head.has_body);
    if (head.has_body) {
        peer_send_body(guest, body.data, body.size);
        peer_send_end(guest, &head.trailers);
    }
}

/* Decides whether the response has margins to cut off (byte_range.h). Ranges in units other than
 * bytes, such as rows, cannot split a secret. */
static int choose_cut(struct exchange *x, struct error *err)
{
    const char *sent = http_field(&x->response, "Content-Range");

    x->cuts = x->response.status == PARTIAL_CONTENT && !x->asks_for_part &&
              (!sent || strcasestr(sent, "bytes"));
    if (!x->cuts)
        return 0;
    /* Compressed bytes can be inflated only from their start. */
    if (!sent || (x->body.compressed.active && strncasecmp(sent, "bytes 0-", 8) != 0) ||
        !byte_range_narrow(&x->range, sent, &x->cut))
        return fail(err, ERROR_UPSTREAM,
                    "the response is a range that could hold part of a secret");
    return 0;
}

/* A compressed body's length is withheld. A body that holds a secret compresses better when it also
 * echoes a correct guess at part of that secret. So the length would let a guest guess the secret
 * byte by byte (as in BREACH). HTTP/1 also cannot have both a length and trailers. */
static uint64_t length_for_guest(const struct exchange *x)
{
    const bool needs_chunks = x->response.has_body && x->upstream.http2 && !x->guest.http2 &&
                              http_field(&x->request, "TE");

    if (x->response.status < 200)
        return HTTP_NO_LENGTH;
    if (x->cuts)
        return x->cut.keep;
    return x->body.compressed.active || needs_chunks ? HTTP_NO_LENGTH : x->response.length;
}

/* The upstream's checksums are of the wider range, so a client would take the cut one as damaged.
 */
static void describe_cut(const struct exchange *x, struct buffer *fields)
{
    static const char *const checksums[] = {"Content-MD5", "Content-Digest", "X-Amz-Checksum-",
                                            "X-MS-Content-CRC64"};

    for (const char *name = NULL; (name = http_next(&x->response.fields, name));) {
        for (size_t i = 0; i < ARRAY_LEN(checksums); i++) {
            if (!strncasecmp(name, checksums[i], strlen(checksums[i])))
                http_remove(fields, name);
        }
    }
    http_set(fields, "Content-Range", x->cut.text);
}

/* With `last`, the response has neither a body nor trailers. */
static void pass_head(struct exchange *x, bool last)
{
    const struct http_message *response = &x->response;
    SCOPED_HTTP struct http_message head = {
        .status = x->cuts && x->cut.keep == 0 ? RANGE_NOT_SATISFIABLE : response->status,
        .length = length_for_guest(x),
        .has_body = response->has_body};

    if (head.status == response->status)
        buffer_append(&head.line, response->line.data, response->line.size);
    http_copy_fields(&response->fields, &head.fields);
    if (x->cuts)
        describe_cut(x, &head.fields);
    scrub_whole(&x->masks.patterns, &head.line);
    scrub_whole(&x->masks.patterns, &head.fields);
    if (head.status == SWITCHING_PROTOCOLS) {
        http_add(&head.fields, "Connection", "Upgrade");
        http_add(&head.fields, "Upgrade", "websocket");
    } else if (head.status >= 200 && !x->keep_alive) {
        http_add(&head.fields, "Connection", "close");
    }
    if (x->answered)
        x->usage.entry.status = head.status;
    peer_send_head(&x->guest, &head, last);
}

static void pass_interim(struct exchange *x)
{
    if (!x->guest.is_1_0)
        pass_head(x, false);
    http_free(&x->response);
    http_begin(&x->response, HTTP_RESPONSE);
    x->response.answers_head = http_is_method(&x->request, "HEAD");
}

static int begin_response(struct exchange *x, struct error *err)
{
    const struct http_message *response = &x->response;
    const bool switches = response->status == SWITCHING_PROTOCOLS;

    if (response->status < 100 || (switches && !x->upgrades))
        return fail(err, ERROR_UPSTREAM, "the response has a status that is out of place");
    if (response->status < 200 && !switches) {
        pass_interim(x);
        return 0;
    }
    if (response->has_body && x->masks.patterns.size > 0 &&
        (body_mask_begin(&x->body, &x->request, response, err) < 0 || choose_cut(x, err) < 0))
        return -1;
    x->keep_alive = !switches && !x->guest.is_1_0 && x->request.keeps_alive && x->request.complete;
    x->answered = true;
    /* gRPC reports an error as a head that ends the stream, so it must stay one. */
    x->delivered =
        !response->has_body || (response->complete && !x->cuts &&
                                fifo_size(&response->body) + response->trailers.size == 0);
    pass_head(x, x->delivered);
    return 0;
}

static int end_response(struct exchange *x, struct error *err)
{
    SCOPED_BUFFER struct buffer trailers = {0};

    if (x->cut.keep > 0)
        return fail(err, ERROR_UPSTREAM, "the response is shorter than its range");
    http_copy_fields(&x->response.trailers, &trailers);
    scrub_whole(&x->masks.patterns, &trailers);
    peer_send_end(&x->guest, &trailers);
    x->delivered = true;
    return 1;
}

static int pass_body(struct exchange *x, struct error *err)
{
    struct fifo *text = &x->checked;
    /* A range may end in the middle of a compressed stream. */
    const bool has_range = x->cuts && x->cut.keep == 0 && x->response.complete;
    const int moved =
        has_range ? 1 : body_mask_step(&x->body, &x->masks.patterns, &x->response, text, err);

    if (moved <= 0)
        return moved;
    const size_t size = fifo_size(text);
    const size_t skipped = MIN(size, x->cut.skip);
    const size_t kept = x->cuts ? MIN(size - skipped, x->cut.keep) : size;
    peer_send_body(&x->guest, fifo_front(text) + skipped, kept);
    fifo_drop(text, size);
    x->cut.skip -= skipped;
    x->cut.keep -= x->cuts ? kept : 0;
    return has_range || x->body.done ? end_response(x, err) : 1;
}

/* An upstream may close a kept connection just as a request is sent. An HTTP/1 client expects that,
 * and decides for itself whether to retry. An HTTP/2 client is told to retry, so that must be
 * safe. */
static bool is_retryable(const struct exchange *x)
{
    const struct http2_stream *stream = x->upstream.http2;
    const bool refused = stream && stream->error_code == NGHTTP2_REFUSED_STREAM;
    const bool lost = x->connection->reused && !(stream && stream->closed);

    if (x->usage.entry.received > 0)
        return false;
    if (!x->guest.http2)
        return lost || (refused && x->connection->reused);
    return refused || (lost && (http_is_method(&x->request, "GET") || x->response.answers_head));
}

static int read_response(struct exchange *x, struct error *err)
{
    size_t size = 0;
    const int moved = peer_read(&x->upstream, &x->response, &size, err);

    if (moved >= 0) {
        credential_refresh(&x->masks);
        return egress_usage_charge(&x->usage, 0, size, err) < 0 ? -1 : moved;
    }
    if (err->code == ERROR_BAD_HTTP)
        error_prefix(err, "the response is malformed");
    else
        x->retryable = is_retryable(x);
    err->code = ERROR_UPSTREAM;
    return -1;
}

int response_step(struct exchange *x, struct error *err)
{
    if (x->delivered || !peer_has_room(&x->guest))
        return 0;
    int moved = x->answered ? pass_body(x, err) : 0;
    if (moved != 0)
        return moved;
    moved = read_response(x, err);
    if (moved < 0 || !x->response.has_head)
        return moved;
    if (!x->answered && begin_response(x, err) < 0)
        return -1;
    /* What has come so far goes out in one write. */
    return x->answered && !x->delivered && pass_body(x, err) < 0 ? -1 : moved;
}
