/* What the control plane's handlers share. */
#pragma once

#include "vmm/server/front.h"
#include "vmm/server/sessions.h"

/* Reads the body, then checks the key again, since the client may have delayed the body. Look up
 * nothing before calling this. */
MUST_CHECK json_object *lifecycle_read(struct http_call *call, struct error *err);
/* Opens the caller's sandbox that the route names, running or paused. */
MUST_CHECK int lifecycle_find(const struct http_call *call, struct session *session,
                              struct error *err);
/* Opens the caller's snapshot with this id or name, which may be NULL. Returns 1, or 0 if there is
 * none. */
MUST_CHECK int lifecycle_find_snapshot(const struct http_call *call, const char *name,
                                       struct session *snapshot, struct error *err);
/* Returns -1. The control plane reports a sandbox that has just ended as not found. */
int lifecycle_fail(const struct session *session, struct error *err);

/* A sandbox as lists show it, and with its tokens. */
json_object *lifecycle_summary(const struct sandbox_entry *entry, json_object *config);
MUST_CHECK json_object *lifecycle_about(const struct session *session, struct error *err);
/* `name` may be NULL. */
json_object *copies_about_snapshot(const char *id, const char *name);

/* Leaves *number as it is if the query lacks it. */
MUST_CHECK int query_number(const struct exchange *x, const char *name, int64_t *number,
                            struct error *err);
