/*
 * Who may reach a sandbox's port. Three tokens open one: the sandbox's access token, its traffic
 * token, and the port's own. The last is derived from the traffic token, and opens nothing else.
 *
 * A browser cannot set a header on a link, so a token may also be in the query, and from then on
 * the port's own token is in a cookie. None of these is passed on to the guest.
 */
#pragma once

#include "vmm/base/sha256.h"
#include "vmm/server/ports/target.h"
#include "vmm/server/sessions.h"

/* The name of the query's argument, and of the cookie. */
#define PORT_TOKEN_NAME "mayfly_token"

struct port_tokens {
    const char *access; /* these two are borrowed from a session's index */
    const char *traffic;
    struct sha256_digest own;
};
MUST_CHECK int port_tokens_of(const struct session *session, uint16_t port,
                              struct port_tokens *tokens, struct error *err);

/* Whether the sandbox's policy grants the port, both as it was at its start and as it is now. */
bool port_is_open(const struct session *session, const struct policy *policy, uint16_t port);
/* Whether it needs no token either. `config` is from the sandbox's note, and may be NULL. */
bool port_is_public(const struct session *session, const struct policy *policy, uint16_t port,
                    json_object *config);

/* Fails with ERROR_FORBIDDEN unless the request has one of the tokens. */
MUST_CHECK int port_access_check(const struct exchange *x, const struct port_target *target,
                                 const struct port_tokens *tokens, struct error *err);
/* If a browser has followed a link with a token, answers with a cookie and a redirect to the same
 * address without it, and returns true. So the guest's page never has the token in its address. */
bool port_access_redirect(struct exchange *x, const struct port_target *target,
                          const struct port_tokens *tokens);

/* These append their text without mayfly's token. */
void port_strip_target(struct buffer *out, const char *target);
void port_strip_cookies(struct buffer *out, const char *cookies);
/* Whether a request's header holds one of the tokens, or an API key. */
bool port_head_is_private(const struct port_tokens *tokens, const char *name, const char *value);

/* Checks E2B's allowPublicTraffic and maskRequestHost in `network` (or NULL), and keeps them in
 * `config`. */
MUST_CHECK int port_options_read(json_object *network, const struct policy *policy,
                                 json_object *config, struct error *err);
