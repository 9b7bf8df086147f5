#include "vmm/server/api/e2b/rpc.h"

#include <endian.h>
#include <string.h>

#include "vmm/protocol/guest_text.h"
#include "vmm/server/api/e2b/access.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/refusal.h"

#define STREAM_TYPE "application/connect+json"
#define ENVELOPE_SIZE 5
#define FLAG_END 2
/* Ten digits, as the protocol has it. */
#define TIMEOUT_MS_MAX INT64_C(9999999999)
/* Below the idle limits of common proxies. */
#define KEEPALIVE_SECONDS_MAX 25

static void rpc_close(struct rpc *rpc)
{
    json_release(&rpc->request);
    session_close(&rpc->session);
    free(rpc->user);
}

static int send_envelope(struct exchange *x, char flags, json_object *message, struct error *err)
{
    SCOPED_JSON json_object *taken = message;
    SCOPED_BUFFER struct buffer envelope = {0};
    size_t size;
    const char *text = json_format(taken, false, &size);
    const uint32_t length = htobe32((uint32_t)size);

    if (!exchange_status(x))
        exchange_stream(x, 200, STREAM_TYPE, EXCHANGE_SIZE_UNKNOWN);
    buffer_append(&envelope, &flags, 1);
    buffer_append(&envelope, &length, sizeof(length));
    buffer_append(&envelope, text, size);
    return exchange_write(x, envelope.data, envelope.size, err);
}

static void drop_request(struct rpc *rpc)
{
    json_release(&rpc->request);
    exchange_return_held(exchange_take_held(rpc->x));
}

int rpc_send(struct rpc *rpc, json_object *message, struct error *err)
{
    drop_request(rpc);
    rpc->keepalive_at = clock_now() + rpc->keepalive_interval;
    return send_envelope(rpc->x, 0, message, err);
}

int64_t rpc_wake(const struct rpc *rpc)
{
    return MIN(rpc->deadline, rpc->keepalive_at);
}

int rpc_idle(struct rpc *rpc, json_object *keepalive, struct error *err)
{
    SCOPED_JSON json_object *taken = keepalive;

    if (clock_now() >= rpc->deadline)
        return fail(err, ERROR_TIMED_OUT, "the call's time is up");
    return clock_now() >= rpc->keepalive_at ? rpc_send(rpc, TAKE(taken), err) : 0;
}

void rpc_refuse(struct exchange *x, unsigned status, const struct error *err)
{
    const struct refusal refusal = refusal_of(status, err);
    json_object *error = json_new_object();
    struct error ignored;

    json_set_text(error, "code", refusal.rpc_code);
    json_set(error, "message", json_new_valid_text(refusal.message, strlen(refusal.message)));
    if (exchange_has_type(x, STREAM_TYPE))
        send_envelope(x, FLAG_END, json_wrap("error", error), &ignored);
    else
        exchange_reply_json(x, refusal.status, error);
}

/* Appends `size` bytes, or fewer at the end of the body. Memory is taken only as they come. */
static int read_up_to(struct exchange *x, struct buffer *into, size_t size, struct error *err)
{
    char piece[16 * KIB];

    while (into->size < size) {
        ssize_t count = exchange_read(x, piece, MIN(size - into->size, sizeof(piece)), err);
        if (count <= 0)
            return (int)count;
        if (exchange_hold(x, (size_t)count, err) < 0)
            return -1;
        buffer_append(into, piece, (size_t)count);
    }
    return 0;
}

