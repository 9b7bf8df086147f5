#include "vmm/server/api/native/run_worker.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/capacity.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"
#include "vmm/server/node.h"
#include "vmm/server/pacing.h"
#include "vmm/server/sandboxes.h"
#include "vmm/server/usage.h"

struct run_worker {
    struct run *run;
    struct run_request *run_request;
    struct reservation *reservation; /* a command in a sandbox has none */
    struct account *account;
    bool holds_connection; /* see reserve_for_command() */
    struct sandbox_result result;
    struct run_observer observer; /* may be all zeros */
};

static const struct metric runs_total = {"mayfly_runs_total", "Finished runs, by status."};
static const struct metric start_seconds = {
    "mayfly_run_start_seconds",
    "From a request to its command's start, by where the VM came from."};
static const struct metric run_seconds = {"mayfly_run_seconds", "From a request to its result."};

static atomic_size_t count;

size_t runs_busy(void)
{
    return count;
}

static void unreserve(struct run_worker *worker)
{
    /* It still has its reservation only if it never ran. */
    if (worker->reservation)
        capacity_refund(worker->reservation);
    capacity_leave(&worker->reservation);
    if (worker->holds_connection)
        share_charge(worker->account, RESOURCE_CONNECTIONS, -1);
}

void run_worker_free(struct run_worker **freed)
{
    SCOPED_FREE struct run_worker *worker = TAKE(*freed);

    if (!worker)
        return;
    struct sandbox_request *request = &worker->run_request->request;
    unreserve(worker);
    sandbox_result_free(&worker->result);
    fd_close(&request->io.outputs[0]);
    fd_close(&request->io.outputs[1]);
    run_request_free(&worker->run_request);
    run_release(&worker->run);
    count--;
}

/* A command in a sandbox needs no VM. But it has a thread and descriptors, which can outlast its
 * request, so it is charged as a connection. */
static int reserve_for_command(struct run_worker *worker, struct error *err)
{
    if (worker->run_request->request.stored.is_repeat)
        return 0;
    if (capacity_usage().draining)
        return fail(err, ERROR_DRAINING, "the server is shutting down, and takes no new work");
    if (share_take(worker->account, RESOURCE_AUDIT, 0, err) < 0 ||
        share_take(worker->account, RESOURCE_CONNECTIONS, 1, err) < 0)
        return -1;
    worker->holds_connection = true;
    return 0;
}

static int reserve(struct run_worker *worker, struct error *err)
{
    const struct run_request *run_request = worker->run_request;
    const struct sandbox_request *request = &run_request->request;
    const uint64_t memory = request->dry_run ? 0 : front_request_memory(request);

    if (run_request->kind == REQUEST_EXEC)
        return reserve_for_command(worker, err);
    worker->reservation = request->stored.is_repeat
                              ? capacity_readmit(run_request->tenant, memory)
                              : capacity_enter(run_request->tenant, memory, err);
    if (worker->reservation && run_request->async)
        capacity_promise(worker->reservation);
    return worker->reservation ? 0 : -1;
}

struct run_worker *run_worker_new(struct run *run, struct run_request **run_request, int outputs[2],
                                  struct error *err)
{
    struct sandbox_request *request = &(*run_request)->request;
    SCOPED_RUN_WORKER struct run_worker *worker = memory_new(1, sizeof(*worker));

    count++;
    run->holders++;
    worker->run = run;
    worker->run_request = TAKE(*run_request);
    worker->account = account_of(worker->run_request->tenant);
    for (size_t i = 0; outputs && i < ARRAY_LEN(request->io.outputs); i++)
        request->io.outputs[i] = fd_take(&outputs[i]);
    request->io.tail = &run->tail;
    request->cancelled_by = &run->cancelled_by;
    request->stored.is_stored = !worker->run_request->stream;
    sandbox_result_init(&worker->result);
    memcpy(worker->result.id, run->record.id, sizeof(worker->result.id));
    return reserve(worker, err) < 0 ? NULL : TAKE(worker);
}

/* A tool's own failures all have the status 422, so that a workflow stops on any of them. A run
 * that the host failed to start or to record is not one of those. */
static unsigned status_of(const struct sandbox_result *result)
{
    const bool has_failed = result->status == STATUS_ERROR || result->status == STATUS_CANCELLED;

    if (result->status == STATUS_DENIED)
        return 403;
    if (has_failed && !result->may_have_run)
        return result->error.code == ERROR_SESSION_ENDED ? 404 : front_status(&result->error);
    if (!result->is_call || sandbox_result_is_ok(result))
        return 200;
    return result->is_unrecorded ? 500 : 422;
}

