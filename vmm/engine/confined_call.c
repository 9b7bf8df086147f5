#include "vmm/engine/confined_call.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/jail/jail.h"

static int close_all_but(int first, int second)
{
    const unsigned low = (unsigned)MIN(first, second);
    const unsigned high = (unsigned)MAX(first, second);

    if ((low > 0 && close_range(0, low - 1, 0) < 0) ||
        (high > low + 1 && close_range(low + 1, high - 1, 0) < 0))
        return -1;
    return close_range(high + 1, ~0U, 0);
}

/* Writes one struct error to `report`. Its code is ERROR_NONE if the call worked. */
static _Noreturn void run_child(const struct confined_call *call, int report)
{
    struct error err = {0};
    sigset_t all;

    /* The parent's signal handlers would use descriptors that are closed here. */
    sigfillset(&all);
    if (sigprocmask(SIG_SETMASK, &all, NULL) < 0 || close_all_but(call->fd, report) < 0 ||
        child_die_with_parent(report) < 0)
        error_set_errno(&err, "cannot confine a process");
    else if (jail_confine_self(&err) == 0 && call->run(call->context, &err) == 0)
        err.code = ERROR_NONE;
    _exit(fd_write_all(report, &err, sizeof(err)) < 0 ? EXIT_FAILURE : 0);
}

int confined_call(const struct confined_call *call, struct error *err)
{
    SCOPED_CHILD struct child child = CHILD_NONE;
    struct error answer;
    int ends[2];

    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return fail_errno(err, "cannot start a process to talk to the guest");
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];
    const pid_t pid = child_fork(&child);
    if (pid == 0)
        run_child(call, writer);
    if (pid < 0)
        return fail_errno(err, "cannot start a process to talk to the guest");
    const int status = child_wait(&child, clock_now() + call->time_limit);
    if (status < 0)
        return fail_errno(err, "cannot wait for the process that talks to the guest");
    if (status > 0 || read(reader, &answer, sizeof(answer)) != sizeof(answer))
        return fail(err, ERROR_HOST_ERROR,
                    "the process that talks to the guest gave status %d, and no result", status);
    if (answer.code == ERROR_NONE)
        return 0;
    return fail(err, answer.code == ERROR_WARM_UP_FAILED ? answer.code : ERROR_HOST_ERROR, "%.*s",
                ERROR_MESSAGE_MAX - 1, answer.message);
}
