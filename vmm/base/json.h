/* Bounded, typed access to json-c, for documents that programs write. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "vmm/base/error.h"

#define JSON_DEPTH_MAX 64

void json_release(json_object **value);
#define SCOPED_JSON SCOPED(json_release)

/* Parses text that is one object and nothing more, by the rules in document.h. Its strings may hold
 * any bytes, as arguments and paths do: they need not be UTF-8. The caller has bounded `size`. */
MUST_CHECK json_object *json_parse_object(const char *text, size_t size, struct error *err);

/* The text of a string value; NULL if it is another type or holds a NUL. */
const char *json_text(json_object *value);

/* The length of an array; 0 for NULL. */
static inline size_t json_length(json_object *array)
{
    return array ? json_object_array_length(array) : 0;
}

/* Members, borrowed. A member that is absent or of another type reads as NULL or false. */
json_object *json_get(json_object *object, const char *key, json_type type);
const char *json_get_text(json_object *object, const char *key);
bool json_get_flag(json_object *object, const char *key);
/* Sets *value and returns true only for an integer from `min` to `max`. */
MUST_CHECK bool json_get_int(json_object *object, const char *key, int64_t min, int64_t max,
                             int64_t *value);

/* Builders, which take ownership of `value`. They abort if memory runs out, rather than leave a
 * member out. A NULL value or text is JSON's null. */
json_object *json_new_object(void);
json_object *json_new_array(void);
void json_set(json_object *object, const char *key, json_object *value);
void json_set_text(json_object *object, const char *key, const char *text);
void json_set_int(json_object *object, const char *key, int64_t value);
void json_set_flag(json_object *object, const char *key, bool value);
void json_append(json_object *array, json_object *value);
void json_append_text(json_object *array, const char *text);

/* A deep copy. It writes nothing to `value`, so threads may copy one that they share. */
json_object *json_copy(json_object *value);

/* The value as text, which lives as long as the value does. `size` may be NULL. */
const char *json_format(json_object *value, bool indented, size_t *size);