static void log_run(const struct run *run, const struct sandbox_result *result)
{
    const char *status = sandbox_status_name(result->status);
    json_object *details = json_new_object();
    char labels[64];

    snprintf(labels, sizeof(labels), "status=\"%s\"", status);
    metrics_count_for(&runs_total, run->tenant, labels);
    metrics_observe(&run_seconds, "", clock_now() - result->requested_at);
    if (result->process.started_at && !strcmp(result->id, run->record.id)) {
        snprintf(labels, sizeof(labels), "start=\"%s\"", result->start);
        metrics_observe(&start_seconds, labels, result->process.started_at - result->requested_at);
    }
    json_set_text(details, "id", run->record.id);
    json_set_text(details, "key", run->tenant->name);
    json_set_text(details, "status", status);
    if (sandbox_result_has_error(result))
        json_set_text(details, "error", error_code_name(result->error.code));
    if (result->cancelled_by)
        json_set(details, "by", json_copy(result->cancelled_by));
    log_event("run", details);
}

/* `files` may be NULL. */
static void publish(struct run *run, const struct sandbox_result *result,
                    const struct output_files *files)
{
    SCOPED_JSON json_object *document = sandbox_result_json(result);
    SCOPED_BUFFER struct buffer text = {0};
    const unsigned status = status_of(result);
    size_t size;

    if (files && files->contents)
        output_files_attach(files, document);
    /* The result of a command in a sandbox has that sandbox's id. */
    if (strcmp(result->id, run->record.id) != 0)
        json_set_text(document, "run", run->record.id);
    const char *written = json_format(document, false, &size);
    buffer_append(&text, written, size);
    buffer_append(&text, "\n", 1);
    log_run(run, result);
    /* If the server is why nothing ran, a retry with the same idempotency key must be able to. */
    run_finish(run, status, &text, !result->may_have_run && (status == 429 || status >= 500));
}

void run_fail(struct run *run, const struct error *err, bool may_have_run)
{
    SCOPED_RESULT struct sandbox_result result;

    sandbox_result_init(&result);
    memcpy(result.id, run->record.id, sizeof(result.id));
    result.is_call = *run->record.tool;
    result.may_have_run = may_have_run;
    sandbox_result_fail(&result, STATUS_ERROR, err);
    publish(run, &result, NULL);
}

/* Releases the reservation before publishing the result, so that a client's next request is never
 * refused because of its last one. */
static void report(struct run_worker *worker)
{
    const struct sandbox_result *result = &worker->result;

    if (worker->reservation && (status_of(result) == 429 || status_of(result) == 503))
        capacity_refund(worker->reservation);
    if (worker->reservation)
        usage_end(result->id, result->totals);
    capacity_leave(&worker->reservation);
    /* A pull that the server's stop has cut short is left for the next server. */
    if (result->error.code != ERROR_INTERRUPTED || !run_suspend(worker->run, true))
        publish(worker->run, result, &worker->run_request->output_files);
}

/* A call that awaits approval is answered with 202, so it must be stored by then. */
static int store_for_approval(struct run_worker *worker, struct error *err)
{
    struct run *run = worker->run;
    struct run_record record = run_read(run);
    struct run_store *store = run_store_of(run->tenant);

    if (run->store)
        return run_store_state(run, RUN_AWAITING_APPROVAL, err);
    record.state = RUN_AWAITING_APPROVAL;
    if (run_store_begin(store, err) < 0 ||
        run_store_end(store, run_store_add(store, &record, NULL, worker->run_request, err), err) <
            0)
        return -1;
    HOLD(&runs_mutex);
    run->store = store;
    run->record.number = record.number;
    return 0;
}

/* These two return false if the run is left for the next server. */

static bool await_approval(struct run_worker *worker, struct sandbox *sandbox)
{
    struct error err;

    if (!worker->run_request->stream && store_for_approval(worker, &err) < 0) {
        sandbox_refuse(sandbox, &err);
        return true;
    }
    capacity_promise(worker->reservation);
    capacity_await_approval(worker->reservation);
    run_advance(worker->run, RUN_AWAITING_APPROVAL);
    sandbox_await_answer(sandbox);
    return !run_suspend(worker->run, false);
}

static bool await_turn(struct run_worker *worker, struct sandbox *sandbox,
                       struct supervisor_handle *supervisor)
{
    struct run *run = worker->run;
    struct error err;

