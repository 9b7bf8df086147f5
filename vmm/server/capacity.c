#include "vmm/server/capacity.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/host_memory.h"
#include "vmm/server/pacing.h"
#include "vmm/server/usage.h"

#define MINUTE (60 * SECOND)
/* A run that awaits approval holds no VM, but it does hold a thread, a request and maybe a hook. */
#define AWAITING_APPROVAL_MAX 1000
#define AWAITING_APPROVAL_KEY_MAX 100
#define STARTS_PER_CPU 1
/* A waiter first holds others back for this part of the queue's timeout: see holds_back(). */
#define HOLD_PARTS 30

enum reservation_state {
    AWAITING_APPROVAL,
    QUEUED,
    GRANTED
};

struct reservation {
    TAILQ_ENTRY(reservation) link;      /* in its key's queue, or among the granted */
    TAILQ_ENTRY(reservation) turn_link; /* while it awaits its turn to start */
    struct account *account;
    uint64_t memory;
    enum reservation_state state;
    uint64_t number;   /* in the order of arrival */
    int64_t rate_cost; /* what it has added to its key's `paid_until` */
    bool promised;
    bool starting;
    int wake; /* its waiter's eventfd, or -1 */

    /* While it is queued: see holds_back(). */
    uint64_t passed_after;
    int64_t hold_time;
    int64_t hold_until; /* 0 unless it is holding others back */
};
TAILQ_HEAD(reservations, reservation);

/* One key's VMs. */
struct key_vms {
    uint64_t reservations;
    uint64_t reserved; /* the memory of all of those */
    uint64_t granted;  /* and of those that have it */
    uint64_t unused;   /* the part of that which idle VMs do not count as using */
    uint64_t unread;
    int64_t paid_until; /* for the rate limit: see check_quotas() */
    struct reservations queue;
    struct reservations awaiting_turn;
    LIST_ENTRY(key_vms) link; /* while its queue is not empty */
};

LIST_HEAD(key_list, key_vms);

/* The memory of some running VMs, and the part of it that is one key's. */
struct vm_total {
    uint64_t all;
    uint64_t own;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct key_list waiting_keys;
static struct reservations granted = TAILQ_HEAD_INITIALIZER(granted);
static uint64_t last_number;
static struct capacity_usage usage;
static int64_t wait_limit;
static uint64_t unread_limit;

void capacity_configure(size_t queue_max, int64_t timeout, uint64_t unread_max)
{
    usage.memory_max = host_memory_max();
    wait_limit = timeout;
    unread_limit = unread_max;
    share_configure(RESOURCE_QUEUE, queue_max);
    share_configure(RESOURCE_APPROVALS, AWAITING_APPROVAL_MAX);
    share_configure(RESOURCE_STARTS, (uint64_t)STARTS_PER_CPU * pacing_cpu_count());
}

/* Returns the tenant's account, with its `vms` set. */
static struct account *open_account(const struct tenant *tenant)
{
    struct account *account = account_of(tenant);

