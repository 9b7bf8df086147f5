/* A child process, held by a pidfd so that a reused process id is never signalled. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "vmm/base/error.h"

#define CHILD_FDS_MAX 160

struct child {
    pid_t pid;
    int pidfd;            /* readable once the child has ended; -1 when there is no child */
    unsigned jail_layers; /* bits of enum jail_layer; 0 unless jail_spawn() started it */
};
#define CHILD_NONE ((struct child){.pidfd = -1})

struct child_spec {
    const char *program;
    const char *const *argv;
    const char *const *env; /* NULL for ours */
    /* fds[i] becomes descriptor i, and -1 becomes /dev/null. All others are closed. From three to
     * CHILD_FDS_MAX. */
    const int *fds;
    size_t fd_count;
    const char *folder; /* NULL for ours */

    bool search_path;     /* find `program` as execvp() does */
    bool outlives_parent; /* otherwise it gets SIGKILL when the calling thread ends */
    /* Stay in our session and process group, and so get the terminal's signals unless we ignore
     * them. Otherwise the child leads a new session, which has no terminal. */
    bool shares_terminal;
    /* Make it a child of our parent, which must then reap it, even if child_spawn() fails. */
    bool is_sibling;

    /* Optional. Runs in the child, before the descriptors are handed over, and returns -1 with
     * errno to fail. It must be async-signal-safe. With it, the start costs as much as a fork(). */
    int (*prepare)(const void *argument);
    const void *argument;
};

/* Starts a program with no jail, with default signal handling and no signal blocked. Returns once
 * it has been executed. A failure leaves its cause in errno. This is safe in a process with
 * threads, and does not copy the caller's page tables. */
MUST_CHECK int child_spawn(const struct child_spec *spec, struct child *child, struct error *err);

/* fork(), which in the parent fills in `child`. */
MUST_CHECK pid_t child_fork(struct child *child);

/* Reaps the child and returns its exit status, or 128+N for signal N. At the clock_now()
 * deadline it returns -1 with ETIMEDOUT, and the child runs on. */
int child_wait(struct child *child, int64_t deadline);

/* Sends SIGKILL, if there is a child, and does not wait. */
void child_kill(const struct child *child);
/* Kills and reaps the child, if there is one. */
void child_destroy(struct child *child);
#define SCOPED_CHILD SCOPED(child_destroy)

/* The steps that child_spawn() and jail_spawn() share. They run in the new process, and fail with
 * -1 and errno. */

/* Makes fds[i] descriptor i, with `null` standing for -1, and marks all others close-on-exec.
 * `kept` ends with NULL, and points to descriptors that are needed until exec. They may move. */
MUST_CHECK int child_install_fds(const int *fds, size_t count, int null, int *const *kept);
/* Asks for SIGKILL when the parent thread ends. Call it after changing ids, which cancels that.
 * `report` is a pipe that only the parent reads, and shows whether the parent has already died. */
MUST_CHECK int child_die_with_parent(int report);
