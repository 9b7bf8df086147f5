/* TLS towards the guest and towards upstreams. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/egress/proxy/stream.h"

/* The first byte of a TLS connection. */
#define TLS_HANDSHAKE 0x16

/* `trust` is the plan's "trust", and is borrowed for the life of the process. */
MUST_CHECK int tls_prepare(json_object *trust, struct error *err);

/* Waits for a whole ClientHello, and leaves it unread. Fails with ERROR_DENIED unless it names
 * `host`, or no server at all. With `local`, the guest may also call the host localhost. */
MUST_CHECK int tls_check_hello(struct stream *guest, const char *host, bool local,
                               struct error *err);
/* Completes the handshake with the guest, using a certificate for those names. */
MUST_CHECK int tls_accept(struct stream *guest, const char *host, bool local, struct error *err);

/* Succeeds only if the upstream's certificate is valid for `host`, under the roots in `ca_file`
 * (NULL for the default roots). Offers HTTP/1.1, and HTTP/2 too if `http2`. Gives up if the guest
 * disconnects. */
MUST_CHECK int tls_connect(struct stream *upstream, struct stream *guest, const char *host,
                           const char *ca_file, bool http2, struct error *err);

/* Whether the handshake chose HTTP/2. */
bool tls_is_http2(const struct stream *stream);
