/* What the routes under /v1/sandboxes share. */
#pragma once

#include "vmm/server/sandboxes.h"

/* Opens the caller's own sandbox, running or paused, whose id or name the route has. To an admin
 * too, another key's is not found. */
MUST_CHECK int sandbox_routes_find(const struct http_call *call, struct session *session,
                                   struct error *err);
/* Opens a sandbox or a snapshot to inspect or end it. For an admin it may be any in the state
 * folder, a run included, given by its id. Only `session`'s entry is then set. */
MUST_CHECK int sandbox_routes_find_to_manage(const struct http_call *call, bool is_snapshot,
                                             struct session *session, struct error *err);

/* A sandbox or a snapshot, as answers and lists show it. */
json_object *sandbox_routes_describe(const struct sandbox_entry *entry);