    if (!account->vms) {
        account->vms = memory_new(1, sizeof(*account->vms));
        TAILQ_INIT(&account->vms->queue);
        TAILQ_INIT(&account->vms->awaiting_turn);
    }
    return account;
}

/* Adds the reservation to the totals for its state, or removes it if `sign` is -1. */
static void tally(struct reservation *reservation, int sign)
{
    struct key_vms *vms = reservation->account->vms;

    if (reservation->state == GRANTED) {
        usage.running += (size_t)sign;
        usage.memory += (uint64_t)sign * reservation->memory;
        vms->granted += (uint64_t)sign * reservation->memory;
    } else if (reservation->state == QUEUED) {
        usage.queued += (size_t)sign;
        share_charge(reservation->account, RESOURCE_QUEUE, sign);
    } else {
        usage.awaiting_approval += (size_t)sign;
        share_charge(reservation->account, RESOURCE_APPROVALS, sign);
    }
}

static void enter_state(struct reservation *reservation, enum reservation_state state)
{
    struct key_vms *vms = reservation->account->vms;

    reservation->state = state;
    tally(reservation, 1);
    if (state == GRANTED)
        TAILQ_INSERT_TAIL(&granted, reservation, link);
    if (state != QUEUED)
        return;
    reservation->number = reservation->passed_after = ++last_number;
    reservation->hold_time = wait_limit / HOLD_PARTS + 1;
    reservation->hold_until = 0;
    if (TAILQ_EMPTY(&vms->queue))
        LIST_INSERT_HEAD(&waiting_keys, vms, link);
    TAILQ_INSERT_TAIL(&vms->queue, reservation, link);
}

static void leave_state(struct reservation *reservation)
{
    struct key_vms *vms = reservation->account->vms;

    tally(reservation, -1);
    if (reservation->state == GRANTED)
        TAILQ_REMOVE(&granted, reservation, link);
    if (reservation->state != QUEUED)
        return;
    TAILQ_REMOVE(&vms->queue, reservation, link);
    if (TAILQ_EMPTY(&vms->queue))
        LIST_REMOVE(vms, link);
}

static void set_state(struct reservation *reservation, enum reservation_state state)
{
    leave_state(reservation);
    enter_state(reservation, state);
}

static void wake(const struct reservation *reservation)
{
    if (reservation->wake >= 0)
        eventfd_write(reservation->wake, 1);
}

static uint64_t less(uint64_t size, uint64_t part)
{
    return size - MIN(part, size);
}

/* Whether the waiter could have its memory, if the VMs in `ended` were not running. The rule of
 * sharing applies both to the memory that VMs are promised and to what they count as using. */
static bool fits(const struct reservation *waiter, struct vm_total ended)
{
    const struct account *account = waiter->account;
    const uint64_t own = account->vms->granted - ended.own;
    const uint64_t all = usage.memory - ended.all;

    return share_allows(account, own, waiter->memory, less(host_memory_promise_max(), all)) &&
           share_allows(account, less(own, account->vms->unused), waiter->memory,
                        host_memory_free(less(all, usage.unused)));
}

static bool fits_now(const struct reservation *waiter)
{
    return fits(waiter, (struct vm_total){0});
}

/*
 * Later requests pass a waiter that does not fit. So that they cannot starve it, the waiter holds
 * them back once only those that passed it are in its way.
 *
 * Those may be sessions that last for hours. So a hold is limited: after it, the VMs that run count
 * as if they had come first, and requests pass again. The next hold is twice as long.
 */
static bool holds_back(struct reservation *waiter)
{
    struct vm_total passed = {0};

    for (const struct reservation *each = TAILQ_FIRST(&granted); each;
         each = TAILQ_NEXT(each, link)) {
        const uint64_t memory = each->number > waiter->passed_after ? each->memory : 0;
        passed.all += memory;
        passed.own += each->account == waiter->account ? memory : 0;
    }
    if (!fits(waiter, passed))
        return false;
    if (!waiter->hold_until)
        waiter->hold_until = clock_now() + waiter->hold_time;
    if (clock_now() < waiter->hold_until)
        return true;
    waiter->passed_after = last_number;
    waiter->hold_time *= 2;
    waiter->hold_until = 0;
    return false;
}

/* The key's first waiter that fits or that holds the others back, if there is one. */
static struct reservation *next_of_key(const struct key_vms *vms)
{
    struct reservation *each = TAILQ_FIRST(&vms->queue);

    if (fits_now(each) || holds_back(each))
        return each;
    for (uint64_t too_large = each->memory; (each = TAILQ_NEXT(each, link));) {
        if (each->memory < too_large && fits_now(each))
            return each;
        too_large = MIN(too_large, each->memory);
    }
    return NULL;
}

/* The key that has the least memory is served first. Among equals, the earlier request is. */
static bool comes_before(const struct reservation *one, const struct reservation *other)
{
    const uint64_t one_has = less(one->account->vms->granted, one->account->vms->unused);
    const uint64_t other_has = less(other->account->vms->granted, other->account->vms->unused);

    return one_has == other_has ? one->number < other->number : one_has < other_has;
}

static void serve_queue(void)
{
    for (;;) {
        struct reservation *first = NULL;

        for (struct key_vms *vms = LIST_FIRST(&waiting_keys); vms; vms = LIST_NEXT(vms, link)) {
            struct reservation *next = next_of_key(vms);
            if (next && (!first || comes_before(next, first)))
                first = next;
        }
        if (!first || !fits_now(first))
            return;
        set_state(first, GRANTED);
        wake(first);
    }
}

void capacity_serve(void)
{
    HOLD(&mutex);

    serve_queue();
}

static int check_size(uint64_t memory, struct error *err)
{
    if (memory <= usage.memory_max)
        return 0;
    return fail(err, ERROR_BAD_REQUEST, "a VM of %s cannot fit in this server's --max-memory of %s",
                units_format_size(memory).text, units_format_size(usage.memory_max).text);
}

static int check_unread(const struct account *account, struct error *err)
{
    if (account->vms->unread <= unread_limit)
        return 0;
    share_count_refusal(account, RESOURCE_REQUEST_MEMORY);
    return fail(err, ERROR_QUOTA_EXCEEDED,
                "this key's clients have over %s of results still to read (--max-stored)",
                units_format_size(unread_limit).text);
}

static int64_t rate_cost(const struct quotas *quotas)
{
    return quotas->per_minute ? MINUTE / (int64_t)quotas->per_minute : 0;
}

/* The last check is a rate limit (GCRA): each start adds 60 s / per_minute to `paid_until`, and is
 * refused if that would be over 60 s ahead of now. */
static int check_quotas(const struct account *account, const struct quotas *quotas, uint64_t memory,
                        struct error *err)
{
    const struct key_vms *vms = account->vms;

