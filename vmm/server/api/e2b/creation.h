/* A request to create a sandbox. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/* Fills in the sandbox from its `config`. What mayfly cannot do fails with ERROR_NOT_SUPPORTED, and
 * is never ignored. With a `snapshot` it starts from that, whatever its template. */
MUST_CHECK int creation_read(struct e2b_sandbox *sandbox, struct session_snapshot *snapshot,
                             struct error *err);
/* A body's `timeout`; E2B's default if it has none. */
MUST_CHECK int creation_timeout(json_object *body, int64_t *timeout, struct error *err);
/* Refuses a flag that says to leave the memory out of a snapshot. */
MUST_CHECK int creation_check_memory(json_object *body, const char *key, struct error *err);
