/* Each process of a test's tree holds a pipe open, so end of file there means that all are gone. */
#include "vmm/base/reaper.h"

#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"

#define TIMEOUT_SECONDS 60
#define DAEMON_DEPTH 3

static _Noreturn void linger(void)
{
    sleep(2 * TIMEOUT_SECONDS);
    _exit(0);
}

/* Leaves a chain of processes that ignore SIGTERM, each in its own session, the first an orphan. */
static void start_daemons(int ready)
{
    if (fork() != 0)
        return;
    if (fork() != 0)
        _exit(0);
    signal(SIGTERM, SIG_IGN);
    for (int depth = 0; depth < DAEMON_DEPTH; depth++) {
        setsid();
        if (fork() != 0)
            linger();
    }
    (void)!write(ready, "", 1);
    linger();
}

/* Exits with 7 once its daemons run, unless it is to stay. */
static _Noreturn void run_under_reaper(pid_t parent, int held, bool stays)
{
    int ready[2];
    char byte;

    if (reaper_enter(parent) < 0 || pipe(ready) < 0)
        _exit(1);
    start_daemons(ready[1]);
    if (read(ready[0], &byte, 1) != 1 || write(held, "", 1) != 1)
        _exit(1);
    if (stays)
        linger();
    _exit(7);
}

/* With `middle`, the child is not the reaper but its parent, and leads a process group. */
static int start_tree(struct child *child, bool stays, bool middle)
{
    pid_t parent = getpid();
    int ends[2];
    char byte;

    assert_int_equal(pipe(ends), 0);
    child->pid = fork();
    if (child->pid == 0 && middle) {
        parent = getpid();
        if (setpgid(0, 0) < 0 || fork() != 0)
            linger();
    }
    if (child->pid == 0)
        run_under_reaper(parent, ends[1], stays);
    child->pidfd = (int)syscall(SYS_pidfd_open, child->pid, 0);
    close(ends[1]);
    assert_int_equal(read(ends[0], &byte, 1), 1);
    return ends[0];
}

static bool all_are_gone(int held, int milliseconds)
{
    return poll(&(struct pollfd){held, POLLIN, 0}, 1, milliseconds) == 1;
}

static void daemons_end_with_the_program(UNUSED void **state)
{
    struct child child;
    SCOPED_FD int held = start_tree(&child, false, false);

    assert_int_equal(child_wait(&child, NO_DEADLINE), 7);
    assert_true(all_are_gone(held, 0));
}

static void daemons_end_before_a_stop_returns(UNUSED void **state)
{
    struct child child;
    SCOPED_FD int held = start_tree(&child, true, false);

    assert_false(all_are_gone(held, 0));
    reaper_stop(&child);
    assert_true(all_are_gone(held, 0));
}

static void daemons_end_when_the_parent_is_killed(UNUSED void **state)
{
    for (int whole_group = 0; whole_group < 2; whole_group++) {
        SCOPED_CHILD struct child child;
        SCOPED_FD int held = start_tree(&child, true, true);

        assert_int_equal(kill(whole_group ? -child.pid : child.pid, SIGKILL), 0);
        assert_true(all_are_gone(held, TIMEOUT_SECONDS * 1000));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(daemons_end_with_the_program),
        cmocka_unit_test(daemons_end_before_a_stop_returns),
        cmocka_unit_test(daemons_end_when_the_parent_is_killed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
