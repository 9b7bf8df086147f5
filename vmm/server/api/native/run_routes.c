/* The routes that start runs and follow them. */
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/server/api/native/events.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/run_store.h"
#include "vmm/server/api/native/sandbox_routes.h"
#include "vmm/server/capacity.h"

#define LISTED_MAX 1000
#define WAIT_MAX (300 * SECOND)
/* An asynchronous request waits this long for the policy's decision, which an image pull can
 * delay. */
#define DECISION_WAIT (5 * SECOND)
#define CANCEL_WAIT (30 * SECOND)

#define ONCE_ADMITTED (~RUN_IN(RUN_ACCEPTED))

static int answer_result(const struct http_call *call, struct run *run, struct error *err)
{
    struct exchange *x = call->x;
    SCOPED_BUFFER struct buffer part = {0};

    run_wait(run, 0, -1, NO_DEADLINE);
    const struct run_record record = run_read(run);
    if (run_read_result(run, 0, &part, err) < 0)
        return -1;
    front_set_status_headers(x, record.status);
    if (part.size == record.size) {
        exchange_reply(x, record.status, "application/json", part.data, part.size);
        return 0;
    }
    exchange_stream(x, record.status, "application/json", record.size);
    return events_write_result(call, run, record.size, err);
}

static int answer_pending(struct exchange *x, struct run *run)
{
    const struct run_record record = run_read(run);
    SCOPED_FREE char *path = text_format("/v1/runs/%s", record.id);

    exchange_set_header(x, "Location", path);
    exchange_set_header(x, "Retry-After", "1");
    exchange_reply_json(x, 202, run_describe(&record, x));
    return 0;
}

static int answer_when_done(const struct http_call *call, struct run *run, struct error *err)
{
    const int gone = exchange_gone(call->x);
    const enum run_state state = run_wait(run, RUN_IN(RUN_AWAITING_APPROVAL), gone, NO_DEADLINE);

    if (state == RUN_FINISHED)
        return answer_result(call, run, err);
    if (fd_wait(gone, POLLIN, clock_now()) == 0) {
        run_abandon(run, call);
        return fail(err, ERROR_CLIENT_GONE, "the client has gone");
    }
    if (state != RUN_AWAITING_APPROVAL && capacity_usage().draining &&
        exchange_header(call->x, "Idempotency-Key"))
        return fail(err, ERROR_DRAINING,
                    "the server is restarting, and has stored the run: for its result, repeat the "
                    "request with the same Idempotency-Key");
    run_keep(run);
    return answer_pending(call->x, run);
}

/* A refusal is given at once, so that 202 always means that the run was accepted. */
static int answer_async(const struct http_call *call, struct run *run, struct error *err)
{
    struct exchange *x = call->x;

    run_wait(run, ONCE_ADMITTED, exchange_gone(x), clock_now() + DECISION_WAIT);
    return run_commit(run) ? answer_pending(x, run) : answer_result(call, run, err);
}

static void close_pair(int (*pair)[2])
{
    fd_close(&(*pair)[0]);
    fd_close(&(*pair)[1]);
}

static int answer_as_stream(const struct http_call *call, struct run_request **run_request,
                            struct error *err)
{
    struct exchange *x = call->x;
    SCOPED(close_pair) int readers[2] = {-1, -1};
    SCOPED(close_pair) int writers[2] = {-1, -1};
    bool replayed;

    for (size_t i = 0; i < ARRAY_LEN(readers); i++) {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
            return fail_errno(err, "cannot make a stream");
        readers[i] = ends[0];
        writers[i] = ends[1];
    }
    SCOPED_RUN struct run *run = run_start(run_request, NULL, writers, &replayed, err);
    if (!run)
        return -1;
    run_wait(run, ONCE_ADMITTED, exchange_gone(x), NO_DEADLINE);
    if (!run_commit(run))
        return answer_result(call, run, err);
    const int status = events_send_run(call, run, readers, err);
    run_abandon(run, call);
    return status;
}

/* Replaces a sandbox's name with its id. A retry is answered even after its sandbox has gone. */
static int find_target(const struct http_call *call, struct run_request *run_request,
                       bool may_replay, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (sandbox_routes_find(call, &session, err) < 0)
        return may_replay && err->code == ERROR_NOT_FOUND ? 0 : -1;
    run_request->target = run_request_keep_text(run_request, session.entry.id);
    return 0;
}

