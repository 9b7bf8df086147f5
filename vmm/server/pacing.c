/* This is a rate limit (GCRA): CPU time moves an account's `cpu_paid_until` forward, and the
 * account waits while that is more than BURST ahead of now. */
#include "vmm/server/pacing.h"

#include <poll.h>
#include <sched.h>

#include "vmm/base/fd.h"
#include "vmm/base/thread.h"

/* A key may use one part in this many of the CPUs. Most of their time is for the guests. */
#define CPU_PARTS 4
/* What a request costs outside its own thread: the connection, and starting the thread. */
#define REQUEST_COST (MILLISECOND / 5)
#define BURST (100 * MILLISECOND)
/* A request is refused if it would wait this long, behind at least this many others. */
#define WAIT_MAX (2 * SECOND)
#define WAITING_MIN 16
/* A refusal waits too, or a client that retries at once would use the CPUs all the same. */
#define REFUSAL_DELAY (250 * MILLISECOND)
#define BRIEF_WAIT (100 * MILLISECOND)
/* So an account recovers this soon after a flood. */
#define DEBT_MAX (10 * SECOND)
/* A key counts as active for this long after a request. */
#define ACTIVE_TIME (60 * SECOND)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* The last two keys to make a request, the later one first. */
static struct {
    const struct account *account;
    int64_t active_until;
} recent[2];
static _Thread_local int64_t thread_time_charged;

unsigned pacing_cpu_count(void)
{
    static atomic_uint count;
    cpu_set_t cpus;

    if (!count)
        count = sched_getaffinity(0, sizeof(cpus), &cpus) < 0 ? CPU_SETSIZE
                                                              : (unsigned)CPU_COUNT(&cpus);
    return count;
}

static void note_active(const struct account *account)
{
    HOLD(&mutex);

    if (recent[0].account != account)
        recent[1] = recent[0];
    recent[0].account = account;
    recent[0].active_until = clock_now() + ACTIVE_TIME;
}

/* Returns when the account may go on. */
static int64_t charge(struct account *account, int64_t extra)
{
    if (!share_applies(account))
        return 0;
    const int64_t thread_time = clock_read(CLOCK_THREAD_CPUTIME_ID);
    const int64_t cost = thread_time - thread_time_charged + extra;
    thread_time_charged = thread_time;

    HOLD(&mutex);
    const int64_t now = clock_now();
    const int64_t start = MAX(account->cpu_paid_until, now);
    if (recent[recent[0].account == account].active_until < now)
        return 0;
    account->cpu_paid_until = MIN(start + cost * CPU_PARTS / pacing_cpu_count(), now + DEBT_MAX);
    return start - BURST;
}

/* Returns false if the client has left. */
static bool wait_until(int gone, int64_t time)
{
    return time <= clock_now() || fd_wait(gone, POLLIN, time) < 0;
}

static bool has_backlog(const struct account *account)
{
    HOLD(&mutex);

    return account->cpu_paid_until > clock_now() + WAIT_MAX &&
           share_held(account, RESOURCE_CPU) >= WAITING_MIN;
}

int pacing_begin(struct account *account, int gone, struct error *err)
{
    note_active(account);
    if (!has_backlog(account)) {
        share_charge(account, RESOURCE_CPU, 1);
        const bool stayed = wait_until(gone, charge(account, REQUEST_COST));
        share_charge(account, RESOURCE_CPU, -1);
        return stayed ? 0 : fail(err, ERROR_CLIENT_GONE, "the client has gone");
    }
    wait_until(gone, clock_now() + REFUSAL_DELAY);
    share_count_refusal(account, RESOURCE_CPU);
    return fail(err, ERROR_QUOTA_EXCEEDED,
                "this key's requests have their share of the server's CPU time (1/%d of its "
                "CPUs): send fewer at once",
                CPU_PARTS);
}

void pacing_begin_briefly(struct account *account, int gone)
{
    const int64_t turn = charge(account, REQUEST_COST);

    wait_until(gone, MIN(turn, clock_now() + BRIEF_WAIT));
}

void pacing_continue(struct account *account, int gone, int64_t expected)
{
    wait_until(gone, charge(account, expected));
    thread_time_charged += expected;
}

void pacing_add(struct account *account, int64_t cost)
{
    charge(account, cost);
}

int64_t pacing_charge(struct account *account)
{
    return charge(account, 0);
}
