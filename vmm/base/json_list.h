/* Converts between JSON arrays of strings and NULL-terminated lists of C strings. */
#pragma once

#include "vmm/base/json.h"

/* Returns a list that borrows the array's strings, with room for `spare` more. The caller frees it.
 * A NULL array gives an empty list. Returns NULL if a member is not a string, or if memory runs
 * out. */
MUST_CHECK const char **json_text_list(json_object *array, size_t spare);

/* These treat a NULL list as empty. */
size_t text_list_length(const char *const *list);
bool text_list_has(const char *const *list, const char *text);
json_object *json_new_text_array(const char *const *list);
