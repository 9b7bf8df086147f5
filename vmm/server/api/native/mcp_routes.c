/*
 * MCP's Streamable HTTP, over the core in vmm/mcp. Each POST is a client of that core for as long
 * as it lasts. The server sends no message of its own accord, so GET has no route.
 */
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

#include "vmm/base/fd.h"
#include "vmm/base/random.h"
#include "vmm/base/thread.h"
#include "vmm/base/unicode.h"
#include "vmm/mcp/client.h"
#include "vmm/server/api/native/mcp_headers.h"
#include "vmm/server/api/native/mcp_remote.h"
#include "vmm/server/api/native/mcp_store.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/node.h"

#define JSON_TYPE "application/json"
#define EVENTS_TYPE "text/event-stream"
#define DRAIN_CHECK_INTERVAL (1 * SECOND)

struct post {
    struct mcp_client client;
    struct mcp_remote remote;
    struct http_call *http;
    char session[SANDBOX_ID_SIZE]; /* empty if it has none */
    bool is_stateless;

    bool has_events; /* the answer is a stream of them, and otherwise one JSON value */
    bool is_gone;
    json_object *answer;
    int64_t written_at;

    /* The mutex guards these, by which the session's other requests cancel this one's calls. */
    json_object *cancelled_ids;
    bool session_ended;
    TAILQ_ENTRY(post) link;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, post) waiting = TAILQ_HEAD_INITIALIZER(waiting); /* for their calls */

/* Cancels the session's call with that id, or with NULL all of them. */
static void cancel_in_session(const struct tenant *tenant, const char *session, json_object *id)
{
    HOLD(&mutex);

    for (struct post *each = TAILQ_FIRST(&waiting); each; each = TAILQ_NEXT(each, link)) {
        if (strcmp(each->session, session) != 0 || strcmp(each->http->tenant->id, tenant->id) != 0)
            continue;
        each->session_ended |= !id;
        if (id && json_length(each->cancelled_ids) < MCP_CALLS_MAX * MCP_CALLS_MAX)
            json_append(each->cancelled_ids, json_copy(id));
        eventfd_write(each->client.changed, 1);
    }
}

static void cancel_elsewhere(struct mcp_client *client, json_object *id)
{
    const struct post *post = CONTAINER_OF(client, struct post, client);

    if (*post->session)
        cancel_in_session(post->http->tenant, post->session, id);
}

/* A client that has gone hears nothing more. */
static void write_text(struct post *post, const char *before, json_object *value, const char *after)
{
    struct exchange *x = post->http->x;
    SCOPED_BUFFER struct buffer text = {0};
    struct error ignored;
    size_t size = 0;
    const char *json = value ? json_format(value, false, &size) : "";

    buffer_printf(&text, "%s", before);
    unicode_append_valid(&text, json, size);
    buffer_printf(&text, "%s", after);
    exchange_set_header(x, "X-Accel-Buffering", "no");
    exchange_stream(x, 200, post->has_events ? EVENTS_TYPE : JSON_TYPE, EXCHANGE_SIZE_UNKNOWN);
    post->is_gone = post->is_gone || exchange_write(x, text.data, text.size, &ignored) < 0;
    post->written_at = clock_now();
}

/* One JSON value has no room for notifications. */
static void send_message(struct mcp_client *client, json_object *message)
{
    struct post *post = CONTAINER_OF(client, struct post, client);

    if (post->has_events)
        write_text(post, "event: message\ndata: ", message, "\n\n");
    else if (!json_get_text(message, "method"))
        post->answer = TAKE(message);
    json_release(&message);
}

/* Keeps proxies and clients from closing a silent connection. JSON may begin with white space. */
static void keep_alive(struct post *post)
{
    write_text(post, post->has_events ? ": waiting\n\n" : "\n", NULL, "");
}

static void take_cancellations(struct post *post)
{
    pthread_mutex_lock(&mutex);
    SCOPED_JSON json_object *ids = post->cancelled_ids;
    const bool session_ended = post->session_ended;
    post->cancelled_ids = json_new_array();
    pthread_mutex_unlock(&mutex);

    for (size_t i = 0; i < json_length(ids); i++) {
        struct pending *call = mcp_client_find(&post->client, json_object_array_get_idx(ids, i));
        if (call)
            mcp_client_cancel(&post->client, call);
    }
    /* The client may still be waiting for these. */
    post->client.answers_cancelled |= session_ended;
    for (struct pending *each = post->client.calls; session_ended && each; each = each->next) {
        if (!each->cancelled)
            mcp_client_cancel(&post->client, each);
    }
}

/* With no session, hanging up is how a client cancels. With one it is not, but a call that still
 * waits is withdrawn, since nobody would hear of it. A server that stops withdraws those too. */
