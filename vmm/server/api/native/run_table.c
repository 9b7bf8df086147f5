/* The table of live runs, and what their workers do to it. run_state.h declares it. */
#include <poll.h>
#include <search.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/api/native/webhook.h"
#include "vmm/server/log.h"

#define STORE_RETRY_MS 1000

pthread_mutex_t runs_mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, run) live = TAILQ_HEAD_INITIALIZER(live); /* newest first */
static void *by_id;
static atomic_bool suspending;

bool runs_are_suspended(void)
{
    return suspending;
}

struct run *run_new(const struct run_record *record, struct tenant *tenant, struct run_store *store)
{
    struct run *run = memory_new(1, sizeof(*run));

    *run = (struct run){*record, tenant_hold(tenant), store, .holders = 1, .cancel = -1};
    TAILQ_INIT(&run->watchers);
    return run;
}

void run_release(struct run **released)
{
    struct run *run = TAKE(*released);

    if (!run)
        return;
    HOLD(&runs_mutex);
    if (--run->holders > 0)
        return;
    fd_close(&run->cancel);
    json_object_put(run->cancelled_by);
    output_tail_free(&run->tail);
    buffer_free(&run->result);
    tenant_release(&run->tenant);
    free(run);
}

/* A run begins with its id, so the table can be searched with an id alone. */
static int compare_ids(const void *a, const void *b)
{
    _Static_assert(offsetof(struct run, record.id) == 0, "a run begins with its id");
    return strcmp(a, b);
}

int run_make_live(struct run *run, struct error *err)
{
    HOLD(&runs_mutex);

    if (run->cancel < 0)
        run->cancel = eventfd(0, EFD_CLOEXEC);
    if (run->cancel < 0)
        return fail_errno(err, "cannot start the run");
    run->is_live = true;
    run->holders++;
    TAILQ_INSERT_HEAD(&live, run, link);
    memory_require(tsearch(run, &by_id, compare_ids));
    return 0;
}

static void wake_watchers(const struct run *run)
{
    for (const struct watcher *each = TAILQ_FIRST(&run->watchers); each;
         each = TAILQ_NEXT(each, link)) {
        if (run->suspended || each->states & RUN_IN(run->record.state))
            eventfd_write(each->wake, 1);
    }
}

void run_retire(struct run *run)
{
    HOLD(&runs_mutex);

    run->record.state = RUN_FINISHED;
    wake_watchers(run);
    if (!run->is_live)
        return;
    run->is_live = false;
    run->holders--;
    TAILQ_REMOVE(&live, run, link);
    tdelete(run, &by_id, compare_ids);
}

struct run *run_find_live(const char *id)
{
    HOLD(&runs_mutex);
    struct run *const *found = tfind(id, &by_id, compare_ids);

    if (found)
        (*found)->holders++;
    return found ? *found : NULL;
}

void run_interrupt(struct run *run, json_object *by)
{
    HOLD(&runs_mutex);

    if (by && !run->cancelled_by)
        run->cancelled_by = json_copy(by);
    if (run->is_live)
        eventfd_write(run->cancel, 1);
}

void run_interrupt_if_cancelled(struct run *run, json_object *row)
{
    const char *text = json_get_text(row, "cancelled_by");
    struct error ignored;
    SCOPED_JSON json_object *by = text ? json_parse_object(text, strlen(text), &ignored) : NULL;

    if (text)
        run_interrupt(run, by);
}

int run_store_state(struct run *run, enum run_state state, struct error *err)
{
    SCOPED_JSON json_object *row = run_store_advance(run->store, run->record.number, state, err);

    run_interrupt_if_cancelled(run, row);
    run->stored_as_running = row && state == RUN_RUNNING;
    return row ? 0 : -1;
}

static bool is_to_be_suspended(const struct run *run)
{
    return suspending && run->store && !run->began && !run->cancelled_by;
}

/* A run that is still being admitted is not disturbed, since that would be recorded as its end. */
static void wake_to_suspend(const struct run *run)
{
    if (is_to_be_suspended(run) && run->record.state != RUN_ACCEPTED)
        eventfd_write(run->cancel, 1);
}

void run_advance(struct run *run, enum run_state state)
{
    HOLD(&runs_mutex);

    run->record.state = state;
    run->record.committed = true;
    wake_to_suspend(run);
    wake_watchers(run);
}

/* A suspended run stays in the table, so that no sweep takes it for lost. */
bool run_suspend(struct run *run, bool begins)
{
    HOLD(&runs_mutex);

    run->suspended = is_to_be_suspended(run);
    run->began |= begins && !run->suspended;
    wake_watchers(run);
    return run->suspended;
}

