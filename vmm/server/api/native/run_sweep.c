/* Periodic work on stored runs: carrying on with those of a server that has gone, expiring results,
 * and starting webhooks. run.h declares it. */
#include <poll.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/api/native/run_worker.h"
#include "vmm/server/api/native/webhook.h"
#include "vmm/server/capacity.h"
#include "vmm/server/log.h"

#define SWEEP_INTERVAL_MS 500
/* How often the folder is read, to find what other servers have written. */
#define SCAN_INTERVAL (10 * SECOND)

/* The request is read and decided again, since the key's policy may have changed. */
static int resume(struct run *run, json_object *row, struct error *err)
{
    SCOPED_RUN_REQUEST struct run_request *run_request =
        run_store_read_request(run->store, row, run->tenant, err);
    SCOPED_RUN_WORKER struct run_worker *worker =
        run_request ? run_worker_new(run, &run_request, NULL, err) : NULL;

    if (!worker || run_make_live(run, err) < 0)
        return -1;
    run_interrupt_if_cancelled(run, row);
    run_worker_start(&worker);
    return 0;
}

/* A run that is this server's but not live has just finished, or its end could not be stored. The
 * store ignores a second end. */
static void tend(struct run_store *store, struct tenant *tenant, json_object *row)
{
    struct run_record record;
    struct error err = {ERROR_INTERRUPTED, "the server stopped during this run, which is not "
                                           "repeated: its command may have run, in part or whole"};

    run_record_read(&record, row);
    SCOPED_RUN struct run *run = run_find_live(record.id);
    if (run) {
        run_interrupt_if_cancelled(run, row);
        return;
    }
    if (run_store_find(store, record.id, &record, &err) <= 0 || record.state == RUN_FINISHED)
        return;
    const bool had_started = record.state == RUN_RUNNING || !json_get_flag(row, "taken");
    record.committed = true;
    run = run_new(&record, tenant, store);
    run->kept = true;
    if (had_started || resume(run, row, &err) < 0)
        run_fail(run, &err, had_started);
}

static void sweep(struct run_store *store)
{
    SCOPED_TENANT struct tenant *tenant = run_store_tenant(store);
    struct error err;
    SCOPED_JSON json_object *rows = run_store_sweep(store, tenant, &err);

    if (!rows) {
        log_failure("store_failed", &err);
        store->due_at = calendar_now() + SCAN_INTERVAL;
        return;
    }
    for (size_t i = 0; tenant && i < json_length(rows); i++)
        tend(store, tenant, json_object_array_get_idx(rows, i));
    webhooks_send_due(store);
}

static void sweep_all(void)
{
    static int64_t scan_at;

    if (clock_now() >= scan_at) {
        run_stores_scan();
        scan_at = clock_now() + SCAN_INTERVAL;
    }
    for (struct run_store *store = run_stores_first(); store; store = store->next) {
        if (store->due_at > calendar_now())
            run_store_rest(store);
        else if (!capacity_usage().draining)
            sweep(store);
        else if (!runs_are_suspended())
            webhooks_send_due(store);
    }
}

static _Noreturn void *sweeper_main(void *unused)
{
    (void)unused;
    for (;;) {
        poll(NULL, 0, SWEEP_INTERVAL_MS);
        sweep_all();
    }
}

int runs_begin(struct error *err)
{
    if (run_stores_open(err) < 0)
        return -1;
    sweep_all();
    return thread_start(sweeper_main, NULL, err);
}
