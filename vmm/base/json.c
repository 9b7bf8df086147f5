#include "vmm/base/json.h"

#include <string.h>

#include "vmm/base/memory.h"

void json_release(json_object **value)
{
    json_object_put(TAKE(*value));
}

const char *json_text(json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return NULL;
    const char *text = json_object_get_string(value);
    return strlen(text) == (size_t)json_object_get_string_len(value) ? text : NULL;
}

json_object *json_get(json_object *object, const char *key, json_type type)
{
    json_object *value = NULL;

    json_object_object_get_ex(object, key, &value);
    return json_object_is_type(value, type) ? value : NULL;
}

const char *json_get_text(json_object *object, const char *key)
{
    return json_text(json_get(object, key, json_type_string));
}

bool json_get_flag(json_object *object, const char *key)
{
    return json_object_get_boolean(json_get(object, key, json_type_boolean));
}

bool json_get_int(json_object *object, const char *key, int64_t min, int64_t max, int64_t *value)
{
    json_object *member = json_get(object, key, json_type_int);
    int64_t number = json_object_get_int64(member);

    if (!member || number < min || number > max)
        return false;
    *value = number;
    return true;
}

static json_object *allocated(json_object *value)
{
    memory_require(value);
    return value;
}

static json_object *new_text(const char *text)
{
    return text ? allocated(json_object_new_string(text)) : NULL;
}

json_object *json_new_object(void)
{
    return allocated(json_object_new_object());
}

json_object *json_new_array(void)
{
    return allocated(json_object_new_array());
}

void json_set(json_object *object, const char *key, json_object *value)
{
    memory_require(json_object_object_add(object, key, value) == 0);
}

void json_set_text(json_object *object, const char *key, const char *text)
{
    json_set(object, key, new_text(text));
}

void json_set_int(json_object *object, const char *key, int64_t value)
{
    json_set(object, key, allocated(json_object_new_int64(value)));
}

void json_set_flag(json_object *object, const char *key, bool value)
{
    json_set(object, key, allocated(json_object_new_boolean(value)));
}

void json_append(json_object *array, json_object *value)
{
    memory_require(json_object_array_add(array, value) == 0);
}

void json_append_text(json_object *array, const char *text)
{
    json_append(array, new_text(text));
}

/* json-c's default copy refuses a container with user data, such as document.c's line numbers.
 * Returning 2 tells it to skip the user data. */
static int copy_part(json_object *source, json_object *parent, const char *key, size_t index,
                     json_object **copy)
{
    const int status = json_c_shallow_copy_default(source, parent, key, index, copy);
    const json_type type = json_object_get_type(source);

    return status == 1 && (type == json_type_array || type == json_type_object) ? 2 : status;
}

json_object *json_copy(json_object *value)
{
    json_object *copy = NULL;

    if (value)
        memory_require(json_object_deep_copy(value, &copy, copy_part) == 0);
    return copy;
}

const char *json_format(json_object *value, bool indented, size_t *size)
{
    int flags = JSON_C_TO_STRING_NOSLASHESCAPE;

    if (indented)
        flags |= JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED;
    const char *text = json_object_to_json_string_length(value, flags, size);
    memory_require(text);
    return text;
}
