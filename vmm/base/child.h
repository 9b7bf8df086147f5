/* A child process, held by a pidfd so that a reused process id is never signalled. */
#pragma once

#include <sys/types.h>

#include "vmm/base/macros.h"

struct child {
    pid_t pid;
    int pidfd;            /* readable once the child has ended; -1 when there is no child */
    unsigned jail_layers; /* bits of enum jail_layer; 0 unless jail_spawn() started it */
};
#define CHILD_NONE ((struct child){.pidfd = -1})

/* Reaps the child and returns its exit status, or 128+N for signal N. At the clock_now()
 * deadline it returns -1 with ETIMEDOUT, and the child runs on. */
int child_wait(struct child *child, int64_t deadline);

/* Sends SIGKILL, if there is a child, and does not wait. */
void child_kill(const struct child *child);
/* Kills and reaps the child, if there is one. */
void child_destroy(struct child *child);
#define SCOPED_CHILD SCOPED(child_destroy)
