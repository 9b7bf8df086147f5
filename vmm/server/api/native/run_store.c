/* Each key has its own store of runs, so it can neither find another key's runs nor evict their
 * results. */
#include <search.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/memory.h"
#include "vmm/server/api/native/run_state.h"

/* For each key. A record with no result takes about 300 bytes, and its idempotency key. */
#define RECORDS_MAX 200000

TAILQ_HEAD(run_list, run);

enum {
    DROPPED, /* finished, result dropped; each list is oldest first */
    STORED,  /* finished */
    LIVE,
    LISTS,
};

struct run_store {
    struct tenant *tenant; /* for its id and name */
    void *by_id;
    void *by_idempotency_key;
    struct run_list lists[LISTS];
    size_t count;
    uint64_t bytes;
    struct run_store *next;
};

pthread_mutex_t runs_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct run_store *stores;

static int compare_ids(const void *a, const void *b)
{
    return strcmp(((const struct run *)a)->id, ((const struct run *)b)->id);
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct run *)a)->idempotency_key,
                  ((const struct run *)b)->idempotency_key);
}

static struct run_store *run_store_of(const struct tenant *tenant)
{
    struct run_store *store = stores;

    while (store && strcmp(store->tenant->id, tenant->id) != 0)
        store = store->next;
    return store;
}

static struct run *find_by_id(const struct run_store *store, const char *id)
{
    struct run wanted = {0};

    if (!store || !memccpy(wanted.id, id, 0, sizeof(wanted.id)))
        return NULL;
    struct run *const *found = tfind(&wanted, &store->by_id, compare_ids);
    return found ? *found : NULL;
}

struct run *run_store_find_replay(const struct tenant *tenant, const char *idempotency_key)
{
    const struct run_store *store = run_store_of(tenant);
    const struct run wanted = {.idempotency_key = (char *)idempotency_key};
    struct run *const *found =
        store ? tfind(&wanted, &store->by_idempotency_key, compare_keys) : NULL;

    return found ? *found : NULL;
}

static struct run_store *make_run_store(struct tenant *tenant)
{
    struct run_store *store = memory_new(1, sizeof(*store));

    for (size_t i = 0; i < LISTS; i++)
        TAILQ_INIT(&store->lists[i]);
    store->tenant = tenant_hold(tenant);
    store->next = stores;
    return stores = store;
}

void run_store_free_idempotency_key(struct run *run)
{
    if (run->idempotency_key)
        tdelete(run, &run->store->by_idempotency_key, compare_keys);
    free(TAKE(run->idempotency_key));
}

static void forget(struct run *run, struct run_list *list)
{
    run_store_free_idempotency_key(run);
    struct run_store *store = TAKE(run->store);
    TAILQ_REMOVE(list, run, link);
    tdelete(run, &store->by_id, compare_ids);
    if (list == &store->lists[STORED])
        store->bytes -= run->result.size;
    store->count--;
}

int run_store_add(struct tenant *tenant, struct run *run, struct error *err)
{
    struct run_store *store = run_store_of(tenant);

    if (!store)
        store = make_run_store(tenant);
    if (run->kept && store->count >= RECORDS_MAX)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "this key has %d runs stored: wait for some to expire", RECORDS_MAX);
    run->store = store;
    store->count++;
    TAILQ_INSERT_TAIL(&store->lists[LIVE], run, link);
    memory_require(tsearch(run, &store->by_id, compare_ids));
    if (run->idempotency_key)
        memory_require(tsearch(run, &store->by_idempotency_key, compare_keys));
    return 0;
}

void run_store_drop_result(struct run *run)
{
    struct run_store *store = run->store;
    const bool was_stored = store && run->state == RUN_FINISHED && !run->dropped;

    run->dropped = true;
    if (!was_stored)
        return;
    TAILQ_REMOVE(&store->lists[STORED], run, link);
    TAILQ_INSERT_TAIL(&store->lists[DROPPED], run, link);
    store->bytes -= run->result.size;
}

void run_store_finish(struct run *run)
{
    struct run_store *store = run->store;
    struct run_list *stored = &store->lists[STORED];

    run->state = RUN_FINISHED;
    run->finished_at = clock_now();
    if (!run->kept) {
        forget(run, &store->lists[LIVE]);
        return;
    }
    TAILQ_REMOVE(&store->lists[LIVE], run, link);
    TAILQ_INSERT_TAIL(&store->lists[run->dropped ? DROPPED : STORED], run, link);
    store->bytes += run->dropped ? 0 : run->result.size;
    /* Drop the oldest results to fit --max-stored. The newest stays, however large it is. */
    while (store->bytes > service.stored_max && TAILQ_NEXT(TAILQ_FIRST(stored), link)) {
        struct run *oldest = TAILQ_FIRST(stored);
        run_store_drop_result(oldest);
        run_free_unused(oldest);
    }
}

struct run *run_find(const struct tenant *tenant, const char *id, struct error *err)
{
    HOLD(&runs_mutex);
    struct run *run = find_by_id(run_store_of(tenant), id);

    if (!run) {
        error_set(err, ERROR_NOT_FOUND, "this key has no such run: it may have expired");
        return NULL;
    }
    return run_hold(run, err);
}

struct run *run_find_to_approve(const struct tenant *approver, const char *id)
{
    HOLD(&runs_mutex);

    for (const struct run_store *store = stores; store; store = store->next) {
        struct run *run = tenant_approves(approver, store->tenant) ? find_by_id(store, id) : NULL;
        if (run) {
            run->holders++;
            return run;
        }
    }
    return NULL;
}

json_object *runs_list(const struct tenant *tenant, size_t most)
{
    HOLD(&runs_mutex);
    struct run_store *store = run_store_of(tenant);
    json_object *list = json_new_array();

    for (int which = LIVE; store && which >= STORED; which--) {
        for (const struct run *run = TAILQ_LAST(&store->lists[which], run_list);
             run && json_object_array_length(list) < most; run = TAILQ_PREV(run, run_list, link))
            json_append(list, run_describe_locked(run));
    }
    return list;
}

static void cancel_all(const struct run_store *store)
{
    for (const struct run *run = TAILQ_FIRST(&store->lists[LIVE]); run; run = TAILQ_NEXT(run, link))
        eventfd_write(run->cancel, 1);
}

/* A deleted run may be listed behind one that finished later, and so last up to twice as long. */
static void expire(struct run_list *list, int64_t before)
{
    for (struct run *run = TAILQ_FIRST(list), *next; run && run->finished_at < before; run = next) {
        next = TAILQ_NEXT(run, link);
        forget(run, list);
        run_free_unused(run);
    }
}

void runs_tick(void)
{
    HOLD(&runs_mutex);

    for (struct run_store **slot = &stores, *store; (store = *slot);) {
        SCOPED_TENANT struct tenant *valid = tenants_find(store->tenant->id);

        if (!valid)
            cancel_all(store);
        for (size_t i = DROPPED; i <= STORED; i++)
            expire(&store->lists[i], clock_now() - service.retention);
        if (store->count > 0) {
            slot = &store->next;
            continue;
        }
        *slot = store->next;
        tenant_release(&store->tenant);
        free(store);
    }
}

void runs_stop(void)
{
    HOLD(&runs_mutex);

    for (const struct run_store *store = stores; store; store = store->next)
        cancel_all(store);
}

size_t runs_stored(void)
{
    HOLD(&runs_mutex);
    size_t count = 0;

    for (const struct run_store *store = stores; store; store = store->next)
        count += store->count;
    return count;
}
