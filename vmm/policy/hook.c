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
#include "vmm/base/spawner.h"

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

struct sha256_digest hook_digest(const struct approval_settings *settings)
{
    struct sha256 hash;

    sha256_begin(&hash);
    sha256_add(&hash, settings->hook_folder, strlen(settings->hook_folder) + 1);
    for (const char *const *word = settings->hook.items; *word; word++)
        sha256_add(&hash, *word, strlen(*word) + 1);
    return sha256_end(&hash);
}

int hook_exec(struct child *hook, const struct approval_settings *settings, const char *id,
              int input, bool is_sibling, struct error *err)
{
    char variable[128];

    snprintf(variable, sizeof(variable), ID_VARIABLE "%s", id);
    SCOPED_FREE const char **environment = environment_with(variable);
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
        .is_sibling = is_sibling,
        .prepare = enter_reaper,
        .argument = &(pid_t){is_sibling ? getppid() : getpid()},
    };
    return child_spawn(&spec, hook, err);
}

int hook_start(struct child *hook, const struct approval_settings *settings, const char *id,
               const struct buffer *request, struct error *err)
{
    struct error failure;

    if (settings->hook.count == 0)
        return 0;
    SCOPED_FD int input = memfd_create("approval", MFD_CLOEXEC);
    if (input < 0 || fd_write_at(input, request->data, request->size, 0) < 0)
        return fail_errno(err, "cannot start the approval hook");
    const struct sha256_digest digest = hook_digest(settings);
    struct spawner_call call = SPAWNER_CALL(SPAWNER_HOOK, {digest.hex, id}, .fds = {{input}, 1});

    /* A hook decides nothing, so the request waits for its answer all the same. */
    if ((spawner_is_attached() ? spawner_start_child(&call, hook, &failure)
                               : hook_exec(hook, settings, id, input, false, &failure)) < 0)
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