    if (quotas->running && vms->reservations >= quotas->running)
        error_set(err, ERROR_QUOTA_EXCEEDED, "this key may have %" PRIu64 " running at once",
                  quotas->running);
    else if (quotas->memory && vms->reserved + memory > quotas->memory)
        error_set(err, memory > quotas->memory ? ERROR_BAD_REQUEST : ERROR_QUOTA_EXCEEDED,
                  "this key's VMs may have %s of memory in all",
                  units_format_size(quotas->memory).text);
    else if (share_held(account, RESOURCE_APPROVALS) >= AWAITING_APPROVAL_KEY_MAX)
        error_set(err, ERROR_QUOTA_EXCEEDED, "%d of this key's calls await approval",
                  AWAITING_APPROVAL_KEY_MAX);
    else if (quotas->per_minute && vms->paid_until + rate_cost(quotas) > clock_now() + MINUTE)
        error_set(err, ERROR_QUOTA_EXCEEDED, "this key may start %" PRIu64 " a minute",
                  quotas->per_minute);
    else
        return 0;
    share_count_refusal(account, RESOURCE_KEY_QUOTA);
    return -1;
}

static struct reservation *reserve(struct account *account, uint64_t memory,
                                   enum reservation_state state)
{
    struct reservation *reservation = memory_new(1, sizeof(*reservation));

    *reservation = (struct reservation){.account = account, .memory = memory, .wake = -1};
    account->vms->reservations++;
    account->vms->reserved += memory;
    enter_state(reservation, memory == 0 ? GRANTED : state);
    serve_queue();
    return reservation;
}

static void release(struct reservation *reservation)
{
    leave_state(reservation);
    reservation->account->vms->reservations--;
    reservation->account->vms->reserved -= reservation->memory;
    free(reservation);
    serve_queue();
}

/* For a reservation that has just joined the queue: whether there was a place for it. */
static int check_place(struct account *account, struct error *err)
{
    share_charge(account, RESOURCE_QUEUE, -1);
    const int status = share_take(account, RESOURCE_QUEUE, 0, err);
    share_charge(account, RESOURCE_QUEUE, 1);
    return status;
}

struct reservation *capacity_enter(const struct tenant *tenant, uint64_t memory, struct error *err)
{
    if (memory > 0 && usage_check_disk(tenant, err) < 0)
        return NULL;
    return capacity_enter_to_read(tenant, memory, err);
}

struct reservation *capacity_enter_to_read(const struct tenant *tenant, uint64_t memory,
                                           struct error *err)
{
    HOLD(&mutex);
    struct account *account = open_account(tenant);
    struct key_vms *vms = account->vms;

    if (usage.draining) {
        error_set(err, ERROR_DRAINING, "the server is shutting down, and takes no new work");
        return NULL;
    }
    if (check_size(memory, err) < 0 || check_unread(account, err) < 0 ||
        check_quotas(account, &tenant->quotas, memory, err) < 0 ||
        share_take(account, RESOURCE_AUDIT, 0, err) < 0 ||
        (share_held(account, RESOURCE_APPROVALS) > 0 &&
         share_take(account, RESOURCE_APPROVALS, 0, err) < 0))
        return NULL;
    struct reservation *reservation = reserve(account, memory, QUEUED);
    if (reservation->state == QUEUED && check_place(account, err) < 0) {
        release(reservation);
        return NULL;
    }
    reservation->rate_cost = rate_cost(&tenant->quotas);
    vms->paid_until = MAX(vms->paid_until, clock_now()) + reservation->rate_cost;
    return reservation;
}

struct reservation *capacity_adopt(const struct tenant *tenant, uint64_t memory)
{
    HOLD(&mutex);

    return reserve(open_account(tenant), memory, GRANTED);
}

struct reservation *capacity_readmit(const struct tenant *tenant, uint64_t memory)
{
    HOLD(&mutex);
    struct reservation *reservation = reserve(open_account(tenant), memory, QUEUED);

    reservation->promised = true;
    return reservation;
}

void capacity_promise(struct reservation *reservation)
{
    HOLD(&mutex);

    reservation->promised = true;
}

void capacity_refund(struct reservation *reservation)
{
    HOLD(&mutex);

    reservation->account->vms->paid_until -= reservation->rate_cost;
    reservation->rate_cost = 0;
}

/* Waits, without the lock, for wake() or the deadline. */
static int await_wake(struct reservation *reservation, int cancel, int64_t deadline,
                      struct error *err)
{
    reservation->wake = eventfd(0, EFD_CLOEXEC);
    if (reservation->wake < 0)
        return fail_errno(err, "cannot wait for a VM");

