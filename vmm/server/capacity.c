#include "vmm/server/capacity.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"

#define MINUTE (60 * SECOND)
/* For each key. A run that awaits approval holds no VM, but it does hold a thread and a request. */
#define AWAITING_APPROVAL_MAX 100

/* One key's usage. It survives reloads of the keys. */
struct account {
    char id[sizeof(((struct tenant *)NULL)->id)];
    uint64_t reservations;
    uint64_t awaiting_approval;
    uint64_t memory;
    uint64_t unread;
    int64_t paid_until; /* for the rate limit: see check_quotas() */
    struct account *next;
};

enum reservation_state {
    AWAITING_APPROVAL,
    QUEUED,
    GRANTED
};

struct reservation {
    TAILQ_ENTRY(reservation) link;
    struct account *account;
    uint64_t memory;
    enum reservation_state state;
    bool promised;
    int wake; /* its waiter's eventfd, or -1 */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, reservation) queue = TAILQ_HEAD_INITIALIZER(queue);
static struct account *accounts;
static struct capacity_usage usage;
static size_t queue_limit;
static int64_t wait_limit;
static uint64_t unread_limit;
static bool draining;

void capacity_configure(uint64_t memory, size_t queue_max, int64_t timeout, uint64_t unread_max)
{
    usage.memory_max = memory;
    queue_limit = queue_max;
    wait_limit = timeout;
    unread_limit = unread_max;
}

static struct account *find_account(const char *id)
{
    struct account *account = accounts;

    while (account && strcmp(account->id, id) != 0)
        account = account->next;
    if (account)
        return account;
    account = memory_new(1, sizeof(*account));
    memcpy(account->id, id, sizeof(account->id));
    account->next = accounts;
    return accounts = account;
}

/* Adds the reservation to the totals for its state, or removes it if `sign` is -1. */
static void tally(struct reservation *reservation, int sign)
{
    if (reservation->state == GRANTED) {
        usage.running += (size_t)sign;
        usage.memory += (uint64_t)sign * reservation->memory;
    } else if (reservation->state == AWAITING_APPROVAL) {
        usage.awaiting_approval += (size_t)sign;
        reservation->account->awaiting_approval += (uint64_t)sign;
    } else if (sign > 0) {
        usage.queued++;
        TAILQ_INSERT_TAIL(&queue, reservation, link);
    } else {
        usage.queued--;
        TAILQ_REMOVE(&queue, reservation, link);
    }
}

static void set_state(struct reservation *reservation, enum reservation_state state)
{
    tally(reservation, -1);
    reservation->state = state;
    tally(reservation, 1);
}

static bool fits(uint64_t memory)
{
    return usage.memory <= usage.memory_max && memory <= usage.memory_max - usage.memory;
}

/* Grants memory strictly in queue order, so that small VMs cannot starve a large one. */
static void serve_queue(void)
{
    for (struct reservation *first; (first = TAILQ_FIRST(&queue)) && fits(first->memory);) {
        set_state(first, GRANTED);
        if (first->wake >= 0)
            eventfd_write(first->wake, 1);
    }
}

static int check_server(uint64_t memory, struct error *err)
{
    if (draining)
        return fail(err, ERROR_DRAINING, "the server is shutting down, and takes no new work");
    if (memory > usage.memory_max)
        return fail(err, ERROR_BAD_REQUEST,
                    "a VM of %s cannot fit in this server's --max-memory of %s",
                    units_format_size(memory).text, units_format_size(usage.memory_max).text);
    if ((usage.queued > 0 || !fits(memory)) && usage.queued >= queue_limit)
        return fail(err, ERROR_OVERLOADED,
                    "the server's memory and queue are full: try again shortly");
    return 0;
}

static int check_unread(const struct account *account, struct error *err)
{
    if (account->unread <= unread_limit)
        return 0;
    return fail(err, ERROR_QUOTA_EXCEEDED,
                "this key's clients have over %s of results still to read",
                units_format_size(unread_limit).text);
}

/*
 * The last check is a rate limit (GCRA): each start adds 60 s / per_minute to `paid_until`, and is
 * refused if that would be over 60 s ahead of now. It charges for the start, so it must stay last.
 */
static int check_quotas(struct account *account, const struct quotas *quotas, uint64_t memory,
                        struct error *err)
{
    const int64_t now = clock_now();

