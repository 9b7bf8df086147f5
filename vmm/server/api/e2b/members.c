#include "vmm/server/api/e2b/members.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "vmm/base/buffer.h"

#define DIGITS_MAX 18

json_object *member_find(json_object *message, const char *key)
{
    json_object *value = NULL;
    char snake[64];
    size_t length = 0;

    if (json_object_object_get_ex(message, key, &value))
        return value;
    for (; *key && length < sizeof(snake) - 2; key++) {
        if (isupper((unsigned char)*key))
            snake[length++] = '_';
        snake[length++] = (char)tolower((unsigned char)*key);
    }
    snake[length] = '\0';
    json_object_object_get_ex(message, snake, &value);
    return value;
}

int member_of_type(json_object *message, const char *key, json_type type, json_object **value,
                   struct error *err)
{
    *value = member_find(message, key);
    if (*value && !json_object_is_type(*value, type))
        return fail(err, ERROR_BAD_REQUEST, "'%s' must be a JSON %s", key, json_type_to_name(type));
    return 0;
}

int member_text(json_object *message, const char *key, const char **text, struct error *err)
{
    json_object *value = member_find(message, key);

    *text = json_text(value);
    return value && !*text ? fail(err, ERROR_BAD_REQUEST, "'%s' must be a string with no NUL", key)
                           : 0;
}

int member_flag(json_object *message, const char *key, bool *flag, struct error *err)
{
    json_object *value;
    int status = member_of_type(message, key, json_type_boolean, &value, err);

    *flag = json_object_get_boolean(value);
    return status;
}

bool digits_parse(const char *text, int64_t max, int64_t *number)
{
    const size_t length = strspn(text, "0123456789");

    *number = strtoll(text, NULL, 10);
    return length > 0 && length <= DIGITS_MAX && !text[length] && *number <= max;
}

int member_number(json_object *message, const char *key, int64_t max, int64_t *number,
                  struct error *err)
{
    json_object *value = member_find(message, key);
    const double real = json_object_get_double(value);

    *number = 0;
    if (!value || (json_text(value) && digits_parse(json_text(value), max, number)))
        return 0;
    if ((!json_object_is_type(value, json_type_int) &&
         !json_object_is_type(value, json_type_double)) ||
        !(real >= 0 && real <= (double)max) || real != (double)(int64_t)real)
        return fail(err, ERROR_BAD_REQUEST, "'%s' must be a whole number from 0 to %" PRId64, key,
                    max);
    *number = (int64_t)real;
    return 0;
}

int member_map(json_object *message, const char *key, json_object **map, struct error *err)
{
    if (member_of_type(message, key, json_type_object, map, err) < 0)
        return -1;
    if (!*map)
        return 0;
    json_object_object_foreach (*map, name, value) {
        if (!json_text(value))
            return fail(err, ERROR_BAD_REQUEST, "in '%s', '%.80s' must be a string with no NUL",
                        key, name);
    }
    return 0;
}

json_object *member_variables(json_object *message, const char *key, struct error *err)
{
    SCOPED_JSON json_object *variables = json_new_array();
    json_object *map;

    if (member_map(message, key, &map, err) < 0)
        return NULL;
    if (!map)
        return TAKE(variables);
    json_object_object_foreach (map, name, value) {
        SCOPED_BUFFER struct buffer text = {0};
        if (!*name || strchr(name, '=')) {
            error_set(err, ERROR_BAD_REQUEST, "in '%s', '%.80s' cannot name a variable", key, name);
            return NULL;
        }
        buffer_printf(&text, "%s=%s", name, json_text(value));
        json_append_text(variables, text.data);
    }
    return TAKE(variables);
}

json_object *json_wrap(const char *key, json_object *value)
{
    json_object *object = json_new_object();

    json_set(object, key, value);
    return object;
}
