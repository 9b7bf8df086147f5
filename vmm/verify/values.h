/* Shorthands for the JSON that verify reads and writes. What is absent reads as empty. */
#pragma once

#include <stdarg.h>
#include <string.h>

#include "vmm/base/json.h"

/* Runs the statement that follows for each item of an array, which may be NULL. */
#define EACH_ITEM(item, list)                                                                      \
    for (size_t item##_index = 0, item##_once = 1; item##_once && item##_index < item_count(list); \
         item##_index++, item##_once = !item##_once)                                               \
        for (json_object * (item) = item_at(list, item##_index); item##_once; item##_once = 0)

size_t item_count(json_object *list);
json_object *item_at(json_object *list, size_t index);

/* These follow a path of keys, such as "sandbox.engine". text_at() returns "", never NULL. */
json_object *value_at(json_object *object, const char *path);
const char *text_at(json_object *object, const char *path);
int64_t number_at(json_object *object, const char *path); /* -1 if there is none */

static inline bool text_equals(json_object *object, const char *path, const char *text)
{
    return !strcmp(text_at(object, path), text);
}

/* These make values for the caller to release. Text is made valid UTF-8. */
json_object *new_text(const char *format, ...) PRINTF_LIKE(1, 2);
json_object *new_text_from(const char *format, va_list args) PRINTF_LIKE(1, 0);
/* An object with one member. Takes ownership of `value`. */
json_object *new_pair(const char *key, json_object *value);
/* Parses JSON that verify itself wrote. Aborts if it is invalid. */
json_object *new_parsed(const char *text);
/* The items' texts, with `separator` between them. */
json_object *new_joined(json_object *list, const char *separator);

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
