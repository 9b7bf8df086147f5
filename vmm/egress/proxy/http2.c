#include "vmm/egress/proxy/http2.h"

#include <arpa/inet.h>
#include <stdatomic.h>
#include <string.h>

#include "vmm/base/memory.h"

/* A stream's window bounds its memory, and also its speed to one window for each round trip. So a
 * few downloads at a time get a wide one. */
#define WINDOW (128 * KIB)
#define WIDE_WINDOW (2 * MIB)
#define WIDE_STREAMS_MAX 16
/* Only the streams' own windows hold a sender back. */
#define CONNECTION_WINDOW (16 * MIB)
/* Reading stops while this many frames wait to go out, such as answers to PINGs. */
#define FRAMES_QUEUED_MAX 500
/* Limits on floods: CONTINUATION frames for one head, and streams that the other side resets. */
#define CONTINUATIONS_MAX 8
#define RESETS_BURST 1000
#define RESETS_PER_SECOND 100

static atomic_uint guest_streams;
static atomic_uint wide_streams;

/* Takes one of `limit` places, if one is free. */
static bool take_place(atomic_uint *taken, unsigned limit)
{
    if (++*taken <= limit)
        return true;
    --*taken;
    return false;
}

static struct http2_stream *find_stream(const struct http2 *connection, int32_t id)
{
    struct http2_stream *stream = connection->streams;

    while (stream && (stream->id != id || id == 0))
        stream = stream->next;
    return stream;
}

struct http2_stream *http2_add_stream(struct http2 *connection)
{
    struct http2_stream **end = &connection->streams;

    while (*end)
        end = &(*end)->next;
    *end = memory_new(1, sizeof(**end));
    (*end)->connection = connection;
    (*end)->claimed = !connection->is_server;
    http_begin(&(*end)->received, connection->is_server ? HTTP_REQUEST : HTTP_RESPONSE);
    return *end;
}

static void free_stream(struct http2 *connection, struct http2_stream *stream)
{
    struct http2_stream **link = &connection->streams;

    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    guest_streams -= connection->is_server;
    wide_streams -= stream->is_wide;
    http_free(&stream->received);
    fifo_free(&stream->out);
    buffer_free(&stream->trailers);
    free(stream);
}

/* With valid arguments, nghttp2's calls fail fatally only for lack of memory. */
static int checked(int result)
{
    memory_require(result != NGHTTP2_ERR_NOMEM);
    return result;
}

static int on_begin_headers(nghttp2_session *session, const nghttp2_frame *frame, void *context)
{
    if (frame->hd.type != NGHTTP2_HEADERS || frame->headers.cat != NGHTTP2_HCAT_REQUEST)
        return 0;
    if (take_place(&guest_streams, HTTP2_STREAMS_TOTAL))
        http2_add_stream(context)->id = frame->hd.stream_id;
    else
        checked(nghttp2_submit_rst_stream(session, 0, frame->hd.stream_id, NGHTTP2_REFUSED_STREAM));
    return 0;
}

/* nghttp2 ends names and values with a NUL, and refuses any that holds one. */
static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_size, const uint8_t *value, size_t value_size, uint8_t flags,
                     void *context)
{
    struct http2_stream *stream = find_stream(context, frame->hd.stream_id);

    (void)session, (void)name_size, (void)value_size, (void)flags;
    if (stream && !stream->fault && frame->hd.type == NGHTTP2_HEADERS)
        http2_take_field(stream, (const char *)name, (const char *)value);
    return 0;
}

static bool ends_stream(const nghttp2_frame *frame)
{
    return (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) &&
           (frame->hd.flags & NGHTTP2_FLAG_END_STREAM);
}

static int on_frame(nghttp2_session *session, const nghttp2_frame *frame, void *context)
{
    struct http2 *connection = context;
    struct http2_stream *stream = find_stream(connection, frame->hd.stream_id);

    (void)session;
    connection->has_settings |= frame->hd.type == NGHTTP2_SETTINGS;
    if (!stream)
        return 0;
    if (frame->hd.type == NGHTTP2_HEADERS && !stream->received.has_head)
        http2_end_head(stream, ends_stream(frame));
    stream->received.complete |= ends_stream(frame);
    return 0;
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t size, void *context)
{
    struct http2_stream *stream = find_stream(context, id);

    (void)flags;
    checked(nghttp2_session_consume_connection(session, size));
    if (stream)
        fifo_append(&stream->received.body, data, size);
    return 0;
}

