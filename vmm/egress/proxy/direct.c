/* The start of each connection from the guest: which service it wants (vmm/protocol/relay.h). All
 * but RELAY_PROXY are for clients that know of no proxy. */
#include <string.h>

#include "vmm/base/clock.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/proxy/tls.h"
#include "vmm/egress/sniff.h"
#include "vmm/protocol/relay.h"

/* How long an unfinished first line is held back, in case it is HTTP's. */
#define LINE_TIMEOUT (SECOND / 4)
/* A program may retry a name for hours, which must not use up the sandbox's denials. Past this many
 * denied look-ups, each of the latest names is recorded only once in the interval. */
#define LOOKUPS_RECORDED 200
#define LOOKUP_INTERVAL (60 * SECOND)
#define LOOKUP_NAMES 32

static const char allowed[] = {RELAY_ALLOWED, '\0'};

/* A connection is opened before it is needed, so there is no timeout. */
static bool read_exactly(struct stream *guest, void *value, size_t size)
{
    struct error ignored;

    while (fifo_size(&guest->in) < size) {
        if (stream_await(guest, NO_DEADLINE, &ignored) < 0)
            return false;
    }
    memcpy(value, fifo_front(&guest->in), size);
    fifo_drop(&guest->in, size);
    return true;
}

/* A host that is not valid becomes an empty one, which no rule allows. */
static struct endpoint endpoint_of(const struct relay_target *target)
{
    struct endpoint endpoint = {.port = target->port};

    if (!host_parse(target->host, strnlen(target->host, sizeof(target->host)), endpoint.host))
        memset(endpoint.host, 0, sizeof(endpoint.host));
    return endpoint;
}

struct denied_names {
    uint64_t count;
    struct denied_name {
        char host[HOST_SIZE];
        int64_t quiet_until;
    } latest[LOOKUP_NAMES];
};

static bool should_record(struct denied_names *denied, const char *host)
{
    for (size_t i = 0; denied->count >= LOOKUPS_RECORDED && i < LOOKUP_NAMES; i++) {
        if (!strcmp(denied->latest[i].host, host) && clock_now() < denied->latest[i].quiet_until)
            return false;
    }
    struct denied_name *name = &denied->latest[denied->count++ % LOOKUP_NAMES];
    memcpy(name->host, host, HOST_SIZE);
    name->quiet_until = clock_now() + LOOKUP_INTERVAL;
    return true;
}

/* A denial is reported before it is answered, so it is on record even if the sandbox then ends. */
static void serve_lookups(struct session *session)
{
    struct stream *guest = &session->guest;
    struct relay_target target;
    struct denied_names denied = {0};
    struct error denial;

    error_set(&denial, ERROR_DENIED, REASON_HOST);
    while (stream_has_room(guest) && read_exactly(guest, &target, sizeof(target))) {
        target.port = 0;
        const struct endpoint endpoint = endpoint_of(&target);
        const bool is_allowed = plan_allows_host(session->plan, endpoint.host);
        if (!is_allowed && !target.repeats && should_record(&denied, endpoint.host)) {
            egress_usage_begin(&session->usage, session);
            egress_usage_describe(&session->usage, &endpoint, "DNS", "");
            egress_usage_end(&session->usage, &denial);
        }
        const char verdict = is_allowed ? RELAY_ALLOWED : RELAY_DENIED;
        fifo_append(&guest->out, &verdict, 1);
    }
}

static enum sniffed sniff_queue(const struct fifo *bytes)
{
    return sniff(fifo_front(bytes), fifo_size(bytes));
}

/* Waits until the client's bytes say what they are, or until the server speaks, as a web server
 * never does first. A client that has sent part of a line gets only LINE_TIMEOUT. */
static int await_first_words(struct session *session, struct stream *upstream, struct error *err)
{
    struct stream *guest = &session->guest;

    for (;;) {
        stream_drain(guest);
        const bool moved = stream_fill(guest);
        if (sniff_queue(&guest->in) != SNIFFED_NOTHING_YET || guest->ended || stream_fill(upstream))
            return 0;
        const int64_t brief = fifo_size(&guest->in) ? LINE_TIMEOUT : 0;
        if (!moved && stream_wait(guest, upstream, brief ?: session->timeout, err) < 0)
            return brief ? 0 : -1;
    }
}

/* Passes on a first line that is unfinished, since its protocol may have no lines. If it then turns
 * out to be HTTP's, whose Host could no longer be checked, the connection is cut before its end. */
static int pass_first_line(struct session *session, struct stream *upstream, struct error *err)
{
    SCOPED(fifo_free) struct fifo line = {0};
    struct stream *guest = &session->guest;

    while (fifo_size(&upstream->in) == 0 && !upstream->ended) {
        const size_t size = fifo_size(&guest->in);
        fifo_append(&line, fifo_front(&guest->in), size);
        const enum sniffed protocol = sniff_queue(&line);
        if (protocol == SNIFFED_HTTP || protocol == SNIFFED_TLS)
            return fail(err, ERROR_DENIED,
                        "the start of the request came too slowly to be checked");
        if (protocol == SNIFFED_OTHER || guest->ended)
            return 0;
        if (egress_usage_charge(&session->usage, size, 0, err) < 0)
            return -1;
        fifo_append(&upstream->out, fifo_front(&guest->in), size);
        fifo_drop(&guest->in, size);
        stream_drain(upstream);
        if (!stream_fill(guest) && !stream_fill(upstream) &&
            stream_wait(guest, upstream, session->timeout, err) < 0)
            return -1;
    }
    return 0;
}

