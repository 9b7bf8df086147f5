/* Reads the members of a request. One that is absent or null is NULL or 0, as in protobuf's JSON.
 * One of another type fails with ERROR_BAD_REQUEST. */
#pragma once

#include "vmm/base/json.h"

/* For a message that has no member of that name, the same name in snake_case is tried. */
json_object *member_find(json_object *message, const char *key);

MUST_CHECK int member_of_type(json_object *message, const char *key, json_type type,
                              json_object **value, struct error *err);
MUST_CHECK int member_text(json_object *message, const char *key, const char **text,
                           struct error *err);
MUST_CHECK int member_flag(json_object *message, const char *key, bool *flag, struct error *err);
/* From 0 to `max`. It may be written as a string. */
MUST_CHECK int member_number(json_object *message, const char *key, int64_t max, int64_t *number,
                             struct error *err);
/* An object of strings. */
MUST_CHECK int member_map(json_object *message, const char *key, json_object **map,
                          struct error *err);
/* Such an object, as a new array of NAME=VALUE. */
MUST_CHECK json_object *member_variables(json_object *message, const char *key, struct error *err);

/* Reads decimal digits, and nothing else. */
MUST_CHECK bool digits_parse(const char *text, int64_t max, int64_t *number);
/* A new object with one member, which it takes. */
json_object *json_wrap(const char *key, json_object *value);