static int on_frame_sent(nghttp2_session *session, const nghttp2_frame *frame, void *context)
{
    struct http2 *connection = context;
    struct http2_stream *stream = find_stream(connection, frame->hd.stream_id);

    (void)session;
    /* nghttp2 sends this when it finds a fault, or too many resets. */
    if (frame->hd.type == NGHTTP2_GOAWAY && frame->goaway.error_code != NGHTTP2_NO_ERROR)
        connection->fault = frame->goaway.error_code == NGHTTP2_INTERNAL_ERROR
                                ? "too many streams were reset"
                                : nghttp2_http2_strerror(frame->goaway.error_code);
    if (stream)
        stream->sent |= ends_stream(frame);
    return 0;
}

static int on_close(nghttp2_session *session, int32_t id, uint32_t error_code, void *context)
{
    struct http2_stream *stream = find_stream(context, id);

    (void)session;
    if (stream && stream->claimed) {
        stream->closed = true;
        stream->error_code = error_code;
    } else if (stream) {
        free_stream(context, stream);
    }
    return 0;
}

static ssize_t give_data(nghttp2_session *session, int32_t id, uint8_t *data, size_t room,
                         uint32_t *flags, nghttp2_data_source *source, void *context)
{
    struct http2_stream *stream = find_stream(context, id);
    size_t count;

    (void)source;
    if (!stream || (fifo_size(&stream->out) == 0 && !stream->out_ended))
        return NGHTTP2_ERR_DEFERRED;
    const size_t size = MIN(room, fifo_size(&stream->out));
    memcpy(data, fifo_front(&stream->out), size);
    fifo_drop(&stream->out, size);
    if (!stream->out_ended || fifo_size(&stream->out) > 0)
        return (ssize_t)size;
    *flags |= NGHTTP2_DATA_FLAG_EOF;
    SCOPED_FREE nghttp2_nv *trailers = http2_index_fields(&stream->trailers, &count);
    if (count > 0 && checked(nghttp2_submit_trailer(session, id, trailers, count)) == 0)
        *flags |= NGHTTP2_DATA_FLAG_NO_END_STREAM;
    return (ssize_t)size;
}

static void create_session(struct http2 *connection)
{
    nghttp2_session_callbacks *callbacks;
    nghttp2_option *options;

    checked(nghttp2_session_callbacks_new(&callbacks));
    nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_close);
    checked(nghttp2_option_new(&options));
    nghttp2_option_set_no_auto_window_update(options, 1);
    nghttp2_option_set_no_closed_streams(options, 1);
    nghttp2_option_set_no_rfc9113_leading_and_trailing_ws_validation(options, 1);
    nghttp2_option_set_max_send_header_block_length(options, 2 * (size_t)HTTP_MAX_HEADER_SIZE);
    nghttp2_option_set_max_continuations(options, CONTINUATIONS_MAX);
    nghttp2_option_set_stream_reset_rate_limit(options, RESETS_BURST, RESETS_PER_SECOND);
    checked((connection->is_server ? nghttp2_session_server_new2 : nghttp2_session_client_new2)(
        &connection->session, callbacks, connection, options));
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
}

struct http2 *http2_open(struct stream *socket, bool is_server)
{
    const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, WINDOW},
        {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, HTTP_MAX_HEADER_SIZE},
        is_server
            ? (nghttp2_settings_entry){NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, HTTP2_STREAMS_MAX}
            : (nghttp2_settings_entry){NGHTTP2_SETTINGS_ENABLE_PUSH, 0}};
    struct http2 *connection = memory_new(1, sizeof(*connection));

    *connection = (struct http2){.socket = socket, .is_server = is_server};
    create_session(connection);
    checked(nghttp2_submit_settings(connection->session, 0, settings, ARRAY_LEN(settings)));
    checked(nghttp2_session_set_local_window_size(connection->session, 0, 0, CONNECTION_WINDOW));
    return connection;
}