    struct pollfd waits[] = {{reservation->wake, POLLIN, 0}, {cancel, POLLIN, 0}};
    pthread_mutex_unlock(&mutex);
    TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)));
    pthread_mutex_lock(&mutex);
    fd_close(&reservation->wake);
    return waits[1].revents ? fail(err, ERROR_INTERRUPTED, "the run was interrupted") : 0;
}

int capacity_await(struct reservation *reservation, int cancel, struct error *err)
{
    HOLD(&mutex);
    const int64_t deadline = clock_now() + wait_limit;

    if (check_size(reservation->memory, err) < 0)
        return -1;
    if (reservation->state == AWAITING_APPROVAL) {
        set_state(reservation, QUEUED);
        serve_queue();
    }
    while (reservation->state == QUEUED && (reservation->promised || clock_now() < deadline)) {
        if (await_wake(reservation, cancel, reservation->promised ? NO_DEADLINE : deadline, err) <
            0)
            return -1;
    }
    if (reservation->state == GRANTED)
        return reservation->promised ? 0 : check_unread(reservation->account, err);
    share_count_refusal(reservation->account, RESOURCE_VM_MEMORY);
    return fail(err, ERROR_OVERLOADED,
                "no memory came free for this key within %s (--max-memory, --queue-timeout): try "
                "again shortly",
                units_format_duration(wait_limit).text);
}

void capacity_await_approval(struct reservation *reservation)
{
    HOLD(&mutex);

    set_state(reservation, AWAITING_APPROVAL);
    serve_queue();
}

/* CPU time cannot run out, so a key may always start one VM. A key therefore waits only for its own
 * starts, however slow another key's image makes that key's. */
static void serve_turns(struct account *account)
{
    for (struct reservation *next; (next = TAILQ_FIRST(&account->vms->awaiting_turn));) {
        if (!share_applies(account) || share_held(account, RESOURCE_STARTS) == 0)
            share_charge(account, RESOURCE_STARTS, 1);
        else if (!share_try(account, RESOURCE_STARTS, 1))
            return;
        TAILQ_REMOVE(&account->vms->awaiting_turn, next, turn_link);
        next->starting = true;
        wake(next);
    }
}

int capacity_await_turn(struct reservation *reservation, int cancel, struct error *err)
{
    HOLD(&mutex);
    struct reservations *waiters = &reservation->account->vms->awaiting_turn;
    int status = 0;

    TAILQ_INSERT_TAIL(waiters, reservation, turn_link);
    serve_turns(reservation->account);
    while (!reservation->starting && status == 0)
        status = await_wake(reservation, cancel, NO_DEADLINE, err);
    if (!reservation->starting)
        TAILQ_REMOVE(waiters, reservation, turn_link);
    return status;
}

void capacity_end_turn(struct reservation *reservation)
{
    HOLD(&mutex);

    if (!reservation->starting)
        return;
    reservation->starting = false;
    share_charge(reservation->account, RESOURCE_STARTS, -1);
    serve_turns(reservation->account);
}

struct account *capacity_account(const struct reservation *reservation)
{
    return reservation->account;
}

void capacity_leave(struct reservation **reservation)
{
    if (!*reservation)
        return;
    capacity_end_turn(*reservation);
    HOLD(&mutex);
    release(TAKE(*reservation));
}

uint64_t capacity_first_vm_wanted(void)
{
    HOLD(&mutex);
    uint64_t smallest = 0;

    for (const struct key_vms *vms = LIST_FIRST(&waiting_keys); vms; vms = LIST_NEXT(vms, link)) {
        const uint64_t size = TAILQ_FIRST(&vms->queue)->memory;

        if (vms->granted == 0 && (!smallest || size < smallest))
            smallest = size;
    }
    return smallest;
}

void capacity_set_unused(const char *key_id, uint64_t bytes)
{
    HOLD(&mutex);
    const struct account *account = account_by_id(key_id);

    if (account && account->vms) {
        usage.unused += bytes - account->vms->unused;
        account->vms->unused = bytes;
    }
    serve_queue();
}

void capacity_count_unread(const struct tenant *tenant, int64_t change)
{
    HOLD(&mutex);

    open_account(tenant)->vms->unread += (uint64_t)change;
}

void capacity_drain(void)
{
    HOLD(&mutex);

    usage.draining = true;
}

struct capacity_usage capacity_usage(void)
{
    HOLD(&mutex);

    return usage;
}