static int submit(struct http_call *call, enum request_kind kind, struct error *err)
{
    const char *key;
    bool replayed;

    if (front_idempotency_key(call, &key, err) < 0)
        return -1;
    SCOPED_RUN_REQUEST struct run_request *run_request =
        run_request_read(call, kind, kind == REQUEST_RUN ? NULL : call->parameters[0], err);
    if (!run_request || (kind == REQUEST_EXEC && find_target(call, run_request, key, err) < 0))
        return -1;
    if (run_request->stream)
        return answer_as_stream(call, &run_request, err);

    const bool async = run_request->async;
    SCOPED_RUN struct run *run = run_start(&run_request, key, NULL, &replayed, err);
    if (!run)
        return -1;
    run_request_free(&run_request);
    if (replayed)
        exchange_set_header(call->x, "Idempotent-Replayed", "true");
    return async ? answer_async(call, run, err) : answer_when_done(call, run, err);
}

int route_run(struct http_call *call, struct error *err)
{
    return submit(call, REQUEST_RUN, err);
}

int route_call_tool(struct http_call *call, struct error *err)
{
    return submit(call, REQUEST_TOOL, err);
}

int route_exec(struct http_call *call, struct error *err)
{
    return submit(call, REQUEST_EXEC, err);
}

int route_list_runs(struct http_call *call, struct error *err)
{
    json_object *runs = runs_list(call, LISTED_MAX, err);

    if (!runs)
        return -1;
    json_object *answer = json_new_object();
    json_set(answer, "runs", runs);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

static int answer_within(const struct http_call *call, struct run *run, int64_t span,
                         struct error *err)
{
    struct exchange *x = call->x;

    if (run_wait(run, 0, exchange_gone(x), clock_now() + span) == RUN_FINISHED)
        return answer_result(call, run, err);
    return answer_pending(x, run);
}

int route_get_run(struct http_call *call, struct error *err)
{
    const char *wait = exchange_query(call->x, "wait");
    int64_t span = 0;

    if (wait && units_parse_duration(wait, &span, err) < 0)
        return fail_within(err, "wait");
    SCOPED_RUN struct run *run = run_find(call->tenant, call->parameters[0], err);
    return run ? answer_within(call, run, MIN(span, WAIT_MAX), err) : -1;
}

/* Takes the output from a finished run's result. */
static int describe_final_output(struct exchange *x, struct run *run, size_t size,
                                 json_object *answer, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (exchange_hold(x, 3 * size, err) < 0)
        return -1;
    while (text.size < size) {
        if (run_read_result(run, text.size, &text, err) < 0)
            return -1;
    }
    SCOPED_JSON json_object *result = json_parse_object(text.data, text.size - 1, err);
    if (!result)
        return -1;
    json_object_object_foreach (result, name, value) {
        if (!strncmp(name, "stdout", strlen("stdout")) ||
            !strncmp(name, "stderr", strlen("stderr")))
            json_set(answer, name, json_object_get(value));
    }
    return 0;
}

int route_run_logs(struct http_call *call, struct error *err)
{
    SCOPED_RUN struct run *run = run_find(call->tenant, call->parameters[0], err);

    if (!run)
        return -1;
    const struct run_record record = run_read(run);
    if (*record.tool && !call->tenant->admin)
        return fail(err, ERROR_FORBIDDEN,
                    "a tool's caller gets only its checked output: its logs need an admin's key");
    SCOPED_JSON json_object *answer = run_describe(&record, call->x);
    if (record.state != RUN_FINISHED)
        run_describe_output(run, answer);
    else if (describe_final_output(call->x, run, record.size, answer, err) < 0)
        return -1;
    exchange_reply_json(call->x, 200, TAKE(answer));
    return 0;
}

static int cancel(struct http_call *call, const char *id, bool drop, struct error *err)
{
    SCOPED_RUN struct run *run = run_find(call->tenant, id, err);

    if (!run || run_cancel(run, call, drop, err) < 0)
        return -1;
    run_wait(run, 0, exchange_gone(call->x), clock_now() + CANCEL_WAIT);
    const struct run_record record = run_read(run);
    if (drop)
        exchange_reply(call->x, 204, NULL, NULL, 0);
    else
        exchange_reply_json(call->x, 200, run_describe(&record, call->x));
    return 0;
}

int route_cancel_run(struct http_call *call, struct error *err)
{
    return cancel(call, call->parameters[0], false, err);
}

/* For a client that gave up before it learnt its run's id. That request may still be on its way. */
int route_cancel_by_key(struct http_call *call, struct error *err)
{
    struct run_record record;
    const char *key;

    if (front_idempotency_key(call, &key, err) < 0)
        return -1;
    if (!key)
        return fail(err, ERROR_BAD_REQUEST, "name the run with its Idempotency-Key header");
    const int found = run_store_find_or_close(run_store_of(call->tenant), key, &record, err);
    if (found < 0)
        return -1;
    if (found && *record.fingerprint)
        return cancel(call, record.id, false, err);
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int route_delete_run(struct http_call *call, struct error *err)
{
    return cancel(call, call->parameters[0], true, err);
}
