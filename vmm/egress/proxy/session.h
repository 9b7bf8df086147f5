/* One connection from the guest, served by one thread. Over HTTP/2 it has many requests at once.
 *
 * A request that fails with ERROR_DENIED is answered 403, ERROR_BAD_HTTP 400, ERROR_IDLE 504, and
 * anything else 502. The error messages never quote the guest, since they appear in the sandbox's
 * result. */
#pragma once

#include "vmm/egress/messages.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/proxy/peer.h"

/* Where a request goes. */
struct route {
    struct endpoint endpoint;
    bool secure; /* the broker itself speaks TLS to the upstream */
    size_t rule;
};

/* The record of one request, or of one connection that is not read. */
struct usage {
    json_object *plan;
    struct broker_event entry;
    bool allowed; /* it has been reported as allowed */
};

/* A connection to an upstream. It is kept between requests. */
struct upstream {
    struct stream socket;
    struct http2 *http2; /* NULL for HTTP/1, and for a tunnel */
    struct route route;
    char address[48];
    bool proxied; /* it leads to a proxy, which takes absolute URLs */
    struct buffer proxy_credentials;
    unsigned users;
    bool reused; /* so the upstream may have closed it meanwhile */
    struct upstream *next;
};

struct session {
    json_object *plan;
    int64_t timeout;
    int channel; /* to the gateway */
    struct stream guest;
    struct http2 *http2; /* with the guest, if it speaks that */
    struct upstream *upstreams;

    bool connected; /* CONNECT has fixed the endpoint and scheme of all later requests */
    struct route fixed;
    bool direct; /* the client dialled the host itself, and asked for no tunnel */

    struct usage usage; /* of the CONNECT or the tunnel under way */
    bool answered;      /* its response has begun, so no error can be sent */
};

/* session.c. The descriptors are borrowed. */
void session_serve(json_object *plan, int connection, int channel);
/* Checks a connection to route->endpoint against the rules, sets route->rule, and reports it. */
MUST_CHECK int session_admit(struct session *session, struct route *route, const char *method,
                             struct error *err);
/* Handles a CONNECT to `endpoint`. `established` is the reply that tells the guest to proceed.
 * Returns 1 if requests follow. */
MUST_CHECK int session_open(struct session *session, const struct endpoint *endpoint,
                            const char *established, struct error *err);
/* Writes what is queued for any of its connections, and reads those that speak HTTP/2. Returns
 * whether anything moved. */
bool session_pump(struct session *session);
/* Waits until any of them is ready, or fails with ERROR_IDLE. */
MUST_CHECK int session_wait(struct session *session, struct error *err);

/* direct.c: reads which service a connection wants, and serves it. Returns whether HTTP requests
 * follow. */
bool direct_serve(struct session *session);

/* multiplex.c: serves the rest of the connection as HTTP/2. */
void multiplex_serve(struct session *session);

/* guest_port.c: a rule's guest_port gives its host other names, such as localhost:8443. */
bool guest_port_exists(json_object *plan, const struct endpoint *endpoint);
/* Whether a Host header is such a name for `endpoint`. */
bool guest_port_names(json_object *plan, const struct endpoint *endpoint, const char *host);
/* If the endpoint is a rule's host at its guest_port, and no rule covers that, sets its real
 * port. */
void guest_port_resolve(json_object *plan, struct endpoint *endpoint);

/* usage.c: enforces the sandbox's request and byte limits, and reports each request. */
void egress_usage_begin(struct usage *usage, const struct session *session);
void egress_usage_describe(struct usage *usage, const struct endpoint *endpoint, const char *method,
                           const char *path);
/* Reports the request as allowed, unless a limit denies it. `counts` says whether it counts against
 * max_requests. */
MUST_CHECK int egress_usage_allow(struct usage *usage, size_t rule, bool counts, struct error *err);
MUST_CHECK int egress_usage_charge(struct usage *usage, size_t sent, size_t received,
                                   struct error *err);
/* `failure` is NULL if all went well. */
void egress_usage_end(struct usage *usage, const struct error *failure);

/* upstream.c */
enum upstream_use {
    UPSTREAM_TUNNEL,
    UPSTREAM_REQUEST,
    UPSTREAM_WEBSOCKET, /* which needs HTTP/1.1 */
};
/* Finds a connection that has room, or else dials, and waits for that. Puts its address in `usage`.
 * The session owns it. */
MUST_CHECK struct upstream *upstream_open(struct session *session, const struct route *route,
                                          enum upstream_use use, struct usage *usage,
                                          struct error *err);
/* Ends one use. Unless it is `reusable`, a connection that has no other is closed. */
void upstream_release(struct session *session, struct upstream *upstream, bool reusable);
void upstream_close_all(struct session *session);
MUST_CHECK int upstream_fetch_secret(struct session *session, const struct route *route,
                                     struct gateway_answer *answer, struct error *err);

/* tunnel.c: copies bytes both ways until both have ended. `masks` is a WebSocket's, or NULL. */
struct masks;
MUST_CHECK int tunnel_run(struct session *session, struct usage *usage, struct stream *upstream,
                          struct masks *masks, struct error *err);