void http2_free(struct http2 **connection)
{
    SCOPED_FREE struct http2 *freed = TAKE(*connection);

    if (!freed)
        return;
    nghttp2_session_del(freed->session);
    while (freed->streams)
        free_stream(freed, freed->streams);
}

/* After a fatal error nghttp2 can send nothing, so the GOAWAY is written here (RFC 9113, 6.8). */
static void give_up(struct http2 *connection, int error)
{
    const uint8_t header[] = {0, 0, 8, NGHTTP2_GOAWAY, 0, 0, 0, 0, 0};
    const uint32_t payload[] = {
        htonl((uint32_t)nghttp2_session_get_last_proc_stream_id(connection->session)),
        htonl(error == NGHTTP2_ERR_BAD_CLIENT_MAGIC ? NGHTTP2_PROTOCOL_ERROR
                                                    : NGHTTP2_ENHANCE_YOUR_CALM)};

    connection->fault = nghttp2_strerror(error);
    fifo_append(&connection->socket->out, header, sizeof(header));
    fifo_append(&connection->socket->out, payload, sizeof(payload));
}

static bool send_frames(struct http2 *connection)
{
    bool moved = false;

    while (!connection->fault && stream_has_room(connection->socket)) {
        const uint8_t *data;
        const ssize_t size = nghttp2_session_mem_send(connection->session, &data);
        if (size < 0)
            give_up(connection, (int)size);
        if (size <= 0)
            break;
        fifo_append(&connection->socket->out, data, (size_t)size);
        moved = true;
    }
    return moved;
}

static bool receive_frames(struct http2 *connection)
{
    struct fifo *in = &connection->socket->in;

    if (connection->fault ||
        nghttp2_session_get_outbound_queue_size(connection->session) >= FRAMES_QUEUED_MAX ||
        (fifo_size(in) == 0 && !stream_fill(connection->socket)))
        return false;
    const ssize_t result = nghttp2_session_mem_recv(connection->session,
                                                    (const uint8_t *)fifo_front(in), fifo_size(in));
    fifo_drop(in, fifo_size(in));
    if (result < 0)
        give_up(connection, (int)result);
    return true;
}

bool http2_pump(struct http2 *connection)
{
    bool moved = send_frames(connection);

    moved |= receive_frames(connection);
    moved |= send_frames(connection);
    return stream_drain(connection->socket) || moved;
}

bool http2_is_over(const struct http2 *connection)
{
    return connection->fault || connection->socket->ended ||
           (!nghttp2_session_want_read(connection->session) &&
            !nghttp2_session_want_write(connection->session));
}

void http2_finish(struct http2 *connection)
{
    if (connection->fault)
        return;
    send_frames(connection);
    checked(nghttp2_session_terminate_session(connection->session, NGHTTP2_NO_ERROR));
    send_frames(connection);
}

struct http2_stream *http2_accept(struct http2 *connection)
{
    struct http2_stream *stream = connection->streams;

    while (stream && (stream->claimed || !stream->received.has_head))
        stream = stream->next;
    if (stream)
        stream->claimed = true;
    return stream;
}

bool http2_has_room(const struct http2 *connection)
{
    uint32_t count = 0;

    for (const struct http2_stream *each = connection->streams; each; each = each->next)
        count++;
    return !http2_is_over(connection) && !connection->socket->broken &&
           nghttp2_session_check_request_allowed(connection->session) &&
           count < nghttp2_session_get_remote_settings(connection->session,
                                                       NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS);
}

void http2_release(struct http2_stream *stream, uint32_t error_code)
{
    struct http2 *connection = stream->connection;

    if (stream->id > 0 && !stream->closed && !connection->fault)
        checked(nghttp2_submit_rst_stream(connection->session, 0, stream->id, error_code));
    free_stream(connection, stream);
}

static void take_head(struct http2_stream *stream, struct http_message *message)
{
    struct http_message *received = &stream->received;

    memcpy(message->method, received->method, sizeof(message->method));
    message->status = received->status;
    message->length = received->length;
    message->line = received->line;
    message->fields = received->fields;
    received->line = received->fields = (struct buffer){0};
    message->has_body = *message->method ? received->has_body : http_allows_body(message);
    message->has_head = message->keeps_alive = true;
}

