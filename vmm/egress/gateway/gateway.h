/* The gateway: an unjailed, dynamically linked helper that does what the jailed broker may not. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/egress/messages.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/proxy_settings.h"

/* dial.c. These return a non-blocking socket, and write its peer's address to `address`. */
#define ADDRESS_TEXT_SIZE 48
/* Resolves the host once, and dials only the addresses that it has checked. Fails with ERROR_DENIED
 * if no address is public. */
MUST_CHECK int dial_public(const struct endpoint *endpoint, char address[ADDRESS_TEXT_SIZE],
                           struct error *err);
/* Gives `endpoint` the first public address of its host, by choice one of IPv4, which every proxy
 * can reach. Fails as dial_public() does. */
MUST_CHECK int dial_resolve_public(struct endpoint *endpoint, struct error *err);
/* Dials without checking the address. Only for an endpoint that the operator named. */
MUST_CHECK int dial_trusted(const struct endpoint *endpoint, char address[ADDRESS_TEXT_SIZE],
                            struct error *err);

/* parent.c: the proxy through which this host reaches the internet. */
struct parent_proxy {
    enum proxy_protocol protocol;
    bool resolves;
    struct endpoint endpoint;
    struct buffer user; /* these three are empty if the URL has no credentials */
    struct buffer password;
    struct buffer basic; /* both, encoded for Basic authentication */
};
#define PROXY_TIME_LIMIT (30 * SECOND)
MUST_CHECK int parent_configure(json_object *settings, struct error *err);
/* NULL if `endpoint` is dialled directly. */
const struct parent_proxy *parent_for(const struct endpoint *endpoint, bool plain_http);

/* parent_tunnel.c: asks the proxy at the other end of `socket` for a tunnel to `endpoint`. A proxy
 * that does not resolve names is sent a public address of the host. */
MUST_CHECK int parent_tunnel(const struct parent_proxy *proxy, int socket,
                             const struct endpoint *endpoint, struct error *err);

/* parent_tls.c. `ca_file` (or NULL) holds roots to trust beside the system's. */
MUST_CHECK int parent_tls_prepare(const char *ca_file, struct error *err);
/* Starts TLS with the proxy `host`, and replaces *socket with one that carries the plain text. */
MUST_CHECK int parent_tls_start(const char *host, int *socket, struct error *err);

/* secrets.c. Error messages never hold a secret, or anything that a secret's command wrote. */
#define SECRET_SOURCE_MAX (4 * SECRET_SIZE_MAX) /* before it is decoded and trimmed */
MUST_CHECK int secrets_load(json_object *settings, struct error *err);
MUST_CHECK int secrets_get(const char *name, int64_t sandbox_end, char value[SECRET_SIZE_MAX + 1],
                           struct error *err);

/* command.c: runs a secret's command, and appends its output to `out`. The command is given
 * `token`, an identity token to exchange, unless that is empty. */
MUST_CHECK int command_mint(json_object *source, const char *name, json_object *settings,
                            const struct buffer *token, struct buffer *out, struct error *err);

/* identity.c: appends a token that is valid until `expiry`, in wall-clock time. */
MUST_CHECK int identity_sign(json_object *settings, const char *audience, int64_t expiry,
                             struct buffer *token, struct error *err);
