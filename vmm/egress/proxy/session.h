/* One connection from the guest, served by one thread.
 *
 * A request that fails with ERROR_DENIED is answered 403, ERROR_BAD_HTTP 400, ERROR_IDLE 504, and
 * anything else 502. The error messages never quote the guest, since they appear in the sandbox's
 * result. */
#pragma once

#include "vmm/egress/byte_range.h"
#include "vmm/egress/messages.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/egress/proxy/stream.h"

/* Where a request goes. */
struct route {
    struct endpoint endpoint;
    bool secure; /* the broker itself speaks TLS to the upstream */
    size_t rule;
};

struct session {
    json_object *plan;
    int64_t timeout;
    int channel; /* to the gateway */
    struct stream guest;

    bool connected; /* CONNECT has fixed the endpoint and scheme of all later requests */
    struct route fixed;

    struct stream upstream; /* kept between requests */
    struct route held;
    char address[48];
    bool proxied; /* `upstream` is a proxy, which takes absolute URLs */
    struct buffer proxy_credentials;

    struct broker_event entry; /* the request under way */
    bool allowed;              /* it has been reported as allowed */
    bool answered;             /* a response has begun, so no error can be sent */
};

/* How a request's response is treated. */
struct exchange_options {
    struct buffer patterns; /* to scrub */
    size_t initial_size;    /* the size of `patterns` at the start */
    uint64_t generation;    /* of the secrets in `patterns`; 0 if the host gets none */
    struct byte_range range;
    bool upgrades; /* to a WebSocket, if the upstream agrees */
    bool reused;   /* the upstream may have closed the connection meanwhile */
};

/* session.c. The descriptors are borrowed. */
void session_serve(json_object *plan, int connection, int channel);

/* usage.c: enforces the sandbox's request and byte limits, and reports each request. */
void egress_usage_begin(struct session *session);
void egress_usage_describe(struct session *session, const struct endpoint *endpoint,
                           const char *method, const char *path);
/* Reports the request as allowed, unless a limit denies it. `counts` says whether it counts against
 * max_requests. */
MUST_CHECK int egress_usage_allow(struct session *session, size_t rule, bool counts,
                                  struct error *err);
MUST_CHECK int egress_usage_charge(struct session *session, size_t sent, size_t received,
                                   struct error *err);
/* `failure` is NULL if all went well. */
void egress_usage_end(struct session *session, const struct error *failure);

/* upstream.c */
/* Connects session->upstream. `type` is GATEWAY_DIAL or GATEWAY_DIAL_HTTP. Returns 1 if the
 * connection of an earlier request was reused. */
MUST_CHECK int upstream_open(struct session *session, const struct route *route,
                             enum gateway_request_type type, struct error *err);
MUST_CHECK int upstream_fetch_secret(struct session *session, const struct route *route,
                                     struct gateway_answer *answer, struct error *err);

/* credentials.c */
struct credential {
    const char *header; /* NULL if the rule has no secret */
    struct buffer value;
};
MUST_CHECK int credential_make(struct session *session, const struct route *route,
                               const struct http_message *request, struct credential *credential,
                               struct error *err);
/* If the host gets any secret, adds the patterns to scrub to `options`. That includes secrets that
 * have not been sent yet: the host may have one from another sandbox, or get it during this
 * response. */
MUST_CHECK int credential_watch(struct session *session, const struct endpoint *endpoint,
                                struct exchange_options *options, struct error *err);
/* Adds the patterns of secrets that were renewed since `options` was last updated. */
void credential_refresh(struct exchange_options *options);

/* forward.c: checks one request and passes it on. Returns 1 if another may follow. */
MUST_CHECK int forward_request(struct session *session, struct http_message *request,
                               struct error *err);

/* exchange.c: once the head is queued, streams the body up and the response down. */
MUST_CHECK int exchange_run(struct session *session, struct http_message *request,
                            struct exchange_options *options, struct error *err);

/* tunnel.c: copies bytes both ways until both have ended. `options` is a WebSocket's, or NULL. */
MUST_CHECK int tunnel_run(struct session *session, struct exchange_options *options,
                          struct error *err);
