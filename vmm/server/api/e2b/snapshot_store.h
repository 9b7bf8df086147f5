/* Boxes that have a snapshot and no VM: paused sandboxes, and snapshots that were asked for. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/* As a struct session_saving's `keep`, with a box that was never started as the context. Fails with
 * ERROR_QUOTA_EXCEEDED beyond its policy's limits, and ERROR_CONFLICT if its name is taken. */
MUST_CHECK int snapshot_store_add(void *sandbox, struct session_snapshot *snapshot,
                                  struct error *err);
/* False if it had gone already. With a `reason`, its loss goes on record. */
bool snapshot_store_remove(struct e2b_sandbox *sandbox, const char *reason);
bool snapshot_store_has(const struct e2b_sandbox *sandbox);

/* A reference to the tenant's box with this id or name; NULL if there is none. */
struct e2b_sandbox *snapshot_store_find(const struct tenant *tenant, enum e2b_sandbox_kind kind,
                                        const char *name);
/* As e2b_sandbox_list(). */
MUST_CHECK struct e2b_sandbox **snapshot_store_list(const struct tenant *tenant, struct error *err);

/* Removes those that have expired or are no longer granted; with `all`, every one. */
void snapshot_store_sweep(bool all);
