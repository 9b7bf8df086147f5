#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/api/native/run_worker.h"

#define TOOL_NAME_KEPT 128

void run_free_unused(struct run *run)
{
    if (run->holders > 0)
        return;
    if (run->dropped || !run->store)
        buffer_free(&run->result);
    if (run->store)
        return;
    fd_close(&run->cancel);
    free(run->idempotency_key);
    free(run->tool);
    free(run);
}

void run_release(struct run **released)
{
    struct run *run = TAKE(*released);

    if (!run)
        return;
    HOLD(&runs_mutex);
    run->holders--;
    run_free_unused(run);
}

struct run *run_hold(struct run *run, struct error *err)
{
    if (run->dropped && run->state == RUN_FINISHED) {
        error_set(err, ERROR_RESULT_DROPPED,
                  "the run has finished, but its result was deleted, or made way for later ones");
        return NULL;
    }
    run->holders++;
    return run;
}

static struct run *replay(struct run *run, const struct run_request *run_request, struct error *err)
{
    if (strcmp(run->fingerprint.hex, run_request->fingerprint.hex) != 0) {
        error_set(err, ERROR_CONFLICT, "this Idempotency-Key was used for a different request");
        return NULL;
    }
    return run_hold(run, err);
}

static int prepare(struct run *run, const struct run_request *run_request,
                   const char *idempotency_key, struct error *err)
{
    const char *tool = run_request->request.tool;

    *run = (struct run){.idempotency_key = text_copy(idempotency_key),
                        .fingerprint = run_request->fingerprint,
                        .tool = tool ? text_copy_n(tool, TOOL_NAME_KEPT) : NULL,
                        .created = calendar_now(),
                        .kept = idempotency_key || run_request->async,
                        .cancel = eventfd(0, EFD_CLOEXEC)};
    TAILQ_INIT(&run->watchers);
    return run->cancel < 0 ? fail_errno(err, "cannot start the run") : 0;
}

/* The lock is held throughout, so that two requests with one idempotency key start one run. */
struct run *run_start(struct run_request **run_request, const char *idempotency_key, int outputs[2],
                      bool *replayed, struct error *err)
{
    SCOPED_RUN_WORKER struct run_worker *worker = NULL;
    HOLD(&runs_mutex);
    struct tenant *tenant = (*run_request)->tenant;
    struct run *run = idempotency_key ? run_store_find_replay(tenant, idempotency_key) : NULL;

    *replayed = run != NULL;
    if (run)
        return replay(run, *run_request, err);
    run = memory_new(1, sizeof(*run));
    if (prepare(run, *run_request, idempotency_key, err) == 0 &&
        (worker = run_worker_new(run_request, outputs, run->id, err)) &&
        run_store_add(tenant, run, err) == 0) {
        if (run_worker_start(&worker, run, run->cancel, err) == 0) {
            run->holders = 2;
            return run;
        }
        run->kept = false;
        run_store_finish(run);
    }
    run_free_unused(run);
    return NULL;
}

static void wake_watchers(const struct run *run)
{
    for (const struct watcher *each = TAILQ_FIRST(&run->watchers); each;
         each = TAILQ_NEXT(each, link)) {
        if (each->states & RUN_IN(run->state))
            eventfd_write(each->wake, 1);
    }
}

void run_advance(struct run *run, enum run_state state)
{
    HOLD(&runs_mutex);

    run->state = state;
    run->committed = true;
    wake_watchers(run);
}

void run_finish(struct run *run, unsigned status, struct buffer *result)
{
    HOLD(&runs_mutex);

    run->status = status;
    run->result = *result;
    *result = (struct buffer){0};
    /* Nothing ran, so a retry with the same idempotency key must be able to start a run. */
    if (status == 429)
        run_store_free_idempotency_key(run);
    run_store_finish(run);
    run->cancel = -1;
    wake_watchers(run);
}

enum run_state run_wait(struct run *run, unsigned states, int gone, int64_t deadline)
{
    HOLD(&runs_mutex);
    struct watcher watcher = {.states = states | RUN_IN(RUN_FINISHED)};

    if (watcher.states & RUN_IN(run->state) || deadline <= clock_now())
        return run->state;
    watcher.wake = eventfd(0, EFD_CLOEXEC);
    if (watcher.wake < 0)
        return run->state;
    struct pollfd waits[] = {{watcher.wake, POLLIN, 0}, {gone, POLLIN, 0}};
    TAILQ_INSERT_HEAD(&run->watchers, &watcher, link);
    pthread_mutex_unlock(&runs_mutex);
    TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)));
    pthread_mutex_lock(&runs_mutex);
    TAILQ_REMOVE(&run->watchers, &watcher, link);
    fd_close(&watcher.wake);
    return run->state;
}

bool run_is_committed(struct run *run)
{
    HOLD(&runs_mutex);

    return run->committed;
}

bool run_commit(struct run *run)
{
    HOLD(&runs_mutex);

    return run->committed |= run->state != RUN_FINISHED;
}

json_object *run_describe_locked(const struct run *run)
{
    static const char *const names[] = {[RUN_ACCEPTED] = "queued",
                                        [RUN_AWAITING_APPROVAL] = "awaiting_approval",
                                        [RUN_QUEUED] = "queued",
                                        [RUN_RUNNING] = "running",
                                        [RUN_FINISHED] = "finished"};
    json_object *description = json_new_object();

    json_set_text(description, "id", run->id);
    json_set_text(description, "state", names[run->state]);
    json_set_path(description, "url", "/v1/runs", run->id);
    json_set_text(description, "created", calendar_format(run->created).text);
    json_set_text(description, "tool", run->tool);
    return description;
}

json_object *run_describe(struct run *run)
{
    HOLD(&runs_mutex);

    return run_describe_locked(run);
}

const struct buffer *run_result(struct run *run, unsigned *status)
{
    HOLD(&runs_mutex);

    *status = run->status;
    return &run->result;
}

bool run_keep(struct run *run)
{
    HOLD(&runs_mutex);

    run->kept = run->store != NULL;
    return run->kept;
}

static void cancel_locked(const struct run *run)
{
    if (run->cancel >= 0)
        eventfd_write(run->cancel, 1);
}

void run_cancel(struct run *run)
{
    HOLD(&runs_mutex);

    cancel_locked(run);
}

void run_abandon(struct run *run)
{
    HOLD(&runs_mutex);

    if (!run->kept)
        cancel_locked(run);
}

void run_delete(struct run *run)
{
    HOLD(&runs_mutex);

    cancel_locked(run);
    run_store_drop_result(run);
}
