/* A session's connections to upstreams, and its requests to the gateway for them and for secrets.
 */
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/message.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/proxy/tls.h"

/* How many unused connections a session keeps. */
#define IDLE_MAX 4

static int call_gateway(const struct session *session, enum gateway_request_type type,
                        const struct route *route, struct gateway_answer *answer,
                        struct message_fds *fds, struct error *err)
{
    const struct gateway_request request = {type, (uint32_t)route->rule, route->endpoint};

    if (message_send(session->channel, &request, sizeof(request), NULL, 0) < 0 ||
        message_receive(session->channel, answer, sizeof(*answer), fds, 0) <= 0)
        return fail(err, ERROR_HOST_ERROR, "the sandbox's egress has ended");
    if (answer->status == GATEWAY_DENIED || answer->status == GATEWAY_FAILED)
        return fail(err, answer->status == GATEWAY_DENIED ? ERROR_DENIED : ERROR_HOST_ERROR,
                    "%.255s", answer->text);
    return 0;
}

int upstream_fetch_secret(struct session *session, const struct route *route,
                          struct gateway_answer *answer, struct error *err)
{
    return call_gateway(session, GATEWAY_SECRET, route, answer, NULL, err);
}

static void close_upstream(struct session *session, struct upstream *upstream)
{
    struct upstream **link = &session->upstreams;

    while (*link != upstream)
        link = &(*link)->next;
    *link = upstream->next;
    if (upstream->http2) {
        http2_finish(upstream->http2);
        stream_drain(&upstream->socket);
    }
    http2_free(&upstream->http2);
    stream_close(&upstream->socket);
    buffer_free(&upstream->proxy_credentials);
    free(upstream);
}

void upstream_close_all(struct session *session)
{
    while (session->upstreams)
        close_upstream(session, session->upstreams);
}

void upstream_release(struct session *session, struct upstream *upstream, bool reusable)
{
    size_t idle = 0;

    upstream->users--;
    for (const struct upstream *each = session->upstreams; each; each = each->next)
        idle += each->users == 0;
    if (upstream->users == 0 && (!reusable || idle > IDLE_MAX))
        close_upstream(session, upstream);
}

/* An HTTP/1 connection cannot be reused if the upstream has sent data or closed it since its last
 * response. */
static bool can_reuse(struct upstream *upstream, const struct route *route, enum upstream_use use)
{
    const struct route *held = &upstream->route;
    struct stream *socket = &upstream->socket;

    if (use == UPSTREAM_TUNNEL || held->rule != route->rule || held->secure != route->secure ||
        !endpoint_equals(&held->endpoint, &route->endpoint))
        return false;
    if (!upstream->http2)
        return upstream->users == 0 && !stream_fill(socket) && !socket->ended && !socket->broken &&
               fifo_size(&socket->in) == 0;
    /* A GOAWAY may be waiting, and the end of the connection after it. */
    for (int i = 0; i < 2 && upstream->users == 0; i++)
        http2_pump(upstream->http2);
    return use == UPSTREAM_REQUEST && http2_has_room(upstream->http2);
}

/* Closes the unused connections that will not do. */
static struct upstream *find_reusable(struct session *session, const struct route *route,
                                      enum upstream_use use)
{
    for (struct upstream *each = session->upstreams, *next; each; each = next) {
        next = each->next;
        if (can_reuse(each, route, use))
            return each;
        if (each->users == 0)
            close_upstream(session, each);
    }
    return NULL;
}

static int dial(struct session *session, struct upstream *upstream, enum upstream_use use,
                struct error *err)
{
    const struct route *route = &upstream->route;
    const bool plain_http = use != UPSTREAM_TUNNEL && !route->secure && !session->http2 &&
                            (!session->connected || session->direct);
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    struct gateway_answer answer;

    if (call_gateway(session, plain_http ? GATEWAY_DIAL_HTTP : GATEWAY_DIAL, route, &answer, &fds,
                     err) < 0)
        return -1;
    if (fds.count != 1)
        return fail(err, ERROR_HOST_ERROR, "the gateway sent no connection");
    upstream->socket.fd = fd_take(&fds.fds[0]);
    upstream->proxied = answer.status == GATEWAY_PROXIED;
    if (upstream->proxied) {
        buffer_printf(&upstream->proxy_credentials, "%s", answer.text);
        return 0;
    }
    snprintf(upstream->address, sizeof(upstream->address), "%.47s", answer.text);
    if (!route->secure)
        return 0;
    return tls_connect(&upstream->socket, &session->guest, route->endpoint.host,
                       json_get_text(plan_rule(session->plan, route->rule), "ca_file"),
                       use == UPSTREAM_REQUEST, err);
}

struct upstream *upstream_open(struct session *session, const struct route *route,
                               enum upstream_use use, struct usage *usage, struct error *err)
{
    struct upstream *upstream = find_reusable(session, route, use);

    if (upstream) {
        upstream->reused = true;
    } else {
        upstream = memory_new(1, sizeof(*upstream));
        *upstream = (struct upstream){STREAM_OVER(-1), .route = *route, .next = session->upstreams};
        session->upstreams = upstream;
        if (dial(session, upstream, use, err) < 0) {
            close_upstream(session, upstream);
            return NULL;
        }
    }
    /* With no TLS there is nothing to negotiate with, so the upstream gets the guest's version. */
    if (!upstream->http2 && (route->secure ? tls_is_http2(&upstream->socket) : !!session->http2))
        upstream->http2 = http2_open(&upstream->socket, false);
    upstream->users++;
    memcpy(usage->entry.address, upstream->address, sizeof(upstream->address));
    return upstream;
}
