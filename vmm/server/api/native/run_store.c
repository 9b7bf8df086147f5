/* Each key has a shelf of its own, so no look-up can find another's run or crowd out its results.
 */
#include <search.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/server/api/native/run_state.h"

/* For each key. A record with no result takes about 300 bytes, and its idempotency key. */
#define RECORDS_MAX 200000

TAILQ_HEAD(run_list, run);

enum {
    BARE,   /* finished, with no result; oldest first, as are the others */
    STORED, /* finished */
    LIVE,
    LISTS,
};

struct shelf {
    struct tenant *tenant; /* for its id and name */
    void *by_id;
    void *by_idempotency_key;
    struct run_list lists[LISTS];
    size_t count;
    uint64_t bytes;
    struct shelf *next;
};

pthread_mutex_t runs_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct shelf *shelves;

static int compare_ids(const void *a, const void *b)
{
    return strcmp(((const struct run *)a)->id, ((const struct run *)b)->id);
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct run *)a)->idempotency_key,
                  ((const struct run *)b)->idempotency_key);
}

static struct shelf *shelf_of(const struct tenant *tenant)
{
    struct shelf *shelf = shelves;

    while (shelf && strcmp(shelf->tenant->id, tenant->id) != 0)
        shelf = shelf->next;
    return shelf;
}

static struct run *find_on(const struct shelf *shelf, const char *id)
{
    struct run wanted = {0};

    if (!shelf || !memccpy(wanted.id, id, 0, sizeof(wanted.id)))
        return NULL;
    struct run *const *found = tfind(&wanted, &shelf->by_id, compare_ids);
    return found ? *found : NULL;
}

struct run *shelf_find_replay(const struct tenant *tenant, const char *idempotency_key)
{
    const struct shelf *shelf = shelf_of(tenant);
    const struct run wanted = {.idempotency_key = (char *)idempotency_key};
    struct run *const *found =
        shelf ? tfind(&wanted, &shelf->by_idempotency_key, compare_keys) : NULL;

    return found ? *found : NULL;
}

static struct shelf *make_shelf(struct tenant *tenant)
{
    struct shelf *shelf = calloc(1, sizeof(*shelf));

    if (!shelf)
        return NULL;
    for (size_t i = 0; i < LISTS; i++)
        TAILQ_INIT(&shelf->lists[i]);
    shelf->tenant = tenant_hold(tenant);
    shelf->next = shelves;
    return shelves = shelf;
}

void shelf_free_idempotency_key(struct run *run)
{
    if (run->idempotency_key)
        tdelete(run, &run->shelf->by_idempotency_key, compare_keys);
    free(TAKE(run->idempotency_key));
}

static void forget(struct run *run, struct run_list *list)
{
    shelf_free_idempotency_key(run);
    struct shelf *shelf = TAKE(run->shelf);
    TAILQ_REMOVE(list, run, link);
    tdelete(run, &shelf->by_id, compare_ids);
    if (list == &shelf->lists[STORED])
        shelf->bytes -= run->result.size;
    shelf->count--;
}

int shelf_add(struct tenant *tenant, struct run *run, struct error *err)
{
    struct shelf *shelf = shelf_of(tenant);

    if (!shelf && !(shelf = make_shelf(tenant)))
        return fail_memory(err);
    if (run->kept && shelf->count >= RECORDS_MAX)
        return fail(err, "quota_exceeded", "this key has %d runs stored: wait for some to expire",
                    RECORDS_MAX);
    run->shelf = shelf;
    shelf->count++;
    TAILQ_INSERT_TAIL(&shelf->lists[LIVE], run, link);
    if (tsearch(run, &shelf->by_id, compare_ids) &&
        (!run->idempotency_key || tsearch(run, &shelf->by_idempotency_key, compare_keys)))
        return 0;
    forget(run, &shelf->lists[LIVE]);
    return fail_memory(err);
}

