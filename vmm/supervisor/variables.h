/* Environment variables, as JSON arrays of NAME=VALUE. */
#pragma once

#include "vmm/base/json.h"

/* A new array with the variables of both, of which either may be NULL. Of several with the same
 * name, only the last is kept. */
json_object *variables_merge(json_object *first, json_object *second);
