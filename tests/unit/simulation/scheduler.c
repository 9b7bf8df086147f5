#include "tests/unit/simulation/scheduler.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "vmm/base/clock.h"
#include "vmm/base/macros.h"

#define TASKS_MAX 3
#define STACK_SIZE (256 * KIB)
/* More rounds than it takes to read the largest frame. */
#define BUSY_ROUNDS_MAX 20000
/* The calendar's time when the simulated clock read 0. */
#define BOOTED_AT (1800000000 * SECOND)

static struct task {
    void (*body)(void); /* NULL in a free slot */
    ucontext_t context;
    int64_t wake_at;
} tasks[TASKS_MAX];
static _Alignas(16) char stacks[TASKS_MAX][STACK_SIZE];
static struct task *running; /* NULL while the test itself is */
static ucontext_t test;
static unsigned rounds; /* that the tasks have done since the test last ran */
static int64_t now = 1000 * SECOND;

int __real_poll(struct pollfd *waits, nfds_t count, int timeout);
int __wrap_poll(struct pollfd *waits, nfds_t count, int timeout);
int __wrap___poll_chk(struct pollfd *waits, nfds_t count, int timeout, size_t size);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);

void check_failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

static void run_task(void)
{
    running->body();
    running->body = NULL;
    rounds++;
}

void scheduler_start(void (*body)(void))
{
    static ucontext_t model;

    /* cppcheck-suppress getcontextCalled ; threads would make the order of events vary */
    check(getcontext(&model) == 0);
    size_t slot = 0;
    while (tasks[slot].body)
        check(++slot < TASKS_MAX);

    struct task *task = &tasks[slot];
    *task = (struct task){body, .context = model};
    task->context.uc_stack = (stack_t){.ss_sp = stacks[slot], .ss_size = STACK_SIZE};
    task->context.uc_link = &test;
    /* cppcheck-suppress makecontextCalled ; threads would make the order of events vary */
    makecontext(&task->context, run_task, 0);
    /* Otherwise ASan would forget the stack's red zones at every switch. */
    task->context.uc_stack = (stack_t){0};
}

bool scheduler_has_tasks(void)
{
    for (size_t i = 0; i < TASKS_MAX; i++) {
        if (tasks[i].body)
            return true;
    }
    return false;
}

/* Runs the tasks until all of them wait. Returns the time at which the first will wake. */
static int64_t settle(void)
{
    int64_t next;
    unsigned before;

    rounds = 0;
    do {
        before = rounds;
        next = NO_DEADLINE;
        for (size_t i = 0; i < TASKS_MAX; i++) {
            running = &tasks[i];
            if (tasks[i].body)
                /* cppcheck-suppress swapcontextCalled ; threads would make the order of events vary
                 */
                check(swapcontext(&test, &tasks[i].context) == 0);
            if (tasks[i].body)
                next = MIN(next, tasks[i].wake_at);
        }
    } while (rounds != before);
    running = NULL;
    return next;
}

void scheduler_run(int64_t span)
{
    const int64_t end = now + span;

    for (int64_t next = settle(); now < end; next = settle())
        now = MIN(next, end);
}

int __wrap_poll(struct pollfd *waits, nfds_t count, int timeout)
{
    const int64_t deadline = timeout < 0 ? NO_DEADLINE : now + timeout * MILLISECOND;
    int ready;

    while ((ready = __real_poll(waits, count, 0)) == 0 && now < deadline) {
        if (running) {
            running->wake_at = deadline;
            /* cppcheck-suppress swapcontextCalled ; threads would make the order of events vary */
            check(swapcontext(&running->context, &test) == 0);
            continue;
        }
        const int64_t next = settle();
        if (__real_poll(waits, count, 0) == 0)
            now = MIN(next, deadline);
        check(now != NO_DEADLINE);
    }
    if (running)
        check(++rounds < BUSY_ROUNDS_MAX);
    return ready;
}

int __wrap___poll_chk(struct pollfd *waits, nfds_t count, int timeout, size_t size)
{
    check(count <= size / sizeof(*waits));
    return __wrap_poll(waits, count, timeout);
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    const int64_t value = now + (clock == CLOCK_REALTIME ? BOOTED_AT : 0);

    *time = (struct timespec){value / SECOND, value % SECOND};
    return 0;
}