    run_advance(run, RUN_QUEUED);
    if (worker->reservation)
        front_provide_vm(sandbox, worker->reservation, run->cancel, supervisor);
    if (run_suspend(run, true))
        return false;
    if ((run->store && run_store_state(run, RUN_RUNNING, &err) < 0) ||
        (fd_wait(run->cancel, POLLIN, clock_now()) == 0 && fail_interrupted(&err) < 0))
        sandbox_refuse(sandbox, &err);
    return true;
}

static void run_sandbox(struct run_worker *worker)
{
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_SANDBOX struct sandbox *sandbox =
        sandbox_new(&worker->run_request->request, &supervisor, &worker->result);
    bool reported = false;

    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (worker->observer.notify)
            worker->observer.notify(worker->observer.context, stage, &worker->result);
        if ((stage == SANDBOX_AWAITING_APPROVAL && !await_approval(worker, sandbox)) ||
            (stage == SANDBOX_ADMITTED && !await_turn(worker, sandbox, &supervisor)))
            return;
        if (stage == SANDBOX_STARTED && worker->reservation)
            capacity_end_turn(worker->reservation);
        if (stage == SANDBOX_STARTED)
            run_advance(worker->run, RUN_RUNNING);
        if (stage == SANDBOX_RECORDED) {
            report(worker);
            reported = true;
        }
    }
    if (!reported)
        report(worker);
}

static int open_target(struct run_request *run_request, struct session *session, struct error *err)
{
    if (run_request->kind != REQUEST_EXEC)
        return 0;
    if (sandboxes_open(session, run_request->tenant, run_request->target, err) < 0 ||
        sandboxes_wake_for(run_request->request.peer, run_request->request.cancel, session, err) <
            0)
        return -1;
    run_request->request.within = &session->entry;
    return 0;
}

static void *worker_main(void *argument)
{
    SCOPED_RUN_WORKER struct run_worker *worker = argument;
    SCOPED_SESSION struct session session = SESSION_NONE;
    struct sandbox_request *request = &worker->run_request->request;
    struct error err;

    share_pay_for_audit(worker->account, false);
    request->cancel = worker->run->cancel;
    if (open_target(worker->run_request, &session, &err) < 0)
        run_fail(worker->run, &err, false);
    else
        run_sandbox(worker);
    /* A child that another thread is starting may hold copies of these for a moment. */
    for (size_t i = 0; i < ARRAY_LEN(request->io.outputs); i++) {
        if (request->io.outputs[i] >= 0)
            shutdown(request->io.outputs[i], SHUT_WR);
    }
    pacing_charge(worker->account);
    return NULL;
}

static int share_cancel(struct run *run, int cancel, struct error *err)
{
    run->cancel = fcntl(cancel, F_DUPFD_CLOEXEC, 0);
    return run->cancel < 0 ? fail_errno(err, "cannot start the run") : 0;
}

void run_here(struct tenant *tenant, const struct sandbox_request *request,
              struct sandbox_result *result, struct run_observer observer)
{
    struct run_request asked = {.kind = request->within ? REQUEST_EXEC : REQUEST_RUN,
                                .tenant = tenant,
                                .request = *request,
                                .stream = true};
    struct run_record record = {.created = calendar_now()};
    struct error err;

    memcpy(record.id, result->id, sizeof(record.id));
    snprintf(record.tool, sizeof(record.tool), "%s", request->tool ?: "");
    SCOPED_RUN struct run *run = run_new(&record, tenant, NULL);
    struct run_worker worker = {.run = run,
                                .run_request = &asked,
                                .account = account_of(tenant),
                                .result = *result,
                                .observer = observer};
    run->tail.copy = request->io.tail;
    asked.request.io.tail = &run->tail;
    asked.request.cancelled_by = &run->cancelled_by;
    share_pay_for_audit(worker.account, false);
    if (node_check_task(request, &err) < 0 || share_cancel(run, request->cancel, &err) < 0 ||
        reserve(&worker, &err) < 0 || run_make_live(run, &err) < 0)
        sandbox_result_fail(&worker.result, STATUS_ERROR, &err);
    else
        run_sandbox(&worker);
    unreserve(&worker);
    *result = worker.result;
}

void run_worker_start(struct run_worker **worker)
{
    struct error err;

    if (thread_start(worker_main, *worker, &err) == 0) {
        *worker = NULL;
        return;
    }
    run_fail((*worker)->run, &err, false);
    run_worker_free(worker);
}
