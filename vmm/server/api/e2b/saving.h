/* Pausing, resuming and copying sandboxes. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/* Moves a sandbox that runs to the vault, and waits until its VM has gone. */
MUST_CHECK int saving_pause(struct e2b_sandbox *sandbox, struct error *err);
/* For session_on_expiry(), with a box as the context: pauses it, or failing that ends it. */
void saving_pause_later(void *sandbox);

/* Replaces a paused *box with one that runs for `timeout`. If another call has resumed or killed it
 * meanwhile, fails with ERROR_NOT_FOUND. After any other failure it is still paused. */
MUST_CHECK int saving_resume(struct e2b_sandbox **sandbox, const struct http_call *call,
                             int64_t timeout, struct error *err);
/* The order and contexts of a box. Take it before the save: a context that is made after it names a
 * process that the snapshot lacks, and whose number a copy will give to another. */
MUST_CHECK struct e2b_sandbox *saving_model(const struct e2b_sandbox *sandbox, struct error *err);
/* Starts a sandbox of its own from a snapshot of `model`, and does not wait for it. */
MUST_CHECK struct e2b_sandbox *saving_launch_fork(const struct e2b_sandbox *model,
                                                  struct session_snapshot *snapshot,
                                                  const struct http_call *call, int64_t timeout,
                                                  struct error *err);
/* Puts a snapshot of a sandbox that runs in the vault, and returns it. `name` may be NULL. */
MUST_CHECK struct e2b_sandbox *saving_keep(struct e2b_sandbox *sandbox, const char *name,
                                           struct error *err);
