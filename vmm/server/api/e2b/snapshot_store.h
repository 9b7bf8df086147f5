/* Boxes that have a snapshot and no VM: paused sandboxes, and snapshots that were asked for. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/* As a struct session_saving's `keep`, with a box that was never started as the context. Fails with
 * "quota_exceeded" beyond its policy's limits, and "conflict" if its name is taken. */
MUST_CHECK int vault_add(void *box, struct session_snapshot *snapshot, struct error *err);
/* False if it had gone already. With a `reason`, its loss goes on record. */
bool vault_remove(struct box *box, const char *reason);
bool vault_has(const struct box *box);

/* A reference to the tenant's box with this id or name; NULL if there is none. */
struct box *vault_find(const struct tenant *tenant, enum box_kind kind, const char *name);
/* As box_list(). */
MUST_CHECK struct box **vault_list(const struct tenant *tenant, struct error *err);

/* Removes those that have expired or are no longer granted; with `all`, every one. */
void vault_sweep(bool all);
