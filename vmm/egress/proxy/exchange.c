#include "vmm/egress/proxy/exchange.h"

#include <string.h>

#include "vmm/base/memory.h"

static void release_upstream(struct exchange *x)
{
    const bool whole = x->response.complete && x->response.keeps_alive && x->request_sent;

    if (!x->connection)
        return;
    const bool reusable = x->upstream.http2 || (whole && peer_is_flushed(&x->upstream));
    if (x->upstream.http2)
        http2_release(x->upstream.http2, NGHTTP2_CANCEL);
    upstream_release(x->session, TAKE(x->connection), reusable);
    x->upstream = (struct peer){0};
}

void exchange_fail(struct exchange *x, const struct error *why)
{
    if (!x->failed)
        egress_usage_end(&x->usage, why);
    release_upstream(x);
    x->finished = x->answered || x->retryable || peer_is_gone(&x->guest);
    if (!x->finished)
        response_send_error(&x->guest, &x->request, why);
    x->failed = x->answered = x->delivered = true;
    x->keep_alive = false;
}

void exchange_end(struct exchange *x)
{
    egress_usage_end(&x->usage, NULL);
    release_upstream(x);
    /* After a whole response, NO_ERROR asks the guest to send no more (RFC 9113, 8.1). */
    if (x->guest.http2)
        http2_release(x->guest.http2, x->guest.http2->sent ? NGHTTP2_NO_ERROR
                                      : x->retryable       ? NGHTTP2_REFUSED_STREAM
                                                           : NGHTTP2_INTERNAL_ERROR);
    http_free(&x->request);
    http_free(&x->forwarded);
    http_free(&x->response);
    aws_signer_free(&x->signer);
    buffer_free(&x->masks.patterns);
    body_mask_free(&x->body);
    fifo_free(&x->checked);
    free(x);
}

static int read_request(struct exchange *x, struct error *err)
{
    size_t size = 0;
    const int moved = peer_read(&x->guest, &x->request, &size, err);

    return moved < 0 && err->code == ERROR_BAD_HTTP ? fail_within(err, "the request is malformed")
                                                    : moved;
}

/* If the signature covers the body, the head waits for all of it. So the upstream cannot be the one
 * to ask for the body. */
static void invite_body(struct exchange *x)
{
    const char *expected = http_field(&x->request, "Expect");

    if (!x->signer || !aws_signer_needs_body(x->signer) || !expected)
        return;
    http_remove(&x->forwarded.fields, "Expect");
    if (!strcasecmp(expected, "100-continue") && !x->guest.is_1_0)
        peer_send_head(&x->guest, &(struct http_message){.status = 100, .length = HTTP_NO_LENGTH},
                       false);
}

static struct exchange *create(struct session *session, struct peer guest)
{
    struct exchange *x = memory_new(1, sizeof(*x));

    x->session = session;
    x->guest = guest;
    egress_usage_begin(&x->usage, session);
    http_begin(&x->request, HTTP_REQUEST);
    http_begin(&x->forwarded, HTTP_REQUEST);
    http_begin(&x->response, HTTP_RESPONSE);
    return x;
}

static void start(struct exchange *x)
{
    struct error err;

    if ((!x->request.has_head && read_request(x, &err) < 0) || forward_prepare(x, &err) < 0) {
        exchange_fail(x, &err);
        return;
    }
    x->response.answers_head = http_is_method(&x->request, "HEAD");
    invite_body(x);
}

struct exchange *exchange_start(struct session *session, struct http2_stream *stream)
{
    struct exchange *x = create(session, (struct peer){&session->guest, .http2 = stream});

    start(x);
    return x;
}

/* The steps below return whether anything moved, or -1. */
static int send_head(struct exchange *x, struct error *err)
{
    const struct http_message *request = &x->request;
    struct http_message *head = &x->forwarded;

    if (x->signer && aws_signer_needs_body(x->signer) && !request->complete)
        return 0;
    if (x->signer)
        credential_add_mask(&x->masks, aws_signer_sign(x->signer, head, &request->body));
    const size_t size = strlen(head->method) + head->line.size + head->fields.size;
    if (egress_usage_charge(&x->usage, size, 0, err) < 0)
        return -1;
    x->head_sent = true;
    x->request_sent = request->complete && fifo_size(&request->body) == 0;
    peer_send_head(&x->upstream, head, x->request_sent);
    http_free(head);
    return 1;
}

/* Sets x->sendable. Only a signer holds bytes back. */
static int read_body(struct exchange *x, struct error *err)
{
    struct http_message *request = &x->request;
    const int moved = read_request(x, err);

    if (moved < 0)
        return -1;
    x->sendable = fifo_size(&request->body);
    if (x->signer && aws_signer_pass_body(x->signer, request, &x->sendable, err) < 0)
        return -1;
    return moved;
}

/* A request's trailers are dropped, since a server might read them as headers. */
static int send_request(struct exchange *x, struct error *err)
{
    struct fifo *body = &x->request.body;
    int moved = x->head_sent ? 0 : send_head(x, err);

    if (moved < 0 || x->request_sent || peer_is_gone(&x->upstream) || !peer_has_room(&x->upstream))
        return moved;
    if (x->sendable == 0 && (moved |= read_body(x, err)) < 0)
        return -1;
    if (!x->head_sent)
        return moved;
    const size_t size = MIN(x->sendable, STREAM_CHUNK);
    if (egress_usage_charge(&x->usage, size, 0, err) < 0)
        return -1;
    peer_send_body(&x->upstream, fifo_front(body), size);
    fifo_drop(body, size);
    x->sendable -= size;
    x->request_sent = x->request.complete && fifo_size(body) == 0;
    if (x->request_sent) {
        peer_send_end(&x->upstream, &(struct buffer){0});
        fifo_free(body);
        aws_signer_free(&x->signer);
    }
    return moved || size > 0 || x->request_sent;
}

static int advance(struct exchange *x, struct error *err)
{
    x->finished = x->delivered && peer_is_flushed(&x->guest);
    if (x->finished)
        return 1;
    if (peer_is_gone(&x->guest))
        return fail(err, ERROR_CLOSED, "the guest %s",
                    x->guest.http2 ? "cancelled the request" : "closed the connection");
    if (x->failed)
        return 0;
    const int sent = send_request(x, err);
    const int received = sent < 0 ? -1 : response_step(x, err);
    return received < 0 ? -1 : sent || received;
}

bool exchange_step(struct exchange *x)
{
    struct error err;
    const int moved = x->finished ? 1 : advance(x, &err);

    if (moved < 0)
        exchange_fail(x, &err);
    return moved != 0;
}

bool exchange_run(struct session *session, struct http_message *request)
{
    struct exchange *x = create(session, (struct peer){&session->guest, .is_1_0 = request->is_1_0});
    struct error err;

    x->request = *request;
    http_begin(request, HTTP_REQUEST);
    start(x);
    while (!x->finished) {
        const bool moved = exchange_step(x);
        if (!session_pump(session) && !moved && session_wait(session, &err) < 0)
            exchange_fail(x, &err);
    }
    /* A compressed body may have made the queue large. */
    if (x->body.compressed.is_large && !x->failed)
        fifo_free(&session->guest.out);
    if (!x->failed && x->response.status == SWITCHING_PROTOCOLS &&
        tunnel_run(session, &x->usage, x->upstream.socket, &x->masks, &err) < 0)
        exchange_fail(x, &err);
    const bool keep_alive = x->keep_alive;
    exchange_end(x);
    return keep_alive;
}
