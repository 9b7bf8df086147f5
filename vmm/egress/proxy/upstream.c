/* Requests to the gateway, for upstream connections and secrets. */
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/proxy/tls.h"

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

/* A connection cannot be reused if the upstream has sent data or closed it since its last
 * response. */
static bool can_reuse(struct session *session, const struct route *route)
{
    const struct route *held = &session->held;
    struct stream *upstream = &session->upstream;

    return upstream->fd >= 0 && held->rule == route->rule && held->secure == route->secure &&
           endpoint_equals(&held->endpoint, &route->endpoint) && !stream_fill(upstream) &&
           !upstream->ended && !upstream->broken && fifo_size(&upstream->in) == 0;
}

static int dial(struct session *session, const struct route *route, enum gateway_request_type type,
                struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    struct gateway_answer answer;

    stream_close(&session->upstream);
    buffer_free(&session->proxy_credentials);
    if (call_gateway(session, type, route, &answer, &fds, err) < 0)
        return -1;
    if (fds.count != 1)
        return fail(err, ERROR_HOST_ERROR, "the gateway sent no connection");
    session->upstream.fd = fd_take(&fds.fds[0]);
    session->held = *route;
    session->proxied = answer.status == GATEWAY_PROXIED;
    snprintf(session->address, sizeof(session->address), "%.47s",
             session->proxied ? "" : answer.text);
    if (session->proxied) {
        buffer_printf(&session->proxy_credentials, "%s", answer.text);
        return 0;
    }
    if (!route->secure)
        return 0;
    return tls_connect(&session->upstream, &session->guest, route->endpoint.host,
                       json_get_text(plan_rule(session->plan, route->rule), "ca_file"), err);
}

int upstream_open(struct session *session, const struct route *route,
                  enum gateway_request_type type, struct error *err)
{
    const bool reused = can_reuse(session, route);

    if (!reused && dial(session, route, type, err) < 0) {
        stream_close(&session->upstream);
        return -1;
    }
    memcpy(session->entry.address, session->address, sizeof(session->address));
    return reused;
}
