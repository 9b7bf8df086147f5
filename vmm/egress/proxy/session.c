#include "vmm/egress/proxy/session.h"

#include <string.h>

#include "vmm/base/clock.h"
#include "vmm/egress/address.h"
#include "vmm/egress/proxy/tls.h"
#include "vmm/protocol/relay.h"

/* How long to discard input before closing. Closing while a client is still sending would reset the
 * connection before the client had read its response. */
#define LINGER (10 * SECOND)

/* Some clients show only the status line, so the reason is there too. */
static void send_error(struct session *session, const struct error *why, bool bodiless)
{
    static const struct {
        enum error_code code;
        const char *status;
    } statuses[] = {{ERROR_DENIED, "403 Forbidden"},
                    {ERROR_BAD_HTTP, "400 Bad Request"},
                    {ERROR_IDLE, "504 Gateway Timeout"},
                    {ERROR_NONE, "502 Bad Gateway"}};
    SCOPED_BUFFER struct buffer body = {0};
    SCOPED_BUFFER struct buffer text = {0};
    size_t i = 0;

    while (statuses[i].code && statuses[i].code != why->code)
        i++;
    buffer_printf(&body, "mayfly: %s%s\n", i == 0 ? "denied: " : "", why->message);
    buffer_printf(&text,
                  "HTTP/1.1 %s (mayfly: %s)\r\nMayfly-Reason: %s\r\nContent-Type: text/plain\r\n"
                  "Content-Length: %zu\r\nConnection: close\r\n\r\n%s",
                  statuses[i].status, why->message, why->message, body.size,
                  bodiless ? "" : body.data);
    fifo_append(&session->guest.out, text.data, text.size);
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

static int admit_connect(struct session *session, struct route *route, struct error *err)
{
    const char *reason;

    egress_usage_describe(session, &route->endpoint, "CONNECT", "");
    const ssize_t index = plan_match(session->plan, &route->endpoint, NULL, NULL, &reason);
    if (index < 0)
        return fail(err, ERROR_DENIED, "%s", reason);
    route->rule = (size_t)index;
    json_object *rule = plan_rule(session->plan, route->rule);
    if (!json_get_text(rule, "address") && address_is_plainly_private(route->endpoint.host))
        return fail(err, ERROR_DENIED, REASON_PRIVATE);
    /* If the broker inspects the requests inside, those count against max_requests instead. */
    return egress_usage_allow(session, route->rule, !rule_inspects(rule), err);
}

/* Handles a CONNECT to `endpoint`. Only TLS can be tunnelled unread. Anything else must be HTTP,
 * and each request is checked against the rules. `established` is the reply that tells the guest to
 * proceed. Returns 1 if requests follow. */
static int open_connect(struct session *session, const struct endpoint *endpoint,
                        const char *established, struct error *err)
{
    struct stream *guest = &session->guest;
    struct route route = {.endpoint = *endpoint};

    stream_close(&session->upstream);
    if (admit_connect(session, &route, err) < 0)
        return -1;
    const bool inspects = rule_inspects(plan_rule(session->plan, route.rule));
    if (!inspects && upstream_open(session, &route, GATEWAY_DIAL, err) < 0)
        return -1;
    fifo_append(&guest->out, established, strlen(established));
    session->answered = true;
    session->entry.status = 200;
    for (stream_drain(guest); fifo_size(&guest->out) > 0; stream_drain(guest)) {
        if (stream_wait(guest, NULL, session->timeout, err) < 0)
            return -1;
    }
    if (fifo_size(&guest->in) == 0 && stream_await(guest, session->timeout, err) < 0)
        return -1;
    route.secure = *fifo_front(&guest->in) == TLS_HANDSHAKE;
    if (route.secure && tls_check_hello(guest, route.endpoint.host, err) < 0)
        return -1;
    if (route.secure && !inspects)
        return tunnel_run(session, NULL, err);
    session->connected = true;
    session->fixed = route;
    return route.secure && tls_accept(guest, route.endpoint.host, err) < 0 ? -1 : 1;
}

static int serve_connect(struct session *session, const struct http_message *request,
                         struct error *err)
{
    struct endpoint endpoint;

    if (session->connected)
        return fail(err, ERROR_BAD_HTTP, "CONNECT cannot be nested");
    if (!endpoint_parse(request->line.data, request->line.size, HTTPS_PORT, &endpoint))
        return fail(err, ERROR_BAD_HTTP, "CONNECT does not name a host and port");
    return open_connect(session, &endpoint, "HTTP/1.1 200 Connection established\r\n\r\n", err);
}

/* Returns whether another request may follow. */
static bool serve_request(struct session *session)
{
    SCOPED_HTTP struct http_message request;
    struct error err;

    http_begin(&request, HTTP_REQUEST);
    egress_usage_begin(session);
    int status = read_head(session, &request, &err);
    if (status > 0)
        status = request.parser.method == HTTP_CONNECT ? serve_connect(session, &request, &err)
                                                       : forward_request(session, &request, &err);
    egress_usage_end(session, status < 0 ? &err : NULL);
    if (status < 0 && !session->answered)
        send_error(session, &err, request.has_head && request.parser.method == HTTP_HEAD);
    return status > 0;
}

static int forward_tcp(struct session *session, const struct route *route, struct error *err)
{
    egress_usage_describe(session, &route->endpoint, "TCP", "");
    if (egress_usage_allow(session, route->rule, true, err) < 0 ||
        upstream_open(session, route, GATEWAY_DIAL, err) < 0)
        return -1;
    return tunnel_run(session, NULL, err);
}

/* Serves a connection to a rule's own port in the guest. This acts as a CONNECT to the rule's host,
 * unless the port forwards plain TCP. Returns whether requests follow. */
static bool serve_port(struct session *session, size_t index)
{
    json_object *rule = plan_rule(session->plan, index);
    const uint16_t port = (uint16_t)plan_number(rule, "port");
    struct route route = {.endpoint.port = port ? port : HTTPS_PORT, .rule = index};
    const char *host = json_get_text(rule, "host");
    struct error err;

    if (!host || !host_parse(host, strlen(host), route.endpoint.host))
        return false;
    egress_usage_begin(session);
    const int status = plan_number(rule, "guest_port") && !rule_inspects(rule)
                           ? forward_tcp(session, &route, &err)
                           : open_connect(session, &route.endpoint, "", &err);
    egress_usage_end(session, status < 0 ? &err : NULL);
    return status > 0;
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

/* A connection is opened before it is needed. Once the relay uses it, the first bytes name the
 * service: RELAY_PROXY, or a rule's index plus 1. */
static bool read_service(struct stream *guest, uint32_t *service)
{
    struct error ignored;

    while (fifo_size(&guest->in) < sizeof(*service)) {
        if (stream_await(guest, NO_DEADLINE, &ignored) < 0)
            return false;
    }
    memcpy(service, fifo_front(&guest->in), sizeof(*service));
    fifo_drop(&guest->in, sizeof(*service));
    return true;
}

void session_serve(json_object *plan, int connection, int channel)
{
    struct session session = {.plan = plan,
                              .timeout = plan_number(plan, "idle_timeout"),
                              .channel = channel,
                              .guest = STREAM_OVER(connection),
                              .upstream = STREAM_OVER(-1)};
    uint32_t service;

    if (read_service(&session.guest, &service) &&
        (service == RELAY_PROXY || serve_port(&session, service - 1))) {
        while (serve_request(&session))
            continue;
    }
    stream_close(&session.upstream);
    linger(&session.guest, session.timeout);
    session.guest.fd = -1;
    stream_close(&session.guest);
    buffer_free(&session.proxy_credentials);
}