void shelf_drop_result(struct run *run)
{
    struct shelf *shelf = run->shelf;
    const bool was_stored = shelf && run->state == RUN_FINISHED && !run->dropped;

    run->dropped = true;
    if (!was_stored)
        return;
    TAILQ_REMOVE(&shelf->lists[STORED], run, link);
    TAILQ_INSERT_TAIL(&shelf->lists[BARE], run, link);
    shelf->bytes -= run->result.size;
}

void shelf_finish(struct run *run)
{
    struct shelf *shelf = run->shelf;
    struct run_list *stored = &shelf->lists[STORED];

    run->state = RUN_FINISHED;
    run->finished_at = clock_now();
    if (!run->kept) {
        forget(run, &shelf->lists[LIVE]);
        return;
    }
    TAILQ_REMOVE(&shelf->lists[LIVE], run, link);
    TAILQ_INSERT_TAIL(&shelf->lists[run->dropped ? BARE : STORED], run, link);
    shelf->bytes += run->dropped ? 0 : run->result.size;
    /* The newest stays, however large it is. */
    while (shelf->bytes > service.stored_max && TAILQ_NEXT(TAILQ_FIRST(stored), link)) {
        struct run *oldest = TAILQ_FIRST(stored);
        shelf_drop_result(oldest);
        run_tidy(oldest);
    }
}

struct run *run_find(const struct tenant *tenant, const char *id, struct error *err)
{
    HOLD(&runs_mutex);
    struct run *run = find_on(shelf_of(tenant), id);

    if (!run) {
        error_set(err, "not_found", "this key has no such run: it may have expired");
        return NULL;
    }
    return run_hold(run, err);
}

struct run *run_find_to_approve(const struct tenant *approver, const char *id)
{
    HOLD(&runs_mutex);

    for (const struct shelf *shelf = shelves; shelf; shelf = shelf->next) {
        struct run *run = tenant_approves(approver, shelf->tenant) ? find_on(shelf, id) : NULL;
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
    struct shelf *shelf = shelf_of(tenant);
    json_object *list = json_new_array();

    for (int which = LIVE; shelf && which >= STORED; which--) {
        for (const struct run *run = TAILQ_LAST(&shelf->lists[which], run_list);
             run && json_object_array_length(list) < most; run = TAILQ_PREV(run, run_list, link))
            json_append(list, run_describe_locked(run));
    }
    return list;
}

static void cancel_all(const struct shelf *shelf)
{
    for (const struct run *run = TAILQ_FIRST(&shelf->lists[LIVE]); run; run = TAILQ_NEXT(run, link))
        eventfd_write(run->cancel, 1);
}

/* A deleted run may wait behind a later one, and so last up to twice as long. */
static void expire(struct run_list *list, int64_t before)
{
    for (struct run *run = TAILQ_FIRST(list), *next; run && run->finished_at < before; run = next) {
        next = TAILQ_NEXT(run, link);
        forget(run, list);
        run_tidy(run);
    }
}

void runs_tick(void)
{
    HOLD(&runs_mutex);

    for (struct shelf **slot = &shelves, *shelf; (shelf = *slot);) {
        SCOPED_TENANT struct tenant *valid = tenants_find(shelf->tenant->id);

        if (!valid)
            cancel_all(shelf);
        for (size_t i = BARE; i <= STORED; i++)
            expire(&shelf->lists[i], clock_now() - service.retention);
        if (shelf->count > 0) {
            slot = &shelf->next;
            continue;
        }
        *slot = shelf->next;
        tenant_release(&shelf->tenant);
        free(shelf);
    }
}

void runs_stop(void)
{
    HOLD(&runs_mutex);

    for (const struct shelf *shelf = shelves; shelf; shelf = shelf->next)
        cancel_all(shelf);
}

size_t runs_stored(void)
{
    HOLD(&runs_mutex);
    size_t count = 0;

    for (const struct shelf *shelf = shelves; shelf; shelf = shelf->next)
        count += shelf->count;
    return count;
}
