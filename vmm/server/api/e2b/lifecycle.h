/* What the control plane's handlers share. */
#pragma once

#include "vmm/server/api/e2b/sandbox.h"

/* Reads the body, then checks the key again, since the client may have delayed the body. Look up
 * nothing before calling this. */
MUST_CHECK json_object *lifecycle_read(struct http_call *call, struct error *err);
/* The caller's sandbox that the route names, running or paused. */
MUST_CHECK struct e2b_sandbox *lifecycle_find(const struct http_call *call, struct error *err);
json_object *lifecycle_about(const struct e2b_sandbox *sandbox, bool with_tokens);
json_object *copies_about_snapshot(const struct e2b_sandbox *sandbox);

/* Leaves *number as it is if the query lacks it. */
MUST_CHECK int query_number(const struct exchange *x, const char *name, int64_t *number,
                            struct error *err);
