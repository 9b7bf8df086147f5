#include "vmm/verify/small_disk.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/verify/values.h"

/* Anyone but root needs a user namespace in order to mount. */
static int namespace_flags(void)
{
    return geteuid() == 0 ? CLONE_NEWNS : CLONE_NEWNS | CLONE_NEWUSER;
}

/* Formatted before clone(), because the child of a threaded program must not allocate. */
struct mount_plan {
    bool maps_ids;
    char users[48];
    char groups[48];
    char options[48];
};

/* Writes 0 or an errno to `report`, and then waits to be killed. */
static _Noreturn void mount_and_wait(const struct mount_plan *plan, const char *mount_point,
                                     pid_t parent, int report)
{
    const bool mounted =
        prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
        (!plan->maps_ids || (fd_write_text(AT_FDCWD, "/proc/self/setgroups", "deny") >= 0 &&
                             fd_write_text(AT_FDCWD, "/proc/self/uid_map", plan->users) >= 0 &&
                             fd_write_text(AT_FDCWD, "/proc/self/gid_map", plan->groups) >= 0)) &&
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
        mount("none", mount_point, "tmpfs", MS_NOSUID | MS_NODEV, plan->options) == 0;
    const int cause = mounted ? 0 : errno;

    /* Close every descriptor: a copy of a probe's stdin pipe would keep that probe from exiting. */
    if (fd_write_all(report, &cause, sizeof(cause)) == 0 && close_range(0, ~0U, 0) == 0 && mounted)
        pause();
    _exit(0);
}

int small_disk_mount(struct child *holder, const char *mount_point, struct error *err)
{
    struct mount_plan plan = {.maps_ids = namespace_flags() & CLONE_NEWUSER};
    const pid_t parent = getpid();
    int cause = ECHILD;
    int ends[2];

    snprintf(plan.users, sizeof(plan.users), "%u %u 1", geteuid(), geteuid());
    snprintf(plan.groups, sizeof(plan.groups), "%u %u 1", getegid(), getegid());
    snprintf(plan.options, sizeof(plan.options), "size=%zu,mode=700", (size_t)SMALL_DISK_SIZE);
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot make a pipe");
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];
    holder->pid = (pid_t)syscall(SYS_clone, namespace_flags() | CLONE_PIDFD | SIGCHLD, NULL,
                                 &holder->pidfd, NULL, NULL);
    if (holder->pid == 0)
        mount_and_wait(&plan, mount_point, parent, writer);
    if (holder->pid < 0)
        return fail_errno(err, "cannot make a mount namespace");
    fd_close(&writer);
    if (fd_read_full(reader, &cause, sizeof(cause)) >= 0)
        errno = cause;
    return cause ? fail_errno(err, "cannot mount a private tmpfs") : 0;
}

int small_disk_enter(const struct child *holder)
{
    return setns(holder->pidfd, namespace_flags());
}

int small_disk_fill(const struct child *holder, const char *mount_point, uint64_t left,
                    struct error *err)
{
    SCOPED_JSON json_object *path = new_text("/proc/%d/root%s/filler", holder->pid, mount_point);
    SCOPED_FD int fd = open(json_text(path), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    struct statfs info;

    if (fd < 0 || fstatfs(fd, &info) < 0)
        return fail_errno(err, "cannot open the private tmpfs");
    if (info.f_blocks * (uint64_t)info.f_frsize != SMALL_DISK_SIZE)
        return fail(err, ERROR_HOST_ERROR, "%s is not the private tmpfs, so it is not filled",
                    mount_point);
    if (fallocate(fd, 0, 0, (off_t)(info.f_bavail * (uint64_t)info.f_frsize - left)) < 0)
        return fail_errno(err, "cannot fill the private tmpfs");
    return 0;
}
