#include "vmm/base/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"

#define START_STACK_SIZE (32 * KIB)

/* What the parent prepares for the child. */
struct start {
    const struct child_spec *spec;
    int null;
    int reader; /* the ends of a pipe: an errno goes down it, and a successful exec closes it */
    int writer;
};

/* Copies a descriptor to `lowest` or above, unless it is there already. */
static int move_up(int *fd, int lowest)
{
    if (*fd < 0 || *fd >= lowest)
        return 0;
    const int moved = fcntl(*fd, F_DUPFD_CLOEXEC, lowest);
    if (moved < 0)
        return -1;
    *fd = moved;
    return 0;
}

int child_install_fds(const int *fds, size_t count, int null, int *const *kept)
{
    int sources[CHILD_FDS_MAX];

    if (count <= STDERR_FILENO || count > CHILD_FDS_MAX) {
        errno = EINVAL;
        return -1;
    }
    /* First clear every source out of the range that dup2() will overwrite. */
    for (; *kept; kept++) {
        if (move_up(*kept, (int)count) < 0)
            return -1;
    }
    for (size_t i = 0; i < count; i++) {
        sources[i] = fds[i] < 0 ? null : fds[i];
        if (move_up(&sources[i], (int)count) < 0)
            return -1;
    }
    for (size_t i = 0; i < count; i++) {
        if (dup2(sources[i], (int)i) < 0)
            return -1;
    }
    return close_range((unsigned)count, ~0U, CLOSE_RANGE_CLOEXEC);
}

int child_die_with_parent(int report)
{
    struct pollfd no_reader = {.fd = report};

    if (prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) < 0)
        return -1;
    errno = ESRCH;
    return poll(&no_reader, 1, 0) == 0 ? 0 : -1;
}

static void reset_signals(bool shares_terminal)
{
    for (int number = 1; number < NSIG; number++) {
        const bool from_terminal = number == SIGHUP || number == SIGINT || number == SIGQUIT;

        /* Keep the effect of nohup. */
        if (signal(number, SIG_DFL) == SIG_IGN && from_terminal && shares_terminal)
            signal(number, SIG_IGN);
    }
}

static int set_up_child(struct start *start)
{
    const struct child_spec *spec = start->spec;
    int *const kept[] = {&start->writer, NULL};
    sigset_t none;

    close(start->reader);
    reset_signals(spec->shares_terminal);
    if ((!spec->shares_terminal && setsid() < 0) ||
        (spec->prepare && spec->prepare(spec->argument) < 0) ||
        (!spec->outlives_parent && child_die_with_parent(start->writer) < 0) ||
        (spec->folder && chdir(spec->folder) < 0) ||
        child_install_fds(spec->fds, spec->fd_count, start->null, kept) < 0)
        return -1;
    sigemptyset(&none);
    return sigprocmask(SIG_SETMASK, &none, NULL);
}

/* Shares the parent's memory, so it must not allocate or lock. A successful exec never leaves this
 * frame, and AddressSanitizer's marks for it would stay on the parent's stack. */
__attribute__((no_sanitize_address)) static int run_child(void *argument)
{
    struct start start = *(const struct start *)argument;
    const struct child_spec *spec = start.spec;

    if (set_up_child(&start) == 0)
        (spec->search_path ? execvpe : execve)(spec->program, (char *const *)spec->argv,
                                               spec->env ? (char *const *)spec->env : environ);
    const int cause = errno;
    (void)!write(start.writer, &cause, sizeof(cause));
    return 127;
}

/* Signals are blocked, so that none of our handlers runs in the child. */
static int clone_child(struct start *start, struct child *child)
{
    _Alignas(16) char stack[START_STACK_SIZE];
    const int sharing = (start->spec->prepare ? 0 : CLONE_VM | CLONE_VFORK) |
                        (start->spec->is_sibling ? CLONE_PARENT : 0);
    int pidfd = -1;
    sigset_t all;
    sigset_t before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const pid_t pid =
        clone(run_child, stack + sizeof(stack), sharing | CLONE_PIDFD | SIGCHLD, start, &pidfd);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pid < 0)
        return -1;
    *child = (struct child){.pid = pid, .pidfd = pidfd};
    return 0;
}

int child_spawn(const struct child_spec *spec, struct child *child, struct error *err)
{
    SCOPED_FD int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    int ends[2];
    int cause = 0;

    *child = CHILD_NONE;
    if (null < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot start %s", spec->program);
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];
    if (clone_child(&(struct start){spec, null, reader, writer}, child) < 0)
        return fail_errno(err, "cannot start %s", spec->program);
    fd_close(&writer);
    const ssize_t size = fd_read_full(reader, &cause, sizeof(cause));
    if (size == 0)
        return 0;
    if (size > 0)
        errno = cause;
    if (!spec->is_sibling)
        child_destroy(child);
    return fail_errno(err, "cannot run %s", spec->program);
}

pid_t child_fork(struct child *child)
{
    const pid_t pid = fork();

    *child =
        (struct child){.pid = pid, .pidfd = pid > 0 ? (int)syscall(SYS_pidfd_open, pid, 0) : -1};
    if (pid <= 0 || child->pidfd >= 0)
        return pid;
    const int cause = errno;
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
    errno = cause;
    return -1;
}

int child_wait(struct child *child, int64_t deadline)
{
    siginfo_t info = {0};

    if (deadline != NO_DEADLINE && fd_wait(child->pidfd, POLLIN, deadline) < 0)
        return -1;
    long status = TEMP_FAILURE_RETRY(waitid(P_PIDFD, (id_t)child->pidfd, &info, WEXITED | __WALL));
    fd_close(&child->pidfd);
    if (status < 0)
        return -1;
    return info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
}

void child_kill(const struct child *child)
{
    if (child->pidfd >= 0)
        syscall(SYS_pidfd_send_signal, child->pidfd, SIGKILL, NULL, 0);
}

void child_destroy(struct child *child)
{
    int saved = errno;

    child_kill(child);
    if (child->pidfd >= 0)
        child_wait(child, NO_DEADLINE);
    errno = saved;
}
