/* Runs the command that mints a secret. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/egress/gateway/gateway.h"

#define COMMAND_TIME_LIMIT (60 * SECOND)

struct launch {
    const char *const *argv;
    const char *folder;
    int input;
    int output;
};

/* The command's stderr is /dev/null, like ours, since its diagnostics may quote the secret. */
static _Noreturn void exec_command(const struct launch *launch, pid_t parent)
{
    signal(SIGPIPE, SIG_DFL);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && setpgid(0, 0) == 0 &&
        dup2(launch->input, STDIN_FILENO) >= 0 && dup2(launch->output, STDOUT_FILENO) >= 0 &&
        close_range(STDERR_FILENO + 1, ~0U, 0) == 0 && chdir(launch->folder) == 0)
        execvp(launch->argv[0], (char *const *)launch->argv);
    _exit(127);
}

static int run(const struct launch *launch, struct error *err)
{
    const pid_t parent = getpid();
    SCOPED_CHILD struct child child = {.pid = fork(), .pidfd = -1};

    if (child.pid < 0)
        return fail_errno(err, "cannot start %s", launch->argv[0]);
    if (child.pid == 0)
        exec_command(launch, parent);
    child.pidfd = (int)syscall(SYS_pidfd_open, child.pid, 0);
    const int status = child.pidfd < 0 ? -1 : child_wait(&child, clock_now() + COMMAND_TIME_LIMIT);
    if (status < 0) {
        error_set_errno(err, "cannot wait for %s", launch->argv[0]);
        kill(-child.pid, SIGKILL); /* it is not reaped, so the group's id is still its own */
        return -1;
    }
    if (status == 127)
        return fail(err, ERROR_HOST_ERROR, "cannot run %s", launch->argv[0]);
    return status == 0 ? 0
                       : fail(err, ERROR_HOST_ERROR, "%s exited with %d", launch->argv[0], status);
}

int command_mint(json_object *source, const char *name, json_object *settings, struct buffer *out,
                 struct error *err)
{
    SCOPED_FREE const char **words =
        json_text_list(json_get(source, "from_command", json_type_array), 0);
    /* A copy, since formatting writes to an object that other threads read. */
    SCOPED_JSON json_object *request = json_copy(json_get(settings, "context", json_type_object));
    SCOPED_FD int input = memfd_create("question", MFD_CLOEXEC);
    int ends[2];
    size_t size;

    if (!words)
        return fail_memory(err);
    json_set_text(request, "secret", name);
    const char *request_text = json_format(request, false, &size);
    if (input < 0 || fd_write_at(input, request_text, size, 0) < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot start %s", words[0]);
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];
    /* Any valid secret fits in the pipe, so the pipe is read after the command exits. A child that
     * the command leaves running then cannot block the read. If the command writes more than fits,
     * its write fails. */
    if (fcntl(reader, F_SETFL, O_NONBLOCK) < 0 || fcntl(writer, F_SETFL, O_NONBLOCK) < 0)
        return fail_errno(err, "cannot start %s", words[0]);
    if (run(&(struct launch){words, json_get_text(source, "folder"), input, writer}, err) < 0)
        return -1;
    char text[SECRET_SOURCE_MAX];
    const ssize_t count = read(reader, text, sizeof(text));
    return buffer_append(out, text, (size_t)MAX(count, 0), err);
}
