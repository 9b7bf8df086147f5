#include "vmm/server/api/native/run_worker.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/native/webhook.h"
#include "vmm/server/capacity.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"
#include "vmm/server/node.h"
#include "vmm/supervisor/supervisor.h"

struct work {
    struct order *order;
    struct ticket *ticket;
    struct sandbox_result result;
    struct run *run;
    bool reported;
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

void work_free(struct work **freed)
{
    SCOPED_FREE struct work *work = TAKE(*freed);

    if (!work)
        return;
    struct sandbox_request *request = &work->order->request;
    capacity_leave(&work->ticket);
    sandbox_result_free(&work->result);
    fd_close(&request->io.outputs[0]);
    fd_close(&request->io.outputs[1]);
    fd_close(&request->cancel);
    order_free(&work->order);
    count--;
}

struct work *work_new(struct order **order, int outputs[2], char *id, struct error *err)
{
    struct sandbox_request *request = &(*order)->request;
    SCOPED_WORK struct work *work = calloc(1, sizeof(*work));

    if (!work) {
        (void)fail_memory(err);
        return NULL;
    }
    count++;
    work->order = TAKE(*order);
    for (size_t i = 0; outputs && i < ARRAY_LEN(request->io.outputs); i++)
        request->io.outputs[i] = fd_take(&outputs[i]);
    sandbox_result_init(&work->result);
    node_tag(work->result.id);
    memcpy(id, work->result.id, sizeof(work->result.id));
    work->ticket = capacity_enter(work->order->tenant,
                                  request->dry_run ? 0 : front_request_memory(request), err);
    return work->ticket ? TAKE(work) : NULL;
}

/* A tool's failures are all one status, at which a workflow stops. */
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

static void record(const struct work *work, json_object *document)
{
    const struct sandbox_result *result = &work->result;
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
    json_set_text(details, "key", work->order->tenant->name);
    json_set_text(details, "status", status);
    if (sandbox_result_has_error(result))
        json_set_text(details, "error", result->error.code);
    log_event("run", details);
}

/* The ticket goes first, so that a client's next request never meets its last one's. */
static void report(void *context)
{
    struct work *work = context;
    SCOPED_JSON json_object *document = sandbox_result_json(&work->result);
    SCOPED_BUFFER struct buffer text = {0};
    struct error err;
    size_t size;

    work->reported = true;
    parcel_attach(&work->order->parcel, document);
    const char *written = json_format(document, false, &size);
    if (buffer_append(&text, written, size, &err) < 0 || buffer_append(&text, "\n", 1, &err) < 0)
        buffer_free(&text);
    capacity_leave(&work->ticket);
    record(work, document);
    if (work->order->webhook && run_is_promised(work->run))
        webhook_send(work->order->tenant, work->order->webhook, work->result.id, written, size);
    run_finish(work->run, status_of(&work->result), &text);
}

static void on_approval(void *context, const char *id)
{
    struct work *work = context;

    (void)id;
    capacity_park(work->ticket);
    run_advance(work->run, RUN_AWAITING_APPROVAL);
}

static int before_vm(void *context, struct error *err)
{
    struct work *work = context;

    run_advance(work->run, RUN_QUEUED);
    return capacity_await(work->ticket, work->order->request.cancel, err);
}

static void on_start(void *context)
{
    run_advance(((struct work *)context)->run, RUN_RUNNING);
}

static void *perform(void *argument)
{
    SCOPED_WORK struct work *work = argument;
    const struct sandbox_request *request = &work->order->request;

    sandbox_run(request, &work->result);
    if (!work->reported)
        report(work);
    /* A child that another thread is starting may hold copies of these for a moment. */
    for (size_t i = 0; i < ARRAY_LEN(request->io.outputs); i++) {
        if (request->io.outputs[i] >= 0)
            shutdown(request->io.outputs[i], SHUT_WR);
    }
    run_release(&work->run);
    return NULL;
}

int work_start(struct work **work, struct run *run, int cancel, struct error *err)
{
    struct sandbox_request *request = &(*work)->order->request;

    (*work)->run = run;
    request->cancel = cancel;
    request->on_approval = on_approval;
    request->before_vm = before_vm;
    request->on_start = on_start;
    request->on_result = report;
    request->context = *work;
    if (thread_start(perform, *work, err) < 0) {
        request->cancel = -1;
        return -1;
    }
    *work = NULL;
    return 0;
}
