/*
 * Ends a program together with everything that it starts, daemons included. A reaper is a process
 * that stands between a parent and its child, and adopts the child's orphans (see
 * PR_SET_CHILD_SUBREAPER). It needs no privilege, namespace or cgroup.
 */
#pragma once

#include "vmm/base/child.h"

/*
 * For a new child of `parent`. Forks, and returns 0 in the new process, or -1 with errno. The
 * calling process becomes the reaper, and closes all its descriptors.
 *
 * The reaper kills every descendant that it may signal when the new process exits, when the thread
 * that started the reaper ends, or at reaper_stop(). It then exits with the new process's status,
 * or 128+N for signal N.
 *
 * This is async-signal-safe, so it can be called from the `prepare` step of child_spawn().
 */
MUST_CHECK int reaper_enter(pid_t parent);
/* The same, but when the new process exits, the reaper waits for the other descendants to exit. */
MUST_CHECK int reaper_enter_waiting(pid_t parent);

/* Ends a child and all its descendants, and waits for that. Use it in place of child_destroy(),
 * whose SIGKILL would end only the reaper. Does nothing if there is no child. */
void reaper_stop(struct child *child);
#define SCOPED_REAPER SCOPED(reaper_stop)