static void withdraw_calls(struct post *post)
{
    const bool is_draining = capacity_usage().draining;

    for (struct pending *each = post->client.calls; each; each = each->next) {
        const enum mcp_stage stage = each->call.stage;
        const bool waits = stage == STAGE_QUEUED || stage == STAGE_AWAITING_APPROVAL;

        if (post->is_gone && (waits || post->is_stateless))
            mcp_client_cancel(&post->client, each);
        else if (is_draining && waits)
            mcp_call_cancel(&each->call);
    }
}

static bool wants_events(const struct post *post)
{
    const struct exchange *x = post->http->x;
    bool has_progress = false;

    for (const struct pending *each = post->client.calls; each; each = each->next)
        has_progress |= each->progress_token != NULL;
    return mcp_headers_accept(x, EVENTS_TYPE) &&
           (has_progress || !mcp_headers_accept(x, JSON_TYPE));
}

static void set_waiting(struct post *post, bool is_waiting)
{
    HOLD(&mutex);

    if (is_waiting)
        TAILQ_INSERT_HEAD(&waiting, post, link);
    else
        TAILQ_REMOVE(&waiting, post, link);
}

static void await_calls(struct post *post)
{
    struct mcp_client *client = &post->client;

    post->has_events = wants_events(post);
    post->written_at = clock_now();
    client->answers_cancelled = !post->has_events;
    set_waiting(post, true);
    for (;;) {
        const int64_t next = mcp_client_update(client, false);
        if (!client->calls)
            break;
        take_cancellations(post);
        withdraw_calls(post);
        if (clock_now() >= post->written_at + MCP_PROGRESS_INTERVAL)
            keep_alive(post);
        struct pollfd waits[] = {{client->changed, POLLIN, 0},
                                 {post->is_gone ? -1 : exchange_gone(post->http->x), POLLIN, 0}};
        poll(waits, ARRAY_LEN(waits),
             clock_poll_timeout(MIN(next, clock_now() + DRAIN_CHECK_INTERVAL)));
        post->is_gone |= waits[1].revents != 0;
    }
    set_waiting(post, false);
}

/* Answers with an error that is about the HTTP request. `id` may be NULL. */
static int refuse(struct post *post, unsigned status, enum rpc_code code, json_object *id,
                  const char *message)
{
    mcp_client_refuse(&post->client, &(struct sender){.id = id}, code, NULL, "%s", message);
    front_set_status_headers(post->http->x, status);
    exchange_reply_json(post->http->x, status, TAKE(post->answer));
    return 0;
}

/* For an answer that needed no call. */
static unsigned status_of(const struct post *post)
{
    json_object *error = json_get(post->answer, "error", json_type_object);
    const int code = json_object_get_int(json_object_object_get(error, "code"));

    if (!error)
        return 200;
    if (code == RPC_METHOD_NOT_FOUND || code == RPC_INVALID_PARAMS)
        return !post->is_stateless ? 200 : code == RPC_METHOD_NOT_FOUND ? 404 : 400;
    return 400;
}

static void reply(struct post *post, unsigned status)
{
    struct exchange *x = post->http->x;

    if (exchange_status(x) || post->has_events)
        write_text(post, "", post->answer, "\n");
    else if (post->answer)
        exchange_reply_json(x, status, TAKE(post->answer));
    else
        exchange_reply(x, 202, NULL, NULL, 0);
}

static int begin_session(struct post *post, struct error *err)
{
    random_hex(post->session, 2 * SANDBOX_ID_BYTES);
    node_tag(post->session);
    if (mcp_store_add(post->http->tenant, post->session, post->client.version, err) < 0)
        return -1;
    exchange_set_header(post->http->x, MCP_SESSION_HEADER, post->session);
    return 0;
}

static int read_session_id(const struct exchange *x, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const char *given = exchange_header(x, MCP_SESSION_HEADER);

    if (!given)
        return fail(err, ERROR_BAD_REQUEST,
                    "send the " MCP_SESSION_HEADER " that came with the answer to \"initialize\"");
    /* Any other text names no session, and nor does the empty one. */
    snprintf(id, SANDBOX_ID_SIZE, "%s", store_is_id(given) ? given : "");
    return 0;
}

static int join_session(struct post *post, struct error *err)
{
    struct mcp_conversation found;

    if (read_session_id(post->http->x, post->session, err) < 0 ||
        mcp_store_find(post->http->tenant, post->session, &found, err) < 0)
        return -1;
    post->client.version = mcp_handshake_version(found.version);
    return 0;
}

