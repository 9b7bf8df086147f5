#include "vmm/server/pool.h"

#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/cgroups.h"

#define KINDS_MAX 8
#define THREADS_MAX 8
/* An unused kind is dropped after IDLE_MAX, or after IDLE_MIN if another kind needs its slot. */
#define IDLE_MAX (600 * SECOND)
#define IDLE_MIN (30 * SECOND)
/* While at least half of a kind's VMs are ready, a refill waits, so as not to slow the command that
 * has just started. */
#define REFILL_DELAY (250 * MILLISECOND)
/* For this long after a request finds no VM, refills skip prefetching Python's pages. */
#define HURRY_TIME (5 * SECOND)
#define RETRY_DELAY_MAX (60 * SECOND)
#define PRUNE_INTERVAL (5 * SECOND)

struct spare {
    struct supervisor_handle supervisor;
    struct spare *next;
};

struct kind {
    json_object *vm; /* NULL for a free slot */
    struct image image;
    bool primed;
    const struct account *owner; /* whose request brought it; NULL if it was primed */
    int64_t asked_at;
    int64_t hurried_until;

    struct spare *spares;
    /* Who took the VMs that have not been replaced yet, oldest first. It has the pool's size. */
    const struct account **takers;
    unsigned taken;
    unsigned ready;
    unsigned starting;
    unsigned wanted;
    int64_t start_after;
    int64_t retry_delay; /* 0 unless the last start failed */
};

struct pool {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    unsigned size;
    void (*on_failure)(const struct error *err);
    int closing; /* an eventfd, which ends the boots under way */
    bool closed;
    size_t threads;
    struct kind kinds[KINDS_MAX];
    struct spare *discarded; /* to be destroyed without the lock */
};

static void spares_destroy(struct spare *list)
{
    while (list) {
        struct spare *spare = list;
        list = spare->next;
        supervisor_destroy(&spare->supervisor);
        free(spare);
    }
}

/* A waiting supervisor sends nothing, so a readable lifeline means that its VM has ended. */
static bool is_alive(const struct spare *spare)
{
    struct pollfd lifeline = {spare->supervisor.lifeline.fd, POLLIN, 0};

    return poll(&lifeline, 1, 0) == 0;
}

static void discard(struct pool *pool, struct kind *kind, struct spare **slot)
{
    struct spare *spare = *slot;

    *slot = spare->next;
    kind->ready--;
    spare->next = pool->discarded;
    pool->discarded = spare;
}

static void drop_kind(struct pool *pool, struct kind *kind)
{
    while (kind->spares)
        discard(pool, kind, &kind->spares);
    image_close(&kind->image);
    json_release(&kind->vm);
    free(kind->takers);
    *kind = (struct kind){0};
}

static bool is_idle(const struct kind *kind, int64_t span)
{
    return !kind->primed && kind->starting == 0 && clock_now() - kind->asked_at > span;
}

static size_t count_kinds(const struct pool *pool, const struct account *owner)
{
    size_t count = 0;

    for (const struct kind *kind = pool->kinds; kind < pool->kinds + KINDS_MAX; kind++)
        count += kind->vm && kind->owner == owner;
    return count;
}

/* An empty slot if the account's share allows it one. Otherwise the longest idle kind, among its
 * own and those of keys that have more. A NULL account, for priming, may have any. */
static struct kind *choose_slot(struct pool *pool, const struct account *account)
{
    const size_t held = account ? count_kinds(pool, account) : 0;
    struct kind *empty = NULL;
    struct kind *idle = NULL;
    size_t free = 0;

    for (struct kind *kind = pool->kinds; kind < pool->kinds + KINDS_MAX; kind++) {
        if (!kind->vm) {
            empty = kind;
            free++;
        } else if (is_idle(kind, kind->wanted ? IDLE_MIN : 0) &&
                   (!kind->owner || kind->owner == account ||
                    count_kinds(pool, kind->owner) > held) &&
                   (!idle || kind->asked_at < idle->asked_at)) {
            idle = kind;
        }
    }
    return share_allows(account, held, 1, free) ? empty : idle;
}

