#include "vmm/server/api/native/run_worker.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/native/webhook.h"
#include "vmm/server/capacity.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"
#include "vmm/server/node.h"

struct run_worker {
    struct run_request *run_request;
    struct reservation *reservation;
    struct sandbox_result result;
    struct run *run;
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

void run_worker_free(struct run_worker **freed)
{
    SCOPED_FREE struct run_worker *worker = TAKE(*freed);

    if (!worker)
        return;
    struct sandbox_request *request = &worker->run_request->request;
    capacity_leave(&worker->reservation);
    sandbox_result_free(&worker->result);
    fd_close(&request->io.outputs[0]);
    fd_close(&request->io.outputs[1]);
    fd_close(&request->cancel);
    run_request_free(&worker->run_request);
    count--;
}

struct run_worker *run_worker_new(struct run_request **run_request, int outputs[2], char *id,
                                  struct error *err)
{
    struct sandbox_request *request = &(*run_request)->request;
    SCOPED_RUN_WORKER struct run_worker *worker = memory_new(1, sizeof(*worker));

    count++;
    worker->run_request = TAKE(*run_request);
    for (size_t i = 0; outputs && i < ARRAY_LEN(request->io.outputs); i++)
        request->io.outputs[i] = fd_take(&outputs[i]);
    sandbox_result_init(&worker->result);
    node_tag(worker->result.id);
    memcpy(id, worker->result.id, sizeof(worker->result.id));
    worker->reservation = capacity_enter(worker->run_request->tenant,
                                         request->dry_run ? 0 : front_request_memory(request), err);
    return worker->reservation ? TAKE(worker) : NULL;
}

/* A tool's own failures all have the status 422, so that a workflow stops on any of them. */
static unsigned status_of(const struct sandbox_result *result)
{
    if (result->status == STATUS_DENIED)
        return 403;
    if (result->status == STATUS_ERROR && !result->process.started_at) {
        const unsigned status = front_status(&result->error);
        if (!result->is_call || status == 400 || status == 413 || status == 429)
            return status;
    }
    return result->is_call && !sandbox_result_is_ok(result) ? 422 : 200;
}

static void log_run(const struct run_worker *worker, json_object *document)
{
    const struct sandbox_result *result = &worker->result;
    const char *status = json_get_text(document, "status");
    json_object *details = json_new_object();
    char labels[64];

    snprintf(labels, sizeof(labels), "status=\"%s\"", status);
    metrics_count(&runs_total, labels);
    metrics_observe(&run_seconds, "", clock_now() - result->requested_at);
    if (result->process.started_at) {
        snprintf(labels, sizeof(labels), "start=\"%s\"", result->start);
        metrics_observe(&start_seconds, labels, result->process.started_at - result->requested_at);
    }
    json_set_text(details, "id", result->id);
    json_set_text(details, "key", worker->run_request->tenant->name);
    json_set_text(details, "status", status);
    if (sandbox_result_has_error(result))
        json_set_text(details, "error", error_code_name(result->error.code));
    log_event("run", details);
}

/* Releases the reservation before publishing the result, so that a client's next request is never
 * refused because of its last one. */
static void report(struct run_worker *worker)
{
    SCOPED_JSON json_object *document = sandbox_result_json(&worker->result);
    SCOPED_BUFFER struct buffer text = {0};
    size_t size;

    output_files_attach(&worker->run_request->output_files, document);
    const char *written = json_format(document, false, &size);
    buffer_append(&text, written, size);
    buffer_append(&text, "\n", 1);
    capacity_leave(&worker->reservation);
    log_run(worker, document);
    if (worker->run_request->webhook && run_is_committed(worker->run))
        webhook_send(worker->run_request->tenant, worker->run_request->webhook, worker->result.id,
                     written, size);
    run_finish(worker->run, status_of(&worker->result), &text);
}

static void run_sandbox(struct run_worker *worker)
{
    const struct sandbox_request *request = &worker->run_request->request;
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, &supervisor, &worker->result);
    bool reported = false;

    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage == SANDBOX_AWAITING_APPROVAL) {
            capacity_await_approval(worker->reservation);
            run_advance(worker->run, RUN_AWAITING_APPROVAL);
        } else if (stage == SANDBOX_ADMITTED) {
            run_advance(worker->run, RUN_QUEUED);
            front_provide_vm(sandbox, worker->reservation, request->cancel, &supervisor);
        } else if (stage == SANDBOX_STARTED) {
            run_advance(worker->run, RUN_RUNNING);
        } else if (stage == SANDBOX_RECORDED) {
            report(worker);
            reported = true;
        }
    }
    if (!reported)
        report(worker);
}

static void *worker_main(void *argument)
{
    SCOPED_RUN_WORKER struct run_worker *worker = argument;
    const struct sandbox_request *request = &worker->run_request->request;

    run_sandbox(worker);
    /* A child that another thread is starting may hold copies of these for a moment. */
    for (size_t i = 0; i < ARRAY_LEN(request->io.outputs); i++) {
        if (request->io.outputs[i] >= 0)
            shutdown(request->io.outputs[i], SHUT_WR);
    }
    run_release(&worker->run);
    return NULL;
}

int run_worker_start(struct run_worker **worker, struct run *run, int cancel, struct error *err)
{
    struct sandbox_request *request = &(*worker)->run_request->request;

    (*worker)->run = run;
    request->cancel = cancel;
    if (thread_start(worker_main, *worker, err) < 0) {
        request->cancel = -1;
        return -1;
    }
    *worker = NULL;
    return 0;
}