static int serve(struct post *post, json_object *message, json_object *id, struct error *err)
{
    const struct exchange *x = post->http->x;
    json_object *params = json_get(message, "params", json_type_object);
    const char *named =
        json_get_text(json_get(params, "_meta", json_type_object), MCP_META_VERSION);
    const char *header = exchange_header(x, MCP_VERSION_HEADER);
    const bool initializes = !strcmp(json_get_text(message, "method") ?: "", "initialize");
    const char *mismatch;

    post->is_stateless =
        named || (!initializes && header && !strcmp(header, MCP_VERSION_STATELESS));
    if (named && id && (mismatch = mcp_headers_mismatch(x, message, named))) {
        error_set(err, ERROR_BAD_REQUEST, "send %s once, with the body's value", mismatch);
        return refuse(post, 400, RPC_HEADER_MISMATCH, id, err->message);
    }
    if (!post->is_stateless && !initializes && header && !mcp_handshake_version(header)) {
        mcp_client_refuse_version(&post->client, &(struct sender){.id = id}, header);
        reply(post, 400);
        return 0;
    }
    if ((!post->is_stateless && !initializes && join_session(post, err) < 0) ||
        mcp_remote_init(&post->remote, post->http, *post->session ? post->session : NULL, err) < 0)
        return -1;
    mcp_client_receive(&post->client, message);
    if (initializes && post->client.version && begin_session(post, err) < 0)
        return -1;
    const unsigned status = status_of(post);
    if (post->client.calls)
        await_calls(post);
    reply(post, status);
    return 0;
}

/* The key is checked again afterwards, since a client can delay its body. */
static int read_message(struct http_call *http, json_object **message, struct error *err)
{
    SCOPED_BUFFER struct buffer body = {0};
    char piece[64 * KIB];
    ssize_t size;

    exchange_limit_body(http->x, MIN(service.body_max, MCP_MESSAGE_MAX));
    buffer_append(&body, "", 0);
    while ((size = exchange_read(http->x, piece, sizeof(piece), err)) > 0) {
        /* Once as it came, and once for what a call decodes from it. */
        if (exchange_hold(http->x, 2 * (size_t)size, err) < 0)
            return -1;
        buffer_append(&body, piece, (size_t)size);
    }
    if (size < 0 || front_renew_key(http, err) < 0)
        return -1;
    if (exchange_parse_json(http->x, &body, message, err) < 0)
        return fail_within(err, "cannot read the body as JSON");
    return 0;
}

static int check_head(const struct exchange *x, struct error *err)
{
    if (exchange_header(x, "Idempotency-Key"))
        return fail(err, ERROR_BAD_REQUEST,
                    "an MCP call is not stored, so it cannot have an Idempotency-Key");
    return mcp_headers_check_origin(x, err);
}

static int refuse_with(struct post *post, json_object *id, const struct error *err)
{
    const unsigned status = front_status(err);

    json_release(&post->answer);
    return refuse(post, status,
                  err->code == ERROR_BAD_JSON ? RPC_PARSE_ERROR
                  : status >= 429             ? RPC_INTERNAL_ERROR
                                              : RPC_INVALID_REQUEST,
                  id, err->message);
}

static void post_free(struct post *post)
{
    mcp_remote_free(&post->remote);
    json_release(&post->answer);
    json_release(&post->cancelled_ids);
    fd_close(&post->client.changed);
}

int route_mcp(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *message = NULL;
    SCOPED(post_free)
    struct post post = {.client = {&post.remote.settings, send_message, cancel_elsewhere,
                                   .changed = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)},
                        .http = call,
                        .cancelled_ids = json_new_array()};

    if (post.client.changed < 0)
        return fail_errno(err, "cannot take the request");
    if (check_head(call->x, err) < 0)
        return refuse_with(&post, NULL, err);
    if (!exchange_has_type(call->x, JSON_TYPE))
        return refuse(&post, 415, RPC_INVALID_REQUEST, NULL, "the Content-Type must be " JSON_TYPE);
    if (read_message(call, &message, err) < 0)
        return refuse_with(&post, NULL, err);
    json_object *id = json_object_object_get(message, "id");
    id = mcp_is_id(id) ? id : NULL;
    return serve(&post, message, id, err) < 0 ? refuse_with(&post, id, err) : 0;
}

int route_end_mcp_session(struct http_call *call, struct error *err)
{
    struct mcp_conversation removed;
    char id[SANDBOX_ID_SIZE];

    if (mcp_headers_check_origin(call->x, err) < 0 || read_session_id(call->x, id, err) < 0 ||
        mcp_store_remove(call->tenant, id, &removed, err) < 0)
        return -1;
    cancel_in_session(call->tenant, id, NULL);
    if (*removed.sandbox && mcp_remote_kill(call, removed.sandbox, err) < 0 &&
        err->code != ERROR_NOT_FOUND)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
