/* One side of an exchange, the guest or the upstream, whichever version of HTTP it speaks. Nothing
 * here waits: what is sent is queued, and session_pump() writes it. */
#pragma once

#include "vmm/egress/proxy/http2.h"

struct peer {
    struct stream *socket;
    struct http2_stream *http2; /* NULL for HTTP/1 */
    bool is_1_0;                /* so it cannot be sent chunks */
    bool chunked;               /* the body that it is being sent */
};

/* Reads some more of `message`, and adds the bytes to *size. Returns whether anything moved. Fails
 * with ERROR_BAD_HTTP, or with ERROR_CLOSED if the peer broke the message off. */
MUST_CHECK int peer_read(struct peer *peer, struct http_message *message, size_t *size,
                         struct error *err);

/* With `last`, the message has no more to it. Otherwise peer_send_end() ends it, unless it is an
 * interim response. */
void peer_send_head(struct peer *peer, const struct http_message *head, bool last);
void peer_send_body(struct peer *peer, const char *data, size_t size);
/* HTTP/1 can carry the trailers only if the head gave no length. */
void peer_send_end(struct peer *peer, const struct buffer *trailers);

/* Whether little is queued for it, and whether all of its message has left. */
bool peer_has_room(const struct peer *peer);
bool peer_is_flushed(const struct peer *peer);
/* Whether nothing more can be sent to it. */
bool peer_is_gone(const struct peer *peer);