/* `upstream` may be NULL. Returns 1. */
static int expect_requests(struct session *session, const struct route *route,
                           struct upstream *upstream)
{
    if (upstream)
        upstream_release(session, upstream, true);
    session->connected = session->direct = true;
    session->fixed = *route;
    return 1;
}

/* Many sites share a server at ports 80 and 443, and no sniffer knows all that such a server
 * forgives. So whatever is not TLS with the right name must be HTTP that the broker parses. Port 80
 * is not dialled first, since an upstream proxy takes plain HTTP without a tunnel. */
static int open_web_port(struct session *session, const struct route *route, struct error *err)
{
    struct stream *guest = &session->guest;
    struct usage *usage = &session->usage;
    struct upstream *upstream = NULL;

    if (route->endpoint.port != HTTP_PORT &&
        !(upstream = upstream_open(session, route, UPSTREAM_TUNNEL, usage, err)))
        return -1;
    fifo_append(&guest->out, allowed, 1);
    while (fifo_size(&guest->in) == 0) {
        if (stream_await(guest, session->timeout, err) < 0)
            return guest->ended ? 0 : -1;
    }
    if (*fifo_front(&guest->in) != SSL3_RT_HANDSHAKE)
        return expect_requests(session, route, upstream);
    if (tls_check_hello(guest, route->endpoint.host, false, err) < 0 ||
        (!upstream && !(upstream = upstream_open(session, route, UPSTREAM_TUNNEL, usage, err))))
        return -1;
    return tunnel_run(session, usage, &upstream->socket, NULL, err);
}

/* Any protocol passes on another port, and the host may be the one to speak first. What is plainly
 * TLS or HTTP/1 is still checked and recorded. Returns 1 if HTTP requests follow. */
static int open_other_port(struct session *session, const struct route *route, struct error *err)
{
    struct stream *guest = &session->guest;
    struct usage *usage = &session->usage;
    struct upstream *upstream = upstream_open(session, route, UPSTREAM_TUNNEL, usage, err);

    if (!upstream)
        return -1;
    fifo_append(&guest->out, allowed, 1);
    if (await_first_words(session, &upstream->socket, err) < 0)
        return -1;

    const enum sniffed protocol = sniff_queue(&guest->in);
    if (protocol == SNIFFED_HTTP)
        return expect_requests(session, route, upstream);
    if (protocol == SNIFFED_TLS ? tls_check_hello(guest, route->endpoint.host, false, err) < 0
                                : pass_first_line(session, &upstream->socket, err) < 0)
        return -1;
    return tunnel_run(session, usage, &upstream->socket, NULL, err);
}

static int forward_tcp(struct session *session, const struct route *route, const char *established,
                       struct error *err)
{
    struct usage *usage = &session->usage;
    struct upstream *upstream;

    egress_usage_describe(usage, &route->endpoint, "TCP", "");
    if (egress_usage_allow(usage, route->rule, true, err) < 0 ||
        !(upstream = upstream_open(session, route, UPSTREAM_TUNNEL, usage, err)))
        return -1;
    fifo_append(&session->guest.out, established, strlen(established));
    return tunnel_run(session, usage, &upstream->socket, NULL, err);
}

/* A connection to a rule's guest_port. It carries any TCP unread, unless the rule inspects. */
static int open_guest_port(struct session *session, size_t index, const char *established,
                           struct error *err)
{
    json_object *rule = plan_rule(session->plan, index);
    struct route route = {.endpoint.port = (uint16_t)plan_number(rule, "port"), .rule = index};
    const char *host = json_get_text(rule, "host");

    if (!plan_number(rule, "guest_port") || !host_parse(host, strlen(host), route.endpoint.host))
        return 0;
    return rule_inspects(rule) ? session_open(session, &route.endpoint, established, err)
                               : forward_tcp(session, &route, established, err);
}

static int open_direct(struct session *session, const struct endpoint *endpoint, struct error *err)
{
    struct route route = {.endpoint = *endpoint};
    json_object *rule;
    const char *reason;

    for (size_t i = 0; (rule = plan_rule(session->plan, i)); i++) {
        if (plan_number(rule, "guest_port") == endpoint->port &&
            !strcmp(json_get_text(rule, "host"), endpoint->host))
            return open_guest_port(session, i, allowed, err);
    }
    const ssize_t index = plan_match(session->plan, endpoint, NULL, NULL, &reason);
    if (index >= 0 && rule_inspects(plan_rule(session->plan, (size_t)index))) {
        session->direct = true;
        return session_open(session, endpoint, allowed, err);
    }
    if (session_admit(session, &route, "TCP", err) < 0)
        return -1;
    return port_covers(0, endpoint->port) ? open_web_port(session, &route, err)
                                          : open_other_port(session, &route, err);
}

bool direct_serve(struct session *session)
{
    struct relay_target target = {0};
    struct error err;
    uint32_t service;

    if (!read_exactly(&session->guest, &service, sizeof(service)) ||
        (service == RELAY_DIRECT && !read_exactly(&session->guest, &target, sizeof(target))))
        return false;
    if (service == RELAY_LOOKUPS)
        serve_lookups(session);
    if (service == RELAY_LOOKUPS || service == RELAY_PROXY)
        return service == RELAY_PROXY;

    const struct endpoint endpoint = endpoint_of(&target);
    egress_usage_begin(&session->usage, session);
    const int status = service == RELAY_DIRECT ? open_direct(session, &endpoint, &err)
                                               : open_guest_port(session, service - 1, "", &err);
    egress_usage_end(&session->usage, status < 0 ? &err : NULL);
    return status > 0;
}
