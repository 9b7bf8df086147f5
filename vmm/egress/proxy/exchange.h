/* One request and its response, between any two versions of HTTP. Both stream at the same time,
 * each with backpressure. */
#pragma once

#include "vmm/egress/byte_range.h"
#include "vmm/egress/proxy/body_mask.h"
#include "vmm/egress/proxy/credentials.h"

#define SWITCHING_PROTOCOLS 101

struct exchange {
    struct session *session;
    struct usage usage;
    struct peer guest;
    struct peer upstream;
    struct upstream *connection; /* NULL until the request is allowed, and after a failure */

    struct http_message request;
    struct http_message forwarded; /* the head that the upstream gets */
    struct aws_signer *signer;
    size_t sendable; /* how many of the first bytes of the request's body may go */
    bool upgrades;   /* to a WebSocket, if the upstream agrees */
    bool head_sent;
    bool request_sent;

    struct http_message response;
    struct masks masks;
    struct body_mask body;
    struct fifo checked; /* what has come out of `body` */
    struct byte_range range;
    struct byte_cut cut; /* what remains to skip and to keep, if the response has margins */
    bool asks_for_part;  /* of an S3 object, which is passed on whole */
    bool cuts;

    bool answered;   /* the guest's response has begun, so no error can be sent */
    bool delivered;  /* all of it is queued */
    bool keep_alive; /* an HTTP/1 guest may send another request */
    bool retryable;  /* it failed, and the guest may safely send it again */
    bool failed;
    bool finished;
    struct exchange *next;
};

/* exchange.c */
/* For HTTP/1: serves a request whose head has been read, and takes what it holds. Returns whether
 * another may follow. */
bool exchange_run(struct session *session, struct http_message *request);

/* For HTTP/2: takes a claimed stream. This waits for any dial, and for the secret. Then call
 * exchange_step(), which never waits and returns whether anything moved, until it is `finished`. */
struct exchange *exchange_start(struct session *session, struct http2_stream *stream);
bool exchange_step(struct exchange *x);
/* Reports the failure, and tells the guest if it still can. A second failure finishes it. */
void exchange_fail(struct exchange *x, const struct error *why);
void exchange_end(struct exchange *x);

/* forward.c: checks the request against the rules, connects, and writes x->forwarded. */
MUST_CHECK int forward_prepare(struct exchange *x, struct error *err);

/* response.c */
/* Passes on some more of the response. Returns whether anything moved, or -1. */
MUST_CHECK int response_step(struct exchange *x, struct error *err);
/* Queues the broker's own answer to `request`, whose head may be incomplete. */
void response_send_error(struct peer *guest, const struct http_message *request,
                         const struct error *why);