static struct run_record close_record(struct run *run, unsigned status, struct buffer *result)
{
    HOLD(&runs_mutex);

    run->closing = true;
    run->record.status = status;
    run->record.size = result->size;
    run->result = *result;
    *result = (struct buffer){0};
    return run->record;
}

/* In place of a result that does not fit on the disk, its webhook gets one that says so. */
static int store_as_dropped(struct run *run, struct run_record record, bool frees_idempotency_key,
                            struct error *err)
{
    SCOPED_RESULT struct sandbox_result result = {.is_call = *record.tool};
    SCOPED_BUFFER struct buffer text = {0};

    memcpy(result.id, record.id, sizeof(result.id));
    error_set(&result.error, ERROR_RESULT_DROPPED,
              "the run has finished, but its result could not be stored");
    SCOPED_JSON json_object *document = sandbox_result_json(&result);
    buffer_printf(&text, "%s\n", json_format(document, false, NULL));
    record.dropped = true;
    record.size = text.size;
    return run_store_finish(run->store, &record, &text, frees_idempotency_key, err);
}

/* The clients that wait get the result even if it cannot be stored. But if the store still has the
 * run as waiting, the next server would start it, so then nobody is told that it has ended. */
void run_finish(struct run *run, unsigned status, struct buffer *result, bool frees_idempotency_key)
{
    const struct run_record record = close_record(run, status, result);
    struct error err;

    if (run->store &&
        run_store_finish(run->store, &record, &run->result, frees_idempotency_key, &err) < 0) {
        log_failure("store_failed", &err);
        while (store_as_dropped(run, record, frees_idempotency_key, &err) < 0 && run->is_live &&
               !run->stored_as_running)
            poll(NULL, 0, STORE_RETRY_MS);
    }
    run_retire(run);
    if (run->store)
        webhooks_send_due(run->store);
}

void runs_tick(void)
{
    HOLD(&runs_mutex);

    for (const struct run *run = TAILQ_FIRST(&live); run; run = TAILQ_NEXT(run, link)) {
        SCOPED_TENANT struct tenant *valid = tenants_find(run->tenant->id);
        if (!valid)
            eventfd_write(run->cancel, 1);
    }
}

void runs_drain(void)
{
    HOLD(&runs_mutex);

    suspending = service.on_stop != ON_STOP_KILL;
    for (const struct run *run = TAILQ_FIRST(&live); run; run = TAILQ_NEXT(run, link))
        wake_to_suspend(run);
}

void runs_stop(void)
{
    HOLD(&runs_mutex);

    for (const struct run *run = TAILQ_FIRST(&live); run; run = TAILQ_NEXT(run, link))
        eventfd_write(run->cancel, 1);
}

size_t runs_stored(void)
{
    HOLD(&runs_mutex);
    size_t count = 0;

    for (const struct run *run = TAILQ_FIRST(&live); run; run = TAILQ_NEXT(run, link))
        count++;
    for (const struct run_store *store = run_stores_first(); store; store = store->next)
        count += store->count;
    return count;
}

static void list_live(const struct http_call *call, size_t most, json_object *list,
                      json_object *listed)
{
    HOLD(&runs_mutex);

    for (const struct run *run = TAILQ_FIRST(&live); run; run = TAILQ_NEXT(run, link)) {
        const bool is_own = !strcmp(run->tenant->id, call->tenant->id);
        if (json_length(list) == most || !(is_own || call->tenant->admin))
            continue;
        json_object *description = run_describe(&run->record, call->x);
        if (!is_own)
            json_set_text(description, "key", run->tenant->name);
        json_append(list, description);
        json_set_flag(listed, run->record.id, true);
    }
}

/* The table is read first, so that a run that finishes meanwhile is not missed. */
json_object *runs_list(const struct http_call *call, size_t most, struct error *err)
{
    SCOPED_JSON json_object *list = json_new_array();
    SCOPED_JSON json_object *listed = json_new_object();
    struct run_record record;

    list_live(call, most, list, listed);
    SCOPED_JSON json_object *rows = run_store_list(run_store_of(call->tenant), most, err);
    for (size_t i = 0; i < json_length(rows) && json_length(list) < most; i++) {
        run_record_read(&record, json_object_array_get_idx(rows, i));
        if (!json_get_flag(listed, record.id))
            json_append(list, run_describe(&record, call->x));
    }
    return rows ? TAKE(list) : NULL;
}
