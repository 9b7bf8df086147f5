#include "vmm/verify/values.h"

#include <stdio.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"

size_t item_count(json_object *list)
{
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

json_object *item_at(json_object *list, size_t index)
{
    return index < item_count(list) ? json_object_array_get_idx(list, index) : NULL;
}

json_object *value_at(json_object *object, const char *path)
{
    char key[64];

    for (size_t length; object && *path; path += length + (path[length] == '.')) {
        length = strcspn(path, ".");
        snprintf(key, sizeof(key), "%.*s", (int)length, path);
        object = json_object_object_get(object, key);
    }
    return object;
}

const char *text_at(json_object *object, const char *path)
{
    const char *text = json_text(value_at(object, path));

    return text ? text : "";
}

int64_t number_at(json_object *object, const char *path)
{
    json_object *value = value_at(object, path);

    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : -1;
}

json_object *new_text_from(const char *format, va_list args)
{
    SCOPED_BUFFER struct buffer valid = {0};
    SCOPED_FREE char *text = text_vformat(format, args);

    unicode_append_valid(&valid, text, strlen(text));
    json_object *value = json_object_new_string(valid.data);
    memory_require(value);
    return value;
}

json_object *new_text(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    json_object *value = new_text_from(format, args);
    va_end(args);
    return value;
}

json_object *new_pair(const char *key, json_object *value)
{
    json_object *object = json_new_object();

    json_set(object, key, value);
    return object;
}

json_object *new_parsed(const char *text)
{
    struct error err;
    json_object *value = json_parse_object(text, strlen(text), &err);

    if (!value)
        abort();
    return value;
}

json_object *new_joined(json_object *list, const char *separator)
{
    SCOPED_BUFFER struct buffer text = {0};

    for (size_t i = 0; i < item_count(list); i++) {
        const char *item = json_object_get_string(item_at(list, i));
        buffer_printf(&text, "%s%s", i ? separator : "", item ? item : "null");
    }
    return new_text("%s", text.data ? text.data : "");
}
