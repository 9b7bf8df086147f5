/* What the routes under /v1/sandboxes share. */
#pragma once

#include "vmm/server/sandboxes.h"

/* Opens the caller's own sandbox, running or paused, whose id or name the route has. To an admin
 * too, another key's is not found. */
MUST_CHECK int sandbox_routes_find(const struct http_call *call, struct session *session,
                                   struct error *err);

/* A sandbox or a snapshot, as answers and lists show it. */
json_object *sandbox_routes_describe(const struct sandbox_entry *entry);
