/* What the control plane's handlers share. */
#pragma once

#include "vmm/server/sandboxes.h"

/* The SDKs enable features by this version. Every feature up to it works here. */
#define ENVD_VERSION "0.6.4"

/* Opens the caller's sandbox that the route names, running or paused. */
MUST_CHECK int lifecycle_find(const struct http_call *call, struct session *session,
                              struct error *err);

/* These borrow from the entry and its note. A sandbox that the native API made has its image as its
 * template, and its labels as its metadata, which may be NULL. */
const char *lifecycle_template(const struct sandbox_entry *entry, json_object *note);
json_object *lifecycle_metadata(const struct sandbox_entry *entry, json_object *note);

/* A sandbox as lists show it, and with its tokens. */
json_object *lifecycle_summary(const struct sandbox_entry *entry, json_object *note);
MUST_CHECK json_object *lifecycle_about(const struct session *session, struct error *err);
/* `name` may be NULL. */
json_object *copies_about_snapshot(const char *id, const char *name);

/* Leaves *number as it is if the query lacks it. */
MUST_CHECK int query_number(const struct exchange *x, const char *name, int64_t *number,
                            struct error *err);