    if (quotas->running && account->reservations >= quotas->running)
        return fail(err, ERROR_QUOTA_EXCEEDED, "this key may have %" PRIu64 " running at once",
                    quotas->running);
    if (quotas->memory && account->memory + memory > quotas->memory)
        return fail(err, memory > quotas->memory ? ERROR_BAD_REQUEST : ERROR_QUOTA_EXCEEDED,
                    "this key's VMs may have %s of memory in all",
                    units_format_size(quotas->memory).text);
    if (account->awaiting_approval >= AWAITING_APPROVAL_MAX)
        return fail(err, ERROR_QUOTA_EXCEEDED, "%d of this key's calls await approval",
                    AWAITING_APPROVAL_MAX);
    if (!quotas->per_minute)
        return 0;
    const int64_t paid = MAX(account->paid_until, now) + MINUTE / (int64_t)quotas->per_minute;
    if (paid > now + MINUTE)
        return fail(err, ERROR_QUOTA_EXCEEDED, "this key may start %" PRIu64 " a minute",
                    quotas->per_minute);
    account->paid_until = paid;
    return 0;
}

static struct reservation *reserve(struct account *account, uint64_t memory,
                                   enum reservation_state state)
{
    struct reservation *reservation = memory_new(1, sizeof(*reservation));

    *reservation =
        (struct reservation){.account = account, .memory = memory, .state = state, .wake = -1};
    account->reservations++;
    account->memory += memory;
    tally(reservation, 1);
    serve_queue();
    return reservation;
}

struct reservation *capacity_enter(const struct tenant *tenant, uint64_t memory, struct error *err)
{
    HOLD(&mutex);
    struct account *account = find_account(tenant->id);

    if (check_server(memory, err) < 0 || check_unread(account, err) < 0 ||
        check_quotas(account, &tenant->quotas, memory, err) < 0)
        return NULL;
    return reserve(account, memory, QUEUED);
}

struct reservation *capacity_adopt(const struct tenant *tenant, uint64_t memory)
{
    HOLD(&mutex);

    return reserve(find_account(tenant->id), memory, GRANTED);
}

struct reservation *capacity_readmit(const struct tenant *tenant, uint64_t memory)
{
    HOLD(&mutex);
    struct reservation *reservation = reserve(find_account(tenant->id), memory, QUEUED);

    reservation->promised = true;
    return reservation;
}

void capacity_promise(struct reservation *reservation)
{
    HOLD(&mutex);
    reservation->promised = true;
}

int capacity_await(struct reservation *reservation, int cancel, struct error *err)
{
    HOLD(&mutex);

    if (reservation->state == AWAITING_APPROVAL) {
        set_state(reservation, QUEUED);
        serve_queue();
    }
    if (reservation->state == GRANTED)
        return reservation->promised ? 0 : check_unread(reservation->account, err);
    reservation->wake = eventfd(0, EFD_CLOEXEC);
    if (reservation->wake < 0)
        return fail_errno(err, "cannot wait for memory");

    struct pollfd waits[] = {{reservation->wake, POLLIN, 0}, {cancel, POLLIN, 0}};
    const int64_t deadline = reservation->promised ? NO_DEADLINE : clock_now() + wait_limit;
    pthread_mutex_unlock(&mutex);
    TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)));
    pthread_mutex_lock(&mutex);
    fd_close(&reservation->wake);
    if (waits[1].revents)
        return fail(err, ERROR_INTERRUPTED, "the run was interrupted");
    if (reservation->state == GRANTED)
        return reservation->promised ? 0 : check_unread(reservation->account, err);
    return fail(err, ERROR_OVERLOADED, "no memory came free within %s: try again shortly",
                units_format_duration(wait_limit).text);
}

void capacity_await_approval(struct reservation *reservation)
{
    HOLD(&mutex);

    set_state(reservation, AWAITING_APPROVAL);
    serve_queue();
}

void capacity_leave(struct reservation **reservation)
{
    if (!*reservation)
        return;
    HOLD(&mutex);
    tally(*reservation, -1);
    (*reservation)->account->reservations--;
    (*reservation)->account->memory -= (*reservation)->memory;
    free(TAKE(*reservation));
    serve_queue();
}

void capacity_count_unread(const struct tenant *tenant, int64_t change)
{
    HOLD(&mutex);

    find_account(tenant->id)->unread += (uint64_t)change;
}

void capacity_drain(void)
{
    HOLD(&mutex);

    draining = true;
}

struct capacity_usage capacity_usage(void)
{
    HOLD(&mutex);
    struct capacity_usage now = usage;

    now.draining = draining;
    return now;
}
