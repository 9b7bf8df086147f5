/* Pausing, resuming and copying sandboxes. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/* Moves a running sandbox to the snapshot store, and waits until its VM has gone. */
MUST_CHECK int saving_pause(struct e2b_sandbox *sandbox, struct error *err);
/* For session_on_expiry(), with a sandbox as the context: pauses it, or failing that ends it. */
void saving_pause_later(void *sandbox);

/* Replaces a paused *sandbox with one that runs for `timeout`. If another call has resumed or
 * killed it meanwhile, fails with ERROR_NOT_FOUND. After any other failure it is still paused. */
MUST_CHECK int saving_resume(struct e2b_sandbox **sandbox, const struct http_call *call,
                             int64_t timeout, struct error *err);
/* Copies a sandbox's config and contexts. Call it before the save. A context made after the save
 * would name a process that the snapshot lacks, and a fork would reuse that process's number. */
MUST_CHECK struct e2b_sandbox *saving_copy_config(const struct e2b_sandbox *sandbox,
                                                  struct error *err);
/* Starts an independent sandbox from a snapshot of `source`, and does not wait for it. */
MUST_CHECK struct e2b_sandbox *saving_launch_fork(const struct e2b_sandbox *source,
                                                  struct session_snapshot *snapshot,
                                                  const struct http_call *call, int64_t timeout,
                                                  struct error *err);
/* Adds a snapshot of a running sandbox to the snapshot store, and returns it. `name` may be
 * NULL. */
MUST_CHECK struct e2b_sandbox *saving_keep(struct e2b_sandbox *sandbox, const char *name,
                                           struct error *err);