/* Finds or adds a kind. A new one has `wanted` 0. Returns NULL if there is no slot for it. */
static struct kind *find_kind(struct pool *pool, const struct account *account, json_object *vm,
                              const struct image *image, bool *is_new)
{
    for (struct kind *kind = pool->kinds; kind < pool->kinds + KINDS_MAX; kind++) {
        if (json_object_equal(kind->vm, vm))
            return kind;
    }
    struct kind *slot = choose_slot(pool, account);
    struct image own = IMAGE_NONE;
    struct error ignored;
    if (!slot || image_copy(&own, image, &ignored) < 0) {
        image_close(&own);
        return NULL;
    }
    if (slot->vm)
        drop_kind(pool, slot);
    *slot = (struct kind){json_copy(vm), own, .owner = account, .asked_at = clock_now(),
                          .takers = memory_new(pool->size, sizeof(struct account *))};
    *is_new = true;
    return slot;
}

/* Runs without the lock: a kind stays as it is while one of its VMs is starting. */
static struct spare *start_spare(const struct pool *pool, const struct kind *kind,
                                 bool expects_python, struct error *err)
{
    struct spare *spare = memory_new(1, sizeof(*spare));

    if (cgroups_spawn_pooled(&spare->supervisor, kind->vm, err) == 0 &&
        supervisor_prewarm(&spare->supervisor, kind->vm, &kind->image, expects_python,
                           pool->closing, err) == 0)
        return spare;
    spares_destroy(spare);
    return NULL;
}

static void refill(struct pool *pool, struct kind *kind)
{
    const bool expects_python = clock_now() >= kind->hurried_until;
    struct error err;

    kind->starting++;
    pthread_mutex_unlock(&pool->mutex);
    struct spare *spare = start_spare(pool, kind, expects_python, &err);
    if (!spare && err.code != ERROR_INTERRUPTED)
        pool->on_failure(&err);
    pthread_mutex_lock(&pool->mutex);
    kind->starting--;
    if (!spare) {
        kind->retry_delay = MIN(2 * kind->retry_delay + REFILL_DELAY, RETRY_DELAY_MAX);
        kind->start_after = clock_now() + kind->retry_delay;
        return;
    }
    kind->retry_delay = 0;
    spare->next = kind->spares;
    kind->spares = spare;
    kind->ready++;
    if (kind->taken > 0)
        memmove(kind->takers, kind->takers + 1, --kind->taken * sizeof(struct account *));
}

static void prune(struct pool *pool, struct kind *kind)
{
    for (struct spare **slot = &kind->spares; *slot;) {
        if (!pool->closed && is_alive(*slot))
            slot = &(*slot)->next;
        else
            discard(pool, kind, slot);
    }
    if (kind->vm && is_idle(kind, IDLE_MAX))
        drop_kind(pool, kind);
}

/* The emptiest kind that may be refilled now. Otherwise lowers *wake to when one may. */
static struct kind *find_kind_to_refill(struct pool *pool, int64_t *wake)
{
    struct kind *found = NULL;

    for (struct kind *kind = pool->kinds; kind < pool->kinds + KINDS_MAX; kind++) {
        prune(pool, kind);
        if (pool->closed || kind->ready + kind->starting >= kind->wanted)
            continue;
        if (kind->start_after > clock_now())
            *wake = MIN(*wake, kind->start_after);
        else if (!found || kind->ready + kind->starting < found->ready + found->starting)
            found = kind;
    }
    return found;
}

static void *pool_thread(void *argument)
{
    struct pool *pool = argument;
    HOLD(&pool->mutex);

    for (;;) {
        int64_t wake = clock_now() + PRUNE_INTERVAL;
        struct kind *kind = find_kind_to_refill(pool, &wake);
        struct spare *discarded = TAKE(pool->discarded);

        if (discarded) {
            pthread_mutex_unlock(&pool->mutex);
            spares_destroy(discarded);
            pthread_mutex_lock(&pool->mutex);
        } else if (kind) {
            refill(pool, kind);
        } else if (pool->closed) {
            pool->threads--;
            return NULL;
        } else {
            condition_wait(&pool->changed, &pool->mutex, wake);
        }
    }
}

