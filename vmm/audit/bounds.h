/* Keeps records small, whatever a caller or a guest put in them. */
#pragma once

#include "vmm/base/json.h"

/* Limits in bytes of JSON: for one string, and for a list or object with all its contents. */
#define BOUNDS_TEXT_MAX (4 * KIB)
#define BOUNDS_LIST_MAX (32 * KIB)

/* Returns the members of a record, for the caller to release. `context` and `details` are borrowed,
 * and may be NULL.
 *
 * A member that is over its limit is truncated, and is named in "cut". A run's first record has the
 * whole context. Later records may have only its id. */
json_object *bounds_apply(const char *event, json_object *context, json_object *details);
