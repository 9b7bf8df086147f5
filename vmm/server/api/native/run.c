/* What clients do with runs: start, find, follow and cancel them. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/api/native/run_worker.h"
#include "vmm/server/node.h"
#include "vmm/server/origin.h"

/* How often the store is read, for a run that another server is working on. */
#define POLL_INTERVAL (200 * MILLISECOND)
#define MEMORY_PART_SIZE (256 * KIB)

/* Returns the live run that a record stands for, or else a view of the record. */
static struct run *open_stored(const struct run_record *record, struct tenant *tenant,
                               struct run_store *store, struct error *err)
{
    if (record->state == RUN_FINISHED && record->dropped) {
        (void)fail_result_dropped(err);
        return NULL;
    }
    if (record->state == RUN_FINISHED)
        return run_new(record, tenant, store);
    store->due_at = 0;
    return run_find_live(record->id) ?: run_new(record, tenant, store);
}

static struct run *replay(const struct run_record *record, const struct run_request *run_request,
                          struct run_store *store, struct error *err)
{
    if (!strcmp(record->fingerprint, run_request->fingerprint.hex))
        return open_stored(record, run_request->tenant, store, err);
    error_set(err, ERROR_CONFLICT, "this Idempotency-Key was %s",
              *record->fingerprint ? "used for a different request"
                                   : "cancelled before it was used");
    return NULL;
}

static struct run *make_run(const struct run_request *run_request, struct run_store *store)
{
    struct run_record record = {.created = calendar_now()};

    random_hex(record.id, 2 * SANDBOX_ID_BYTES);
    node_tag(record.id);
    snprintf(record.tool, sizeof(record.tool), "%s", run_request->request.tool ?: "");
    memcpy(record.fingerprint, run_request->fingerprint.hex, sizeof(record.fingerprint));
    struct run *run = run_new(&record, run_request->tenant, store);
    run->kept = store;
    return run;
}

/* It is all one transaction, so that two requests with one idempotency key start one run. */
struct run *run_start(struct run_request **run_request, const char *idempotency_key, int outputs[2],
                      bool *replayed, struct error *err)
{
    const struct run_request *asked = *run_request;
    struct run_store *store = idempotency_key || asked->async ? run_store_of(asked->tenant) : NULL;
    SCOPED_RUN struct run *run = make_run(asked, store);
    SCOPED_RUN_WORKER struct run_worker *worker = NULL;
    struct run_record earlier;

    if (store && run_store_begin(store, err) < 0)
        return NULL;
    int status =
        store && idempotency_key ? run_store_find_replay(store, idempotency_key, &earlier, err) : 0;
    *replayed = status > 0;
    if (*replayed)
        return run_store_end(store, 0, err) < 0 ? NULL : replay(&earlier, asked, store, err);
    if (status == 0 &&
        (!(worker = run_worker_new(run, run_request, outputs, err)) ||
         (store && run_store_add(store, &run->record, idempotency_key, asked, err) < 0) ||
         run_make_live(run, err) < 0))
        status = -1;
    if ((store ? run_store_end(store, status, err) : status) < 0) {
        run_retire(run);
        return NULL;
    }
    run_worker_start(&worker);
    return TAKE(run);
}

struct run *run_find(struct tenant *tenant, const char *id, struct error *err)
{
    SCOPED_RUN struct run *live = run_find_live(id);
    struct run_store *store = run_store_of(tenant);
    struct run_record record;

    if (live && (tenant->admin || !strcmp(live->tenant->id, tenant->id)))
        return TAKE(live);
    int found = run_store_find(store, id, &record, err);
    for (struct run_store *each = run_stores_first(); tenant->admin && each && found == 0;
         each = each->next)
        found = run_store_find(store = each, id, &record, err);
    if (found == 0)
        error_set(err, ERROR_NOT_FOUND, "this key has no such run: it may have expired");
    return found > 0 ? open_stored(&record, tenant, store, err) : NULL;
}

struct tenant *run_find_owner(const char *id)
{
    SCOPED_RUN struct run *run = run_find_live(id);