struct pool *pool_create(unsigned size, void (*on_failure)(const struct error *err),
                         struct error *err)
{
    const long threads = MIN(MIN((long)size, THREADS_MAX), MAX(sysconf(_SC_NPROCESSORS_ONLN), 1));
    SCOPED_FD int closing = eventfd(0, EFD_CLOEXEC);

    if (closing < 0) {
        error_set_errno(err, "cannot make the pool");
        return NULL;
    }
    struct pool *pool = memory_new(1, sizeof(*pool));
    *pool = (struct pool){PTHREAD_MUTEX_INITIALIZER,    PTHREAD_COND_INITIALIZER,  size, on_failure,
                          .closing = fd_take(&closing), .threads = (size_t)threads};
    for (long i = 0; i < threads; i++) {
        if (thread_start(pool_thread, pool, err) < 0)
            return NULL;
    }
    return pool;
}

void pool_prime(struct pool *pool, json_object *vm, const struct image *image)
{
    HOLD(&pool->mutex);
    bool is_new = false;
    size_t primed = 0;

    /* At most half of the slots are primed. The rest are for kinds that requests bring. */
    for (size_t i = 0; i < KINDS_MAX; i++)
        primed += pool->kinds[i].primed;
    struct kind *kind = primed < KINDS_MAX / 2 ? find_kind(pool, NULL, vm, image, &is_new) : NULL;
    if (!kind)
        return;
    kind->primed = true;
    kind->owner = NULL;
    kind->wanted = pool->size;
    pthread_cond_broadcast(&pool->changed);
}

void pool_unprime(struct pool *pool)
{
    HOLD(&pool->mutex);

    for (struct kind *kind = pool->kinds; kind < pool->kinds + KINDS_MAX; kind++) {
        if (kind->primed)
            kind->asked_at = clock_now();
        kind->primed = false;
    }
}

static bool may_take(const struct kind *kind, const struct account *account)
{
    size_t held = 0;

    for (size_t i = 0; i < kind->taken; i++)
        held += kind->takers[i] == account;
    if (share_allows(account, held, 1, kind->ready))
        return true;
    if (kind->ready > 0)
        share_count_refusal(account, RESOURCE_POOL);
    return false;
}

void pool_take_vm(struct pool *pool, const struct account *account, json_object *vm,
                  const struct image *image, struct supervisor_handle *supervisor)
{
    HOLD(&pool->mutex);
    bool is_new = false;
    struct kind *kind = find_kind(pool, account, vm, image, &is_new);
    if (!kind)
        return;
    while (kind->spares && !is_alive(kind->spares))
        discard(pool, kind, &kind->spares);
    kind->asked_at = clock_now();
    pthread_cond_broadcast(&pool->changed);

    SCOPED_FREE struct spare *spare = may_take(kind, account) ? kind->spares : NULL;
    if (spare) {
        kind->takers[kind->taken++] = account;
        kind->spares = spare->next;
        kind->ready--;
        *supervisor = spare->supervisor;
    } else {
        kind->hurried_until = kind->asked_at + HURRY_TIME;
        if (!is_new && kind->wanted < pool->size)
            kind->wanted++;
    }
    if (kind->retry_delay == 0)
        kind->start_after = 2 * kind->ready >= kind->wanted ? kind->asked_at + REFILL_DELAY : 0;
}

void pool_close(struct pool *pool)
{
    HOLD(&pool->mutex);

    pool->closed = true;
    eventfd_write(pool->closing, 1);
    pthread_cond_broadcast(&pool->changed);
}

size_t pool_busy(struct pool *pool)
{
    HOLD(&pool->mutex);

    return pool->closed ? pool->threads : 0;
}

size_t pool_ready(struct pool *pool)
{
    HOLD(&pool->mutex);
    size_t count = 0;

    for (size_t i = 0; i < KINDS_MAX; i++)
        count += pool->kinds[i].ready;
    return count;
}
