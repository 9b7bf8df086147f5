/* Keeps records small, whatever a caller or a guest put in them. */
#pragma once

#include "vmm/base/json.h"

/* In bytes of JSON: a text, and a list or an object with all that is in it. */
#define BOUNDS_TEXT_MAX (4 * KIB)
#define BOUNDS_LIST_MAX (32 * KIB)

/*
 * Returns the members of a record, for the caller to release. `context` and `details` are
 * borrowed, and may be NULL.
 *
 * A member that is over its limit keeps its start, and is named in "cut". Of the context, which a
 * run repeats in every record, only the run's first record is sure to have more than the id.
 */
json_object *bounds_apply(const char *event, json_object *context, json_object *details);
