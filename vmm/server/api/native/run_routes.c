/* The routes that start runs and follow them. */
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/server/api/native/events.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/capacity.h"

#define IDEMPOTENCY_KEY_MAX 255
/* A larger result is sent from the run's own copy, however many clients ask for it. */
#define COPIED_MAX (256 * KIB)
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
    unsigned status;
    const struct buffer *result = run_result(run, &status);

    front_set_status_headers(x, status);
    if (result->size <= COPIED_MAX) {
        exchange_reply(x, status, "application/json", result->data, result->size);
        return 0;
    }
    exchange_stream(x, status, "application/json", result->size);
    capacity_count_unread(call->tenant, (int64_t)result->size);
    const int sent = exchange_write(x, result->data, result->size, err);
    capacity_count_unread(call->tenant, -(int64_t)result->size);
    return sent;
}

static int answer_pending(struct exchange *x, struct run *run)
{
    json_object *description = run_describe(run);

    exchange_set_header(x, "Location", json_get_text(description, "url"));
    exchange_set_header(x, "Retry-After", "1");
    exchange_reply_json(x, 202, description);
    return 0;
}

static int fail_gone(struct run *run, struct error *err)
{
    run_abandon(run);
    return fail(err, ERROR_CLIENT_GONE, "the client has gone");
}

static int answer_when_done(const struct http_call *call, struct run *run, struct error *err)
{
    struct exchange *x = call->x;
    const int gone = exchange_gone(x);

    if (run_wait(run, RUN_IN(RUN_AWAITING_APPROVAL), gone, NO_DEADLINE) == RUN_FINISHED)
        return answer_result(call, run, err);
    if (fd_wait(gone, POLLIN, clock_now()) == 0)
        return fail_gone(run, err);
    return run_keep(run) ? answer_pending(x, run) : answer_result(call, run, err);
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
    run_abandon(run);
    return status;
}

static int submit(struct http_call *call, const char *tool, struct error *err)
{
    const char *key = exchange_header(call->x, "Idempotency-Key");
    bool replayed;

    if (key && (!*key || strlen(key) > IDEMPOTENCY_KEY_MAX))
        return fail(err, ERROR_BAD_REQUEST, "an Idempotency-Key has 1 to %d bytes",
                    IDEMPOTENCY_KEY_MAX);
    SCOPED_RUN_REQUEST struct run_request *run_request =
        run_request_read(call, tool ? REQUEST_TOOL : REQUEST_RUN, tool, err);
    if (!run_request)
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
    return submit(call, NULL, err);
}

int route_call_tool(struct http_call *call, struct error *err)
{
    return submit(call, call->parameters[0], err);
}

int route_list_runs(struct http_call *call, struct error *err)
{
    json_object *answer = json_new_object();

    (void)err;
    json_set(answer, "runs", runs_list(call->tenant, LISTED_MAX));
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

int route_cancel_run(struct http_call *call, struct error *err)
{
    SCOPED_RUN struct run *run = run_find(call->tenant, call->parameters[0], err);

    if (!run)
        return -1;
    run_cancel(run);
    run_wait(run, 0, exchange_gone(call->x), clock_now() + CANCEL_WAIT);
    exchange_reply_json(call->x, 200, run_describe(run));
    return 0;
}

int route_delete_run(struct http_call *call, struct error *err)
{
    SCOPED_RUN struct run *run = run_find(call->tenant, call->parameters[0], err);

    if (!run)
        return -1;
    run_delete(run);
    run_wait(run, 0, exchange_gone(call->x), clock_now() + CANCEL_WAIT);
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
