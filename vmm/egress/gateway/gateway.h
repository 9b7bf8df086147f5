/* The gateway: the supervisor's dynamically linked half, for all that the broker may not do. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/egress/messages.h"
#include "vmm/egress/plan.h"

/* dial.c. These return a non-blocking socket, and write its peer's address to `address`. */
#define ADDRESS_TEXT_SIZE 48
/* Resolves once, and dials what it has checked. Fails with ERROR_DENIED if no address is public. */
MUST_CHECK int dial_public(const struct endpoint *endpoint, char address[ADDRESS_TEXT_SIZE],
                           struct error *err);
/* For an endpoint that the operator named. */
MUST_CHECK int dial_trusted(const struct endpoint *endpoint, char address[ADDRESS_TEXT_SIZE],
                            struct error *err);

/* parent.c: the proxy through which this host reaches the internet. */
struct parent_proxy {
    struct endpoint endpoint;
    struct buffer credentials; /* for Basic authentication; may be empty */
};
MUST_CHECK int parent_configure(json_object *settings, struct error *err);
/* NULL if `host` is dialled directly. */
const struct parent_proxy *parent_for(const char *host, bool plain_http);
/* Has the proxy at the other end of `socket` join it to `endpoint`. */
MUST_CHECK int parent_tunnel(const struct parent_proxy *proxy, int socket,
                             const struct endpoint *endpoint, struct error *err);

/* secrets.c. No error holds a secret, or anything that its command wrote. */
#define SECRET_SOURCE_MAX (4 * SECRET_SIZE_MAX) /* before it is decoded and trimmed */
MUST_CHECK int secrets_load(json_object *settings, struct error *err);
MUST_CHECK int secrets_get(const char *name, int64_t sandbox_end, char value[SECRET_SIZE_MAX + 1],
                           struct error *err);

/* command.c: appends what a secret's command writes. */
MUST_CHECK int command_mint(json_object *source, const char *name, json_object *settings,
                            struct buffer *out, struct error *err);

/* identity.c: appends a token that is valid until `expiry`, on the calendar. */
MUST_CHECK int identity_sign(json_object *settings, const char *audience, int64_t expiry,
                             struct buffer *token, struct error *err);