/* Moves a piece of the body, and lets the sender send as much again. */
static size_t take_body(struct http2_stream *stream, struct fifo *body)
{
    const struct http2 *connection = stream->connection;
    const size_t size = MIN(fifo_size(&stream->received.body), STREAM_CHUNK);

    fifo_append(body, fifo_front(&stream->received.body), size);
    fifo_drop(&stream->received.body, size);
    stream->read_size += size;
    if (size == 0 || stream->closed || connection->fault)
        return size;
    checked(nghttp2_session_consume_stream(connection->session, stream->id, size));
    if (!connection->is_server && !stream->is_wide && stream->read_size > 2 * WINDOW &&
        take_place(&wide_streams, WIDE_STREAMS_MAX)) {
        stream->is_wide = true;
        checked(
            nghttp2_session_set_local_window_size(connection->session, 0, stream->id, WIDE_WINDOW));
    }
    return size;
}

/* For a stream that has nothing to read: fails if it never will. */
static int check_alive(const struct http2_stream *stream, struct error *err)
{
    const char *side = stream->connection->is_server ? "guest" : "upstream";

    if (stream->connection->fault)
        return fail(err, ERROR_BAD_HTTP, "its HTTP/2 has a fault: %s", stream->connection->fault);
    if (stream->closed)
        return fail(err, ERROR_CLOSED, "the stream with the %s was reset: %s", side,
                    nghttp2_http2_strerror(stream->error_code));
    if (http2_is_over(stream->connection))
        return fail(err, ERROR_CLOSED, "the %s closed the connection", side);
    return 0;
}

int http2_read(struct http2_stream *stream, struct http_message *message, size_t *size,
               struct error *err)
{
    struct http_message *received = &stream->received;
    const size_t before = *size;

    if (message->complete)
        return 0;
    if (stream->fault)
        return fail(err, ERROR_BAD_HTTP, "%s", stream->fault);
    if (stream->continues) {
        stream->continues = false;
        message->status = 100;
        message->has_head = message->complete = true;
        return 1;
    }
    if (!received->has_head)
        return check_alive(stream, err);
    if (!message->has_head) {
        take_head(stream, message);
        *size += stream->received_size;
    }
    *size += take_body(stream, &message->body);
    message->complete = received->complete && fifo_size(&received->body) == 0;
    if (message->complete && received->trailers.size > 0) {
        buffer_append(&message->trailers, received->trailers.data, received->trailers.size);
        *size += received->trailers.size;
    }
    return *size > before || message->complete ? 1 : check_alive(stream, err);
}

void http2_send_head(struct http2_stream *stream, const struct http_message *head, bool last)
{
    static const nghttp2_data_provider provider = {.read_callback = give_data};
    nghttp2_session *session = stream->connection->session;
    const nghttp2_data_provider *body = last ? NULL : &provider;
    SCOPED_BUFFER struct buffer fields = {0};
    size_t count;
    int result;

    if (stream->closed || stream->connection->fault)
        return;
    http2_list_head(head, stream->connection->socket->tls, &fields);
    SCOPED_FREE nghttp2_nv *pairs = http2_index_fields(&fields, &count);
    if (*head->method)
        result = stream->id = nghttp2_submit_request(session, NULL, pairs, count, body, NULL);
    else if (head->status < 200)
        result = nghttp2_submit_headers(session, 0, stream->id, NULL, pairs, count, NULL);
    else
        result = nghttp2_submit_response(session, stream->id, pairs, count, body);
    stream->out_ended = last;
    if (checked(result) < 0) {
        stream->closed = true;
        stream->error_code = NGHTTP2_REFUSED_STREAM;
    }
}

/* This fails harmlessly unless give_data() had run out. */
static void resume(const struct http2_stream *stream)
{
    if (!stream->connection->fault)
        checked(nghttp2_session_resume_data(stream->connection->session, stream->id));
}

void http2_send_body(struct http2_stream *stream, const char *data, size_t size)
{
    fifo_append(&stream->out, data, size);
    resume(stream);
}

void http2_send_end(struct http2_stream *stream, const struct buffer *trailers)
{
    buffer_append(&stream->trailers, trailers->data, trailers->size);
    stream->out_ended = true;
    resume(stream);
}
