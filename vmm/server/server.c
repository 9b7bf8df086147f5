#include "vmm/server/server.h"

#include <ctype.h>
#include <errno.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/server/connections.h"
#include "vmm/server/exchange_state.h"
#include "vmm/server/front.h"
#include "vmm/server/head_check.h"
#include "vmm/server/listener.h"
#include "vmm/server/pacing.h"

/* For a request's head, and as the buffer of its body and answer. */
#define CONNECTION_MEMORY (64 * KIB)
#define CONNECTION_STACK (256 * KIB)
/* Most clients read no answer until they have sent all, so this much of an unwanted body is
 * taken and dropped. */
#define DROPPED_MAX (256 * MIB)
#define TLS_PRIORITIES "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"

static int64_t timeout;
/* Receives libmicrohttpd's first error message, while this thread is starting the library. */
static _Thread_local struct error *startup_error;

/* A request, as its connection's thread sees it. */
struct request {
    struct exchange *x;
    struct connection *connection;
    int socket;
};

static int socket_of(struct MHD_Connection *client)
{
    return MHD_get_connection_info(client, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static void on_connection(void *unused, struct MHD_Connection *client, void **connection,
                          enum MHD_ConnectionNotificationCode change)
{
    (void)unused;
    if (change == MHD_CONNECTION_NOTIFY_STARTED)
        *connection = connection_open(socket_of(client), timeout);
    else
        connection_close(*connection);
}

static enum MHD_Result copy_header(void *context, enum MHD_ValueKind kind, const char *name,
                                   const char *value)
{
    struct exchange *x = context;
    SCOPED_FREE char *lower = text_copy(name);

    (void)kind;
    http_add(&x->fields, name, value ? value : "");
    for (char *at = lower; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    if (!json_get_text(x->headers, lower))
        json_set_text(x->headers, lower, value ? value : "");
    return MHD_YES;
}

static enum MHD_Result copy_query(void *context, enum MHD_ValueKind kind, const char *name,
                                  const char *value)
{
    struct exchange *x = context;

    (void)kind;
    if (!json_get(x->queries, name, json_type_array))
        json_set(x->queries, name, json_new_array());
    json_append_text(json_get(x->queries, name, json_type_array), value ? value : "");
    return MHD_YES;
}

static void copy_head(struct exchange *x, struct MHD_Connection *client)
{
    MHD_get_connection_values(client, MHD_HEADER_KIND, copy_header, x);
    MHD_get_connection_values(client, MHD_GET_ARGUMENT_KIND, copy_query, x);
    listener_describe_peer(socket_of(client), x->peer, sizeof(x->peer));

    const char *length = exchange_header(x, "Content-Length");
    x->declared_size = length ? strtoull(length, NULL, 10) : 0;
    x->defers_body = exchange_header(x, "Expect") || x->declared_size > DROPPED_MAX;
    if (exchange_header(x, "Transfer-Encoding"))
        x->declared_size = EXCHANGE_SIZE_UNKNOWN;
}

static void *run_handler(void *exchange)
{
    struct exchange *x = exchange;

    front_dispatch(x);
    if (x->upgrade.handle) {
        /* With TLS the library keeps the connection until the client has read all that is left. */
        connection_set_idle(x->upgrade.connection);
        MHD_upgrade_action(x->upgrade.handle, MHD_UPGRADE_ACTION_CLOSE);
    }
    exchange_finish(x);
    exchange_release(x);
    return NULL;
}

static struct request *begin_request(struct MHD_Connection *client, const char *method,
                                     const char *path, const char *version)
{
    struct connection *connection =
        MHD_get_connection_info(client, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    struct exchange *x = exchange_new(method, path);
    struct error err;

    if (!x)
        return NULL;
    struct request *request = memory_new(1, sizeof(*request));
    *request = (struct request){x, connection, socket_of(client)};
    copy_head(x, client);
    x->target = head_take_target();
    x->is_malformed = !head_is_whole(client, method, version);
    connection_watch(connection, &x->is_charged);
    x->holders++;
    if (thread_start(run_handler, x, &err) < 0) {
        x->holders--;
        front_refuse(x, &err);
    }
    return request;
}

static void end_request(void *unused, struct MHD_Connection *client, void **state,
                        enum MHD_RequestTerminationCode ending)
{
    SCOPED_FREE struct request *request = TAKE(*state);

    (void)unused;
    (void)client;
    (void)ending;
    free(head_take_target());
    if (!request)
        return;
    eventfd_write(request->x->gone, 1);
    shutdown(request->x->connection_end, SHUT_RDWR);
    if (!request->x->upgrade.handle)
        connection_set_idle(request->connection);
    pacing_charge(request->x->account);
    exchange_release(request->x);
}

/* Waits for bytes from the handler. Returns -1 if the client goes first. */
static ssize_t read_from_handler(const struct request *request, void *data, size_t size)
{
    struct pollfd waits[] = {{request->x->connection_end, POLLIN, 0},
                             {request->socket, POLLRDHUP, 0}};

    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0 || !waits[0].revents)
        return -1;
    return TEMP_FAILURE_RETRY(recv(waits[0].fd, data, size, 0));
}

static ssize_t pass_stream(void *context, uint64_t position, char *data, size_t size)
{
    const struct request *request = context;

    (void)position;
    pacing_charge(request->x->account);
    connection_pause(request->connection);
    ssize_t got = read_from_handler(request, data, size);
    connection_resume_stream(request->connection);
    if (got > 0)
        return got;
    return got < 0 || request->x->aborted ? MHD_CONTENT_READER_END_WITH_ERROR
                                          : MHD_CONTENT_READER_END_OF_STREAM;
}

/* Hands the socket to the handler. With TLS it is one of a pair, which this thread then serves. */
static void on_upgrade(void *context, struct MHD_Connection *client, void *unused,
                       const char *early, size_t early_size, MHD_socket socket,
                       struct MHD_UpgradeResponseHandle *handle)
{
    const struct request *request = context;
    struct exchange *x = request->x;
    const int on = 1;

    (void)client;
    (void)unused;
    setsockopt(request->socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
    connection_set_upgraded(request->connection);
    fifo_append(&x->upgrade.early, early, early_size);
    x->upgrade.socket = socket;
    x->upgrade.transport = request->socket;
    x->upgrade.connection = request->connection;
    x->upgrade.handle = handle;
    eventfd_write(x->gone, 1);
}

static struct MHD_Response *new_response(struct request *request)
{
    const struct exchange *x = request->x;

    if (x->status == EXCHANGE_UPGRADED)
        return MHD_create_response_for_upgrade(on_upgrade, request);
    if (x->streams)
        return MHD_create_response_from_callback(x->stream_size, CONNECTION_MEMORY, pass_stream,
                                                 request, NULL);
    return MHD_create_response_from_buffer(x->content.size, x->content.data,
                                           MHD_RESPMEM_PERSISTENT);
}

static enum MHD_Result send_answer(struct request *request, struct MHD_Connection *client)
{
    struct exchange *x = request->x;
    struct MHD_Response *response = new_response(request);

    if (!response)
        return MHD_NO;
    if (!x->omits_api_headers) {
        MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
        MHD_add_response_header(response, "Cache-Control", "no-store");
    }
    /* The library takes no empty value. A space reads as one. */
    for (const char *name = NULL; (name = http_next(&x->passed_fields, name));)
        MHD_add_response_header(response, name, *http_value(name) ? http_value(name) : " ");
    json_object_object_foreach (x->answer_headers, name, value) {
        MHD_add_response_header(response, name, json_text(value));
    }
    enum MHD_Result queued = MHD_queue_response(client, x->status, response);
    MHD_destroy_response(response);
    return queued;
}

/* Waits for the handler's next step, and acts on it. */
static enum MHD_Result follow_handler(struct request *request, struct MHD_Connection *client)
{
    char step;

    if (read_from_handler(request, &step, 1) != 1)
        return MHD_NO;
    connection_resume(request->connection, step == STEP_ANSWERED ? request->x->content.size : 0);
    return step == STEP_ANSWERED ? send_answer(request, client) : MHD_YES;
}

/* Waits until the handler takes more, or answers, and so takes no more. Returns false if the
 * client's connection breaks first. */
static bool await_handler(const struct request *request)
{
    struct pollfd waits[] = {{request->x->connection_end, POLLIN | POLLOUT, 0},
                             {request->socket, 0, 0}};

    return TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) > 0 && waits[0].revents;
}

static enum MHD_Result pass_body(const struct request *request, const char *data, size_t *size)
{
    struct exchange *x = request->x;
    const size_t given = *size;

    while (*size > 0 && !x->dropped) {
        ssize_t sent =
            send(x->connection_end, data + given - *size, *size, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && errno != EAGAIN)
            break;
        if (sent < 0 && !await_handler(request))
            return MHD_NO;
        *size -= (size_t)MAX(sent, 0);
    }
    x->dropped += *size;
    /* While the handler reads, it is the one that waits. */
    if (x->dropped)
        (void)!fd_wait(request->socket, POLLRDHUP, pacing_charge(x->account));
    else if (x->is_charged)
        pacing_charge(x->account);
    *size = 0;
    connection_resume(request->connection, given);
    return x->dropped > DROPPED_MAX ? MHD_NO : MHD_YES;
}

/* Called once with the head, once for each piece of the body, and once after that. */
static enum MHD_Result on_request(void *unused, struct MHD_Connection *client, const char *path,
                                  const char *method, const char *version, const char *data,
                                  size_t *size, void **state)
{
    const bool is_head = !*state;
    struct request *request =
        is_head ? *state = begin_request(client, method, path, version) : *state;

    (void)unused;
    if (!request)
        return MHD_NO;
    connection_pause(request->connection);
    if (is_head && !request->x->defers_body) {
        connection_resume(request->connection, 0);
        return MHD_YES;
    }
    if (!is_head && *size > 0)
        return pass_body(request, data, size);
    if (!is_head) {
        request->x->body_whole = true;
        shutdown(request->x->connection_end, SHUT_WR);
    }
    return follow_handler(request, client);
}

/* Keeps only start-up errors. Later ones are about clients, who must not be able to fill the
 * log. */
PRINTF_LIKE(2, 0) static void on_library_error(void *unused, const char *format, va_list args)
{
    char text[ERROR_MESSAGE_MAX];

    (void)unused;
    if (!startup_error || startup_error->code)
        return;
    vsnprintf(text, sizeof(text), format, args);
    error_set(startup_error, ERROR_HOST_ERROR, "%.*s", (int)strcspn(text, "\n"), text);
}

int server_start(const struct server_settings *settings, struct error *err)
{
    const struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, (void *)settings->certificate},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, (void *)settings->private_key},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, (void *)TLS_PRIORITIES},
        {MHD_OPTION_END, 0, NULL},
    };
    const struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, settings->listener, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, connections_configure(settings->connections), NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_MEMORY, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, CONNECTION_STACK, NULL},
        {MHD_OPTION_SIGPIPE_HANDLED_BY_APP, 1, NULL},
        {MHD_OPTION_END, 0, NULL},
    };
    const unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD |
                           MHD_USE_ITC | MHD_USE_ERROR_LOG | MHD_ALLOW_UPGRADE |
                           (settings->certificate ? MHD_USE_TLS : 0);

    timeout = settings->timeout;
    *err = (struct error){0};
    startup_error = err;
    const struct MHD_Daemon *daemon = MHD_start_daemon(
        flags, 0, NULL, NULL, on_request, NULL, MHD_OPTION_EXTERNAL_LOGGER, on_library_error, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, NULL, MHD_OPTION_NOTIFY_COMPLETED, end_request,
        NULL, MHD_OPTION_URI_LOG_CALLBACK, head_note_target, NULL, MHD_OPTION_ARRAY, options,
        MHD_OPTION_ARRAY, settings->certificate ? tls : &tls[ARRAY_LEN(tls) - 1], MHD_OPTION_END);
    startup_error = NULL;
    if (daemon)
        return 0;
    err->code = ERROR_HOST_ERROR;
    return fail_within(err, "cannot start the HTTP server%s",
                       settings->certificate ? " with this certificate and key" : "");
}
