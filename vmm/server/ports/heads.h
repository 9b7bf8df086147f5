/* The heads that pass between a client and a guest's server. Both are written afresh, with framing
 * of our own, so neither side can make the other see a second message in one. */
#pragma once

#include "vmm/egress/proxy/http.h"
#include "vmm/server/ports/access.h"

/* The most that a response's headers may take. libmicrohttpd must fit them in its buffer. */
#define RESPONSE_FIELDS_MAX (32 * KIB)

/* Only a WebSocket is upgraded. After h2c, say, later requests would reach the guest unfiltered. */
bool heads_want_websocket(const struct exchange *x);

/* Queues the request's head. `mask` (or NULL) is the Host to send, and may have ${PORT}. */
MUST_CHECK int heads_write_request(const struct exchange *x, const struct port_target *target,
                                   const struct port_tokens *tokens, const char *mask,
                                   struct fifo *out, struct error *err);
/* Whether a header other than a cookie holds a token or a key. Clients send those again to wherever
 * they are redirected. */
bool heads_have_credential(const struct exchange *x, const struct port_tokens *tokens);
/* Fails if the response redirects to anywhere but the same port. */
MUST_CHECK int heads_check_redirect(const struct port_target *target,
                                    const struct http_message *response, struct error *err);
/* Gives the exchange those of the response's headers that the client may see. */
MUST_CHECK int heads_pass_response(struct exchange *x, const struct port_target *target,
                                   const struct http_message *response, struct error *err);
