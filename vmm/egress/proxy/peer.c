#include "vmm/egress/proxy/peer.h"

#include <poll.h>

/* The gateway's relay to an https:// proxy cannot reset its Unix socket. It ends one direction when
 * the proxy has finished, and closes both when the connection breaks. */
static bool was_cut(const struct stream *socket)
{
    struct pollfd state = {socket->fd, 0, 0};

    return socket->cut || (!socket->tls && poll(&state, 1, 0) > 0);
}

int peer_read(struct peer *peer, struct http_message *message, size_t *size, struct error *err)
{
    struct stream *socket = peer->socket;

    if (peer->http2)
        return http2_read(peer->http2, message, size, err);
    if (message->complete)
        return 0;
    const bool filled = fifo_size(&socket->in) > 0 || stream_fill(socket);
    const size_t before = fifo_size(&socket->in);
    const bool over = socket->ended && before == 0;
    if (over && (was_cut(socket) || (!message->has_head && message->parser.nread == 0)))
        return fail(err, ERROR_CLOSED, "the %s closed the connection",
                    *message->method ? "guest" : "upstream");
    if (http_feed(message, &socket->in, over, err) < 0)
        return -1;
    *size += before - fifo_size(&socket->in);
    return filled || over;
}

void peer_send_head(struct peer *peer, const struct http_message *head, bool last)
{
    if (peer->http2) {
        http2_send_head(peer->http2, head, last);
        return;
    }
    peer->chunked = head->has_body && head->length == HTTP_NO_LENGTH && !peer->is_1_0;
    http_put_head(&peer->socket->out, head, peer->chunked);
    if (last)
        peer_send_end(peer, &(struct buffer){0});
}

void peer_send_body(struct peer *peer, const char *data, size_t size)
{
    if (peer->http2)
        http2_send_body(peer->http2, data, size);
    else if (peer->chunked)
        http_put_chunk(&peer->socket->out, data, size);
    else
        fifo_append(&peer->socket->out, data, size);
}

void peer_send_end(struct peer *peer, const struct buffer *trailers)
{
    if (peer->http2)
        http2_send_end(peer->http2, trailers);
    else if (peer->chunked)
        http_put_last_chunk(&peer->socket->out, trailers);
}

bool peer_has_room(const struct peer *peer)
{
    return stream_has_room(peer->socket) &&
           (!peer->http2 || fifo_size(&peer->http2->out) < STREAM_CHUNK);
}

bool peer_is_flushed(const struct peer *peer)
{
    return peer->http2 ? peer->http2->sent : fifo_size(&peer->socket->out) == 0;
}

bool peer_is_gone(const struct peer *peer)
{
    return peer->socket->broken || (peer->http2 && peer->http2->closed);
}
