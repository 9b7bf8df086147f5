#include "vmm/policy/hook.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/reaper.h"

#define GRACE (2 * SECOND)
#define ID_VARIABLE "MAYFLY_APPROVAL_ID="

/* A copy of our environment, with `extra` replacing any variable of the same name. */
static char **environment_with(char *extra)
{
    size_t count = 0;

    while (environ[count])
        count++;
    char **list = calloc(count + 2, sizeof(*list));
    if (!list)
        return NULL;
    list[0] = extra;
    for (size_t i = 0, kept = 1; i < count; i++) {
        if (strncmp(environ[i], ID_VARIABLE, strlen(ID_VARIABLE)) != 0)
            list[kept++] = environ[i];
    }
    return list;
}

/* Forks, and returns 0 in the child. The parent waits for every descendant, and then exits with the
 * child's status. This keeps the reaper from killing a notification that a hook is still sending in
 * the background. */
static int wait_for_descendants(void)
{
    const pid_t hook = prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0 ? _Fork() : -1;
    int hook_status = 0;
    int status;

    if (hook <= 0)
        return hook;
    /* Our memory is a copy of mayfly's, which may hold secrets. */
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
    close_range(0, ~0U, 0);
    for (pid_t ended; (ended = (pid_t)TEMP_FAILURE_RETRY(waitpid(-1, &status, __WALL))) > 0;) {
        if (ended == hook)
            hook_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    _exit(hook_status);
}

static _Noreturn void exec_hook(const struct approval_settings *settings, int input, pid_t parent,
                                char **environment)
{
    int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
    sigset_t none;

    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    /* The hook's stdout is discarded, since ours is for the result. */
    if (reaper_enter(parent) == 0 && wait_for_descendants() == 0 && setpgid(0, 0) == 0 &&
        sigprocmask(SIG_SETMASK, &none, NULL) == 0 && dup2(input, STDIN_FILENO) >= 0 &&
        dup2(null, STDOUT_FILENO) >= 0 && close_range(STDERR_FILENO + 1, ~0U, 0) == 0 &&
        chdir(settings->hook_folder) == 0)
        execvpe(settings->hook.items[0], (char *const *)settings->hook.items, environment);
    (void)!fd_write_all(STDERR_FILENO, "mayfly: cannot start the approval hook\n", 39);
    _exit(127);
}

int hook_start(struct child *hook, const struct approval_settings *settings, const char *id,
               const struct buffer *request, struct error *err)
{
    char variable[128];

    if (settings->hook.count == 0)
        return 0;
    snprintf(variable, sizeof(variable), ID_VARIABLE "%s", id);
    SCOPED_FREE char **environment = environment_with(variable);
    SCOPED_FD int input = memfd_create("approval", MFD_CLOEXEC);
    const pid_t parent = getpid();
    if (!environment || input < 0 || fd_write_at(input, request->data, request->size, 0) < 0 ||
        (hook->pid = fork()) < 0)
        return fail_errno(err, "cannot start the approval hook");
    if (hook->pid == 0)
        exec_hook(settings, input, parent, environment);
    hook->pidfd = (int)syscall(SYS_pidfd_open, hook->pid, 0);
    if (hook->pidfd >= 0)
        return 0;
    error_set_errno(err, "cannot watch the approval hook");
    kill(hook->pid, SIGTERM);
    waitpid(hook->pid, NULL, 0);
    return -1;
}

int hook_finish(struct child *hook)
{
    int status = child_wait(hook, clock_now() + GRACE);

    if (status >= 0)
        return status;
    reaper_stop(hook);
    return 128 + SIGKILL;
}
