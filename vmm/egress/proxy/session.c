#include "vmm/egress/proxy/session.h"

#include <string.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/egress/proxy/exchange.h"
#include "vmm/egress/proxy/tls.h"

/* How long to discard input before closing. Closing while a client is still sending would reset the
 * connection before the client had read its response. */
#define LINGER (10 * SECOND)

bool session_pump(struct session *session)
{
    bool moved = session->http2 ? http2_pump(session->http2) : stream_drain(&session->guest);

    for (struct upstream *each = session->upstreams; each; each = each->next)
        moved |= each->http2 ? http2_pump(each->http2) : stream_drain(&each->socket);
    return moved;
}

int session_wait(struct session *session, struct error *err)
{
    size_t count = 1;

    for (const struct upstream *each = session->upstreams; each; each = each->next)
        count++;
    SCOPED_FREE struct stream **streams = memory_new(count, sizeof(struct stream *));
    struct stream **next = streams;
    *next++ = &session->guest;
    for (struct upstream *each = session->upstreams; each; each = each->next)
        *next++ = &each->socket;
    return stream_wait_any(streams, count, session->timeout, err);
}

/* Returns 1 once the head is read, 0 if the guest closes or goes idle first, or -1. */
static int read_head(struct session *session, struct http_message *request, struct error *err)
{
    struct stream *guest = &session->guest;

    while (http_feed(request, &guest->in, false, err) == 0) {
        if (request->has_head)
            return 1;
        if (stream_await(guest, session->timeout, err) < 0)
            return 0;
    }
    return fail_within(err, "the request is malformed");
}

int session_admit(struct session *session, struct route *route, const char *method,
                  struct error *err)
{
    const char *reason;

    egress_usage_describe(&session->usage, &route->endpoint, method, "");
    const ssize_t index = plan_match(session->plan, &route->endpoint, NULL, NULL, &reason);
    if (index < 0)
        return fail(err, ERROR_DENIED, "%s", reason);
    route->rule = (size_t)index;
    json_object *rule = plan_rule(session->plan, route->rule);
    if (!json_get_text(rule, "address") && address_is_plainly_private(route->endpoint.host))
        return fail(err, ERROR_DENIED, REASON_PRIVATE);
    /* If the broker inspects the requests inside, those count against max_requests instead. */
    return egress_usage_allow(&session->usage, route->rule, !rule_inspects(rule), err);
}

/* Sends `established`, and waits for the guest's first bytes. */
static int await_guest(struct session *session, const char *established, struct error *err)
{
    struct stream *guest = &session->guest;

    fifo_append(&guest->out, established, strlen(established));
    session->answered = true;
    session->usage.entry.status = 200;
    for (stream_drain(guest); fifo_size(&guest->out) > 0; stream_drain(guest)) {
        if (stream_wait(guest, NULL, session->timeout, err) < 0)
            return -1;
    }
    return fifo_size(&guest->in) > 0 ? 0 : stream_await(guest, session->timeout, err);
}

/* Only TLS can be tunnelled unread. Anything else must be HTTP, and each request is checked against
 * the rules. */
int session_open(struct session *session, const struct endpoint *endpoint, const char *established,
                 struct error *err)
{
    struct stream *guest = &session->guest;
    struct route route = {.endpoint = *endpoint};
    struct upstream *unread = NULL;

    guest_port_resolve(session->plan, &route.endpoint);
    if (session_admit(session, &route, "CONNECT", err) < 0)
        return -1;
    if (!rule_inspects(plan_rule(session->plan, route.rule)) &&
        !(unread = upstream_open(session, &route, UPSTREAM_TUNNEL, &session->usage, err)))
        return -1;
    if (await_guest(session, established, err) < 0)
        return -1;
    const bool local = !unread && guest_port_exists(session->plan, &route.endpoint);
    route.secure = *fifo_front(&guest->in) == TLS_HANDSHAKE;
    if (route.secure && tls_check_hello(guest, route.endpoint.host, local, err) < 0)
        return -1;
    if (route.secure && unread)
        return tunnel_run(session, &session->usage, &unread->socket, NULL, err);
    if (unread)
        upstream_release(session, unread, true);
    session->connected = true;
    session->fixed = route;
    return route.secure && tls_accept(guest, route.endpoint.host, local, err) < 0 ? -1 : 1;
}

static int serve_connect(struct session *session, const struct http_message *request,
                         struct error *err)
{
    struct endpoint endpoint;

    if (session->connected)
        return fail(err, ERROR_BAD_HTTP, "CONNECT cannot be nested");
    if (!endpoint_parse(request->line.data, request->line.size, HTTPS_PORT, &endpoint))
        return fail(err, ERROR_BAD_HTTP, "CONNECT does not name a host and port");
    return session_open(session, &endpoint, "HTTP/1.1 200 Connection established\r\n\r\n", err);
}

/* Returns whether another request may follow. */
static bool serve_request(struct session *session)
{
    SCOPED_HTTP struct http_message request;
    struct error err;

    http_begin(&request, HTTP_REQUEST);
    egress_usage_begin(&session->usage, session);
    session->answered = false;
    int status = read_head(session, &request, &err);
    if (status > 0 && !http_is_method(&request, "CONNECT"))
        return exchange_run(session, &request);
    if (status > 0)
        status = serve_connect(session, &request, &err);
    egress_usage_end(&session->usage, status < 0 ? &err : NULL);
    if (status < 0 && !session->answered)
        response_send_error(&(struct peer){.socket = &session->guest}, &request, &err);
    return status > 0;
}

/* With TLS the handshake has said so. Without, the guest starts with HTTP/2's preface. */
static bool speaks_http2(struct session *session)
{
    static const char preface[] = "PRI *";
    struct stream *guest = &session->guest;
    struct error ignored;

    if (!session->connected || guest->tls)
        return tls_is_http2(guest);
    while (!memcmp(fifo_front(&guest->in), preface, MIN(fifo_size(&guest->in), strlen(preface)))) {
        if (fifo_size(&guest->in) >= strlen(preface))
            return true;
        if (stream_await(guest, session->timeout, &ignored) < 0)
            break;
    }
    return false;
}

static void serve_requests(struct session *session)
{
    while (!session->connected) {
        if (!serve_request(session))
            return;
    }
    if (speaks_http2(session)) {
        multiplex_serve(session);
        return;
    }
    while (serve_request(session))
        continue;
}

static void linger(struct stream *guest, int64_t timeout)
{
    struct error ignored;

    while (!guest->broken && !guest->finished) {
        if (!stream_drain(guest) && !stream_finish(guest) &&
            stream_wait(guest, NULL, timeout, &ignored) < 0)
            return;
    }
    const int64_t deadline = clock_now() + LINGER;
    while (clock_now() < deadline && stream_await(guest, LINGER, &ignored) == 0)
        fifo_drop(&guest->in, fifo_size(&guest->in));
}

void session_serve(json_object *plan, int connection, int channel)
{
    struct session session = {.plan = plan,
                              .timeout = plan_number(plan, "idle_timeout"),
                              .channel = channel,
                              .guest = STREAM_OVER(connection)};

    if (direct_serve(&session))
        serve_requests(&session);
    upstream_close_all(&session);
    linger(&session.guest, session.timeout);
    session.guest.fd = -1;
    stream_close(&session.guest);
}
