#include "vmm/verify/private_host.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/message.h"

/* Formatted before clone(), because the child of a threaded program must not allocate. */
struct plan {
    pid_t parent;
    bool maps_ids;
    char users[48];
    char groups[48];
    private_host_set_up *set_up;
    const void *argument;
};

void private_host_close(struct private_host *host)
{
    child_destroy(&host->holder);
    fd_close(&host->fd);
}

/* Sends 0 or an errno to `report`, and then waits to be killed. */
static _Noreturn void hold(const struct plan *plan, int report)
{
    struct message_fds made = {{-1}, 0};
    const bool is_ready =
        prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == plan->parent &&
        (!plan->maps_ids || (fd_write_text(AT_FDCWD, "/proc/self/setgroups", "deny") >= 0 &&
                             fd_write_text(AT_FDCWD, "/proc/self/uid_map", plan->users) >= 0 &&
                             fd_write_text(AT_FDCWD, "/proc/self/gid_map", plan->groups) >= 0)) &&
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
        plan->set_up(plan->argument, &made.fds[0]) == 0;
    const int cause = is_ready ? 0 : errno;

    made.count = made.fds[0] >= 0;
    /* Close every descriptor: a copy of a probe's stdin pipe would keep that probe from exiting. */
    if (message_send(report, &cause, sizeof(cause), &made, 0) == 0 && close_range(0, ~0U, 0) == 0 &&
        is_ready)
        pause();
    _exit(0);
}

int private_host_open(struct private_host *host, int flags, private_host_set_up *set_up,
                      const void *argument, struct error *err)
{
    /* Anyone but root needs a user namespace in order to mount. */
    struct plan plan = {getpid(), geteuid() != 0, .set_up = set_up, .argument = argument};
    SCOPED_MESSAGE_FDS struct message_fds made = {0};
    int cause = ECHILD;
    int ends[2];

    host->flags = flags | CLONE_NEWNS | (plan.maps_ids ? CLONE_NEWUSER : 0);
    snprintf(plan.users, sizeof(plan.users), "%u %u 1", geteuid(), geteuid());
    snprintf(plan.groups, sizeof(plan.groups), "%u %u 1", getegid(), getegid());
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot make a socket pair");
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];
    host->holder.pid = (pid_t)syscall(SYS_clone, host->flags | CLONE_PIDFD | SIGCHLD, NULL,
                                      &host->holder.pidfd, NULL, NULL);
    if (host->holder.pid == 0)
        hold(&plan, writer);
    if (host->holder.pid < 0)
        return fail_errno(err, "cannot make private namespaces");
    fd_close(&writer);
    if (message_receive(reader, &cause, sizeof(cause), &made, 0) >= 0)
        errno = cause;
    host->fd = made.count ? fd_take(&made.fds[0]) : -1;
    return cause ? fail_errno(err, "cannot set up private namespaces") : 0;
}

int private_host_enter(const struct private_host *host)
{
    return setns(host->holder.pidfd, host->flags);
}
