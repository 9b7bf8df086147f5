/* An HTTP/2 connection, as its server or its client, by nghttp2. Nothing here waits.
 *
 * A stream's sender gets more window only as its receiver reads, so a slow reader holds the sender
 * back, and does not delay the other streams. */
#pragma once

#include <nghttp2/nghttp2.h>

#include "vmm/egress/proxy/http.h"
#include "vmm/egress/proxy/stream.h"

/* How many streams a guest may have open, on one connection and on all. More are refused. */
#define HTTP2_STREAMS_MAX 100
#define HTTP2_STREAMS_TOTAL 400

struct http2_stream {
    struct http2 *connection;
    int32_t id;
    bool claimed; /* someone will call http2_release() */
    bool closed;
    uint32_t error_code; /* why it closed */

    struct http_message received; /* its body is what has not been read yet */
    size_t received_size;         /* of its fields and trailers */
    const char *fault;            /* why they are refused */
    bool continues;               /* a 100 has come, and has not been read */
    uint64_t read_size;           /* how much of the body has been read */
    bool is_wide;                 /* it has the larger window */

    struct fifo out;
    struct buffer trailers;
    bool out_ended; /* nothing will be added to `out` */
    bool sent;      /* its last frame has gone to the socket's queue */

    struct http2_stream *next;
};

struct http2 {
    nghttp2_session *session;
    struct stream *socket;
    struct http2_stream *streams; /* oldest first */
    bool is_server;
    bool has_settings; /* the other side's */
    const char *fault; /* how the other side broke the protocol */
};

/* The socket is borrowed. Release the claimed streams before freeing their connection. */
struct http2 *http2_open(struct stream *socket, bool is_server);
void http2_free(struct http2 **connection);

/* Reads and writes the socket. Returns whether anything moved. */
bool http2_pump(struct http2 *connection);
/* Whether nothing more will arrive. */
bool http2_is_over(const struct http2 *connection);
/* Queues a GOAWAY. */
void http2_finish(struct http2 *connection);

/* For a server: claims the oldest stream whose head has arrived, or returns NULL. */
struct http2_stream *http2_accept(struct http2 *connection);
/* For a client: whether it can open another stream, and claims a new one. */
bool http2_has_room(const struct http2 *connection);
struct http2_stream *http2_add_stream(struct http2 *connection);
/* Frees a claimed stream. If it is still open, resets it with that code. */
void http2_release(struct http2_stream *stream, uint32_t error_code);

/* Moves what has arrived to `message`, which the caller has begun: its head, up to STREAM_CHUNK of
 * its body, its trailers. Adds the bytes to *size. Returns whether anything moved. Fails with
 * ERROR_BAD_HTTP, or with ERROR_CLOSED if the rest will never come. */
MUST_CHECK int http2_read(struct http2_stream *stream, struct http_message *message, size_t *size,
                          struct error *err);

/* A request's Host field becomes its :authority. `last` ends the stream. */
void http2_send_head(struct http2_stream *stream, const struct http_message *head, bool last);
void http2_send_body(struct http2_stream *stream, const char *data, size_t size);
void http2_send_end(struct http2_stream *stream, const struct buffer *trailers);

/* http2_head.c: converts between HTTP/2's header blocks and messages. */

/* Adds a field to the head, or to the trailers once there is a head. Past the limits, or for a bad
 * character, sets the stream's `fault` instead. */
void http2_take_field(struct http2_stream *stream, const char *name, const char *value);
/* `last` says that no body follows. */
void http2_end_head(struct http2_stream *stream, bool last);
/* Appends the pseudo-fields and the fields of `head` to a list. */
void http2_list_head(const struct http_message *head, bool secure, struct buffer *fields);
/* Points an array into a list of fields. Free it with free(). */
nghttp2_nv *http2_index_fields(const struct buffer *fields, size_t *count);
