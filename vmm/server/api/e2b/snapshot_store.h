/* Sandboxes that have a snapshot and no VM: paused ones, and snapshots that were asked for. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/*
 * The `keep` callback of a struct session_saving. Its context is a sandbox that was never started.
 * Fails with ERROR_QUOTA_EXCEEDED beyond its policy's limits, and ERROR_CONFLICT if its name is
 * taken.
 */
MUST_CHECK int snapshot_store_add(void *sandbox, struct session_snapshot *snapshot,
                                  struct error *err);
/* Returns false if it was not in the store. With a `reason`, the removal goes in the audit log. */
bool snapshot_store_remove(struct e2b_sandbox *sandbox, const char *reason);
bool snapshot_store_has(const struct e2b_sandbox *sandbox);

/* A reference to the tenant's sandbox with this id or name; NULL if there is none. */
struct e2b_sandbox *snapshot_store_find(const struct tenant *tenant, enum e2b_sandbox_kind kind,
                                        const char *name);
/* As e2b_sandbox_list(). */
MUST_CHECK struct e2b_sandbox **snapshot_store_list(const struct tenant *tenant, struct error *err);

/* Removes those that have expired or are no longer granted; with `all`, every one. */
void snapshot_store_sweep(bool all);
