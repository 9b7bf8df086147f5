/* Bytes from a guest, as JSON. */
#pragma once

#include "vmm/base/json.h"

/* Sets `key` to valid UTF-8. If the bytes were not, KEY_base64 holds them exactly. Like the other
 * builders, it aborts if memory runs out. */
void json_set_bytes(json_object *object, const char *key, const char *bytes, size_t size);

/* A string with U+FFFD for each bad byte. */
json_object *json_new_valid_text(const char *bytes, size_t size);

/* Like json_set_bytes(), for a path: `base`, and under it `path` unless that is empty. */
void json_set_path(json_object *object, const char *key, const char *base, const char *path);

/* `size`, less any incomplete UTF-8 sequence that truncation left at the end. */
size_t text_whole_size(const char *bytes, size_t size);
