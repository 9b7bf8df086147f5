#include "vmm/base/reaper.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"

/* The highest value that the kernel allows for pid_max. */
#define PID_LIMIT (4 * 1024 * 1024)
/* Only a descendant that is stuck in the kernel makes a reaper take this long. */
#define STOP_TIMEOUT (10 * SECOND)

/* A child counts until it is reaped, so its id cannot pass to another process after this check. */
static bool has_child(idtype_t type, pid_t pid)
{
    siginfo_t info;

    return waitid(type, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

static pid_t read_pid_max(void)
{
    char text[16] = "";
    pid_t value = 0;

    fd_read_text(AT_FDCWD, "/proc/sys/kernel/pid_max", text, sizeof(text));
    for (const char *digit = text; *digit >= '0' && *digit <= '9' && value < PID_LIMIT; digit++)
        value = value * 10 + (*digit - '0');
    return value ? value : PID_LIMIT;
}

/*
 * Tries process ids in the order in which the kernel hands them out, starting from our own. A
 * killed child's children become ours, and have later ids, so this usually ends within a few steps.
 * /proc is not listed, since hidepid hides some of a user's own processes, such as ssh-agent.
 */
static void kill_descendants(void)
{
    const pid_t pid_max = read_pid_max();
    pid_t pid = getpid();
    bool any_left = has_child(P_ALL, 0);

    /* A whole round with no kill leaves only children that we may not signal. */
    for (pid_t misses = 0; any_left && misses < pid_max; misses++) {
        pid = pid % pid_max + 1;
        if (!has_child(P_PID, pid) || kill(pid, SIGKILL) < 0)
            continue;
        waitpid(pid, NULL, __WALL);
        any_left = has_child(P_ALL, 0);
        misses = 0;
    }
}

/* Reaps orphans until SIGTERM arrives, or `child` has exited and, with `wait_for_all`, every other
 * descendant too. Returns the status to exit with. */
static int wait_for_end(pid_t child, bool wait_for_all)
{
    sigset_t awaited;
    int result = -1;
    int status;

    sigemptyset(&awaited);
    sigaddset(&awaited, SIGCHLD);
    sigaddset(&awaited, SIGTERM);
    while (sigwaitinfo(&awaited, NULL) != SIGTERM) {
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
            if (ended == child && result < 0)
                result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        }
        if (result >= 0 && !(wait_for_all && has_child(P_ALL, 0)))
            return result;
    }
    return 128 + SIGKILL;
}

static _Noreturn void become_reaper(pid_t child, bool wait_for_all)
{
    /*
     * Survive a SIGKILL to our parent's process group. The child stays in that group, since it may
     * need the terminal. Leaving only the group would not do: when a process exits whose parent is
     * in another group of the same session, the kernel may send its whole group SIGHUP. This fails
     * only if we lead a group of our own already.
     */
    setsid();
    /* Survive a SIGKILL that is sent to every process with mayfly's name. */
    prctl(PR_SET_NAME, "reaper", 0, 0, 0);
    /* Our memory is a copy of the parent's, which may hold secrets. */
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
    close_range(0, ~0U, 0);
    const int status = wait_for_end(child, wait_for_all);
    kill_descendants();
    _exit(status);
}

static int set_parent_death_signal(int number, pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, number, 0, 0, 0) < 0)
        return -1;
    errno = ESRCH;
    return getppid() == parent ? 0 : -1;
}

static int enter(pid_t parent, bool wait_for_all)
{
    const pid_t reaper = getpid();
    sigset_t all;
    sigset_t before;

    sigfillset(&all);
    if (sigprocmask(SIG_SETMASK, &all, &before) < 0 || signal(SIGCHLD, SIG_DFL) == SIG_ERR ||
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) < 0 ||
        set_parent_death_signal(SIGTERM, parent) < 0)
        return -1;
    const pid_t child = _Fork();
    if (child > 0)
        become_reaper(child, wait_for_all);
    if (child < 0 || set_parent_death_signal(SIGKILL, reaper) < 0)
        return -1;
    return sigprocmask(SIG_SETMASK, &before, NULL);
}

int reaper_enter(pid_t parent)
{
    return enter(parent, false);
}

int reaper_enter_waiting(pid_t parent)
{
    return enter(parent, true);
}

void reaper_stop(struct child *child)
{
    const int saved = errno;

    if (child->pidfd >= 0 && syscall(SYS_pidfd_send_signal, child->pidfd, SIGTERM, NULL, 0) == 0)
        child_wait(child, clock_now() + STOP_TIMEOUT);
    child_destroy(child);
    errno = saved;
}