int rpc_receive(struct rpc *rpc, struct error *err)
{
    SCOPED_BUFFER struct buffer envelope = {0};
    uint32_t length = 0;

    drop_request(rpc);
    if (read_up_to(rpc->x, &envelope, ENVELOPE_SIZE, err) < 0)
        return -1;
    if (envelope.size == 0)
        return 0;
    if (*envelope.data != 0)
        return fail(err, ERROR_NOT_SUPPORTED, "a message is compressed, or has an unknown flag");
    if (envelope.size == ENVELOPE_SIZE)
        memcpy(&length, envelope.data + 1, sizeof(length));
    const size_t size = be32toh(length);
    if (size > RPC_MESSAGE_MAX)
        return fail(err, ERROR_TOO_LARGE, "a message is over the limit of 16M");
    if (read_up_to(rpc->x, &envelope, ENVELOPE_SIZE + size, err) < 0)
        return -1;
    if (envelope.size < ENVELOPE_SIZE + size)
        return fail(err, ERROR_BAD_REQUEST, "a message is cut short");
    const struct buffer text = {.data = envelope.data + ENVELOPE_SIZE, .size = size};
    if (exchange_parse_json(rpc->x, &text, &rpc->request, err) < 0)
        return -1;
    if (!json_object_is_type(rpc->request, json_type_object))
        return fail(err, ERROR_BAD_REQUEST, "a message is not a JSON object");
    return 1;
}

static int read_times(struct rpc *rpc, struct error *err)
{
    const char *timeout = exchange_header(rpc->x, "Connect-Timeout-Ms");
    const char *interval = exchange_header(rpc->x, "Keepalive-Ping-Interval");
    int64_t seconds;

    if (timeout && !digits_parse(timeout, TIMEOUT_MS_MAX, &rpc->timeout))
        return fail(err, ERROR_BAD_REQUEST, "Connect-Timeout-Ms must have 1 to 10 digits");
    if (!interval || !digits_parse(interval, KEEPALIVE_SECONDS_MAX, &seconds) || seconds == 0)
        seconds = KEEPALIVE_SECONDS_MAX;
    rpc->timeout *= MILLISECOND;
    rpc->deadline = rpc->timeout ? clock_now() + rpc->timeout : NO_DEADLINE;
    rpc->keepalive_interval = seconds * SECOND;
    return 0;
}

static int read_request(struct rpc *rpc, const struct rpc_method *method, struct error *err)
{
    const char *type = method->streams ? STREAM_TYPE : "application/json";

    if (!exchange_has_type(rpc->x, type))
        return fail(err, ERROR_BAD_TYPE, "%s takes only %s", method->name, type);
    if (access_user(rpc->x, &rpc->user, err) < 0 || read_times(rpc, err) < 0)
        return -1;
    exchange_limit_body(rpc->x, method->streams ? UINT64_MAX : RPC_MESSAGE_MAX);
    if (!method->streams)
        return (rpc->request = exchange_read_json(rpc->x, err)) ? 0 : -1;
    int found = rpc_receive(rpc, err);
    return found == 0 ? fail(err, ERROR_BAD_REQUEST, "the request has no message") : MIN(found, 0);
}

int rpc_serve(struct http_call *call, const struct rpc_method *methods, struct error *err)
{
    SCOPED(rpc_close) struct rpc rpc = {call->x, .session = SESSION_NONE};
    const struct rpc_method *method = methods;

    if (access_by_token(call, ENVD_PORT, &rpc.session, err) < 0)
        return -1;
    rpc.client = *ACCESS_CLIENT(&rpc.session, call->x);
    while (method->name && strcmp(method->name, call->parameters[0]) != 0)
        method++;
    if (!method->name)
        return fail(err, ERROR_NOT_SUPPORTED, "mayfly has no method '%.80s'", call->parameters[0]);
    if (read_request(&rpc, method, err) < 0)
        return -1;
    if (method->streams)
        sessions_mark_stream(&rpc.session);
    json_object *answer = method->serve(&rpc, err);
    if (answer && method->streams)
        return send_envelope(rpc.x, FLAG_END, answer, err);
    if (answer)
        exchange_reply_json(rpc.x, 200, answer);
    else if (exchange_status(rpc.x))
        rpc_refuse(rpc.x, front_status(err), err);
    else
        return -1;
    return 0;
}