    return run ? tenant_hold(run->tenant) : NULL;
}

struct run_record run_read(struct run *run)
{
    HOLD(&runs_mutex);

    return run->record;
}

/* No other thread has a view, so this needs no lock. */
static enum run_state poll_store(struct run *view, unsigned states, int gone, int64_t deadline)
{
    struct error ignored;

    while (!(states & RUN_IN(view->record.state)) && !runs_are_suspended() &&
           clock_now() < deadline &&
           fd_wait(gone, POLLIN, MIN(deadline, clock_now() + POLL_INTERVAL)) < 0 &&
           run_store_find(view->store, view->record.id, &view->record, &ignored) > 0)
        continue;
    return view->record.state;
}

enum run_state run_wait(struct run *run, unsigned states, int gone, int64_t deadline)
{
    struct watcher watcher = {.states = states | RUN_IN(RUN_FINISHED)};

    if (run->cancel < 0)
        return poll_store(run, watcher.states, gone, deadline);
    HOLD(&runs_mutex);
    if (watcher.states & RUN_IN(run->record.state) || run->suspended || deadline <= clock_now() ||
        (watcher.wake = eventfd(0, EFD_CLOEXEC)) < 0)
        return run->record.state;
    struct pollfd waits[] = {{watcher.wake, POLLIN, 0}, {gone, POLLIN, 0}};
    TAILQ_INSERT_HEAD(&run->watchers, &watcher, link);
    pthread_mutex_unlock(&runs_mutex);
    TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)));
    pthread_mutex_lock(&runs_mutex);
    TAILQ_REMOVE(&run->watchers, &watcher, link);
    fd_close(&watcher.wake);
    return run->record.state;
}

bool run_commit(struct run *run)
{
    HOLD(&runs_mutex);

    return run->record.committed |= !run->closing && run->record.state != RUN_FINISHED;
}

static char *url_of(const char *id, const struct exchange *x)
{
    SCOPED_FREE char *origin = origin_of(x);

    return text_format("%s/v1/runs/%s", origin, id);
}

json_object *run_describe(const struct run_record *record, const struct exchange *x)
{
    static const char *const names[] = {[RUN_ACCEPTED] = "queued",
                                        [RUN_AWAITING_APPROVAL] = "awaiting_approval",
                                        [RUN_QUEUED] = "queued",
                                        [RUN_RUNNING] = "running",
                                        [RUN_FINISHED] = "finished"};
    SCOPED_FREE char *url = url_of(record->id, x);
    json_object *description = json_new_object();

    json_set_text(description, "id", record->id);
    json_set_text(description, "state", names[record->state]);
    json_set_text(description, "url", url);
    json_set_text(description, "created", calendar_format(record->created).text);
    json_set_text(description, "tool", *record->tool ? record->tool : NULL);
    return description;
}

int run_read_result(struct run *run, size_t done, struct buffer *part, struct error *err)
{
    if (!run->result.data)
        return run_store_read_result(run->store, run->record.number, done, part, err);
    buffer_append(part, run->result.data + done, MIN(run->result.size - done, MEMORY_PART_SIZE));
    return 0;
}

void run_describe_output(struct run *run, json_object *object)
{
    output_tail_describe(&run->tail, object);
}

void run_keep(struct run *run)
{
    HOLD(&runs_mutex);

    run->kept = true;
}

/* The worker is told first, so that a store that fails cannot keep the command running. */
int run_cancel(struct run *run, const struct http_call *call, bool drop, struct error *err)
{
    SCOPED_JSON json_object *by = front_describe_caller(call);

    run_interrupt(run, by);
    const int64_t number = run_read(run).number;
    return number ? run_store_cancel(run->store, number, by, drop, err) : 0;
}

void run_abandon(struct run *run, const struct http_call *call)
{
    SCOPED_JSON json_object *by = front_describe_caller(call);

    pthread_mutex_lock(&runs_mutex);
    const bool kept = run->kept;
    pthread_mutex_unlock(&runs_mutex);
    json_set_flag(by, "hung_up", true);
    if (!kept)
        run_interrupt(run, by);
}
