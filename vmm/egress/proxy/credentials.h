/* Puts secrets in requests, and remembers their values to mask them in responses. */
#pragma once

#include "vmm/egress/proxy/aws_signer.h"
#include "vmm/egress/proxy/session.h"

/* What to mask in one response. */
struct masks {
    struct buffer patterns; /* as in scrub.h */
    size_t initial_size;    /* of those that stay when the secrets are renewed */
    uint64_t generation;    /* of the secrets in `patterns`; 0 if the host gets none */
};

/* Puts the route's secret, if it has one, in the request. An AWS key gives a `signer` instead. */
MUST_CHECK int credential_apply(struct session *session, const struct route *route,
                                struct http_message *request, struct masks *masks,
                                struct aws_signer **signer, struct error *err);
/* Call this next. If the host gets any secret, it adds their patterns to `masks`. That includes
 * secrets that have not been sent yet: the host may have one from another sandbox, or get it during
 * this response. */
MUST_CHECK int credential_watch(struct session *session, const struct endpoint *endpoint,
                                struct masks *masks, struct error *err);
/* After that, these add a text, and the patterns of secrets that were renewed meanwhile. */
void credential_add_mask(struct masks *masks, const char *text);
void credential_refresh(struct masks *masks);
