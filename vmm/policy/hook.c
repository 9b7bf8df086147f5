#include "vmm/policy/hook.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/reaper.h"

#define GRACE (2 * SECOND)
#define STATUS_NOT_STARTED 127
#define ID_VARIABLE "MAYFLY_APPROVAL_ID="

/* A copy of our environment, with `extra` replacing any variable of the same name. */
static const char **environment_with(const char *extra)
{
    const size_t count = text_list_length((const char *const *)environ);
    const char **list = memory_new(count + 2, sizeof(*list));

    list[0] = extra;
    for (size_t i = 0, kept = 1; i < count; i++) {
        if (strncmp(environ[i], ID_VARIABLE, strlen(ID_VARIABLE)) != 0)
            list[kept++] = environ[i];
    }
    return list;
}

/* The reaper waits for all descendants, since a hook may send its notification in the background.
 * In a process group of its own, the hook does not get the terminal's Ctrl-C. */
static int enter_reaper(const void *parent)
{
    return reaper_enter_waiting(*(const pid_t *)parent) < 0 ? -1 : setpgid(0, 0);
}

int hook_start(struct child *hook, const struct approval_settings *settings, const char *id,
               const struct buffer *request, struct error *err)
{
    char variable[128];

    if (settings->hook.count == 0)
        return 0;
    snprintf(variable, sizeof(variable), ID_VARIABLE "%s", id);
    SCOPED_FREE const char **environment = environment_with(variable);
    SCOPED_FD int input = memfd_create("approval", MFD_CLOEXEC);
    if (input < 0 || fd_write_at(input, request->data, request->size, 0) < 0)
        return fail_errno(err, "cannot start the approval hook");
    /* The hook's stdout is discarded, since ours is for the result. */
    const int fds[] = {input, -1, STDERR_FILENO};
    const struct child_spec spec = {
        .program = settings->hook.items[0],
        .argv = settings->hook.items,
        .env = environment,
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .folder = settings->hook_folder,
        .search_path = true,
        .shares_terminal = true,
        .prepare = enter_reaper,
        .argument = &(pid_t){getpid()},
    };
    struct error failure;

    /* A hook decides nothing, so the request waits for its answer all the same. */
    if (child_spawn(&spec, hook, &failure) < 0)
        dprintf(STDERR_FILENO, "mayfly: cannot start the approval hook: %s\n", failure.message);
    return 0;
}

int hook_finish(struct child *hook)
{
    if (hook->pidfd < 0)
        return STATUS_NOT_STARTED;
    const int status = child_wait(hook, clock_now() + GRACE);
    if (status >= 0)
        return status;
    reaper_stop(hook);
    return 128 + SIGKILL;
}
