#include "vmm/base/json_list.h"

#include <string.h>

#include "vmm/base/memory.h"

const char **json_text_list(json_object *array, size_t spare)
{
    size_t count = json_length(array);
    SCOPED_FREE const char **list = memory_new(count + spare + 1, sizeof(*list));

    for (size_t i = 0; i < count; i++) {
        list[i] = json_text(json_object_array_get_idx(array, i));
        if (!list[i])
            return NULL;
    }
    return TAKE(list);
}

size_t text_list_length(const char *const *list)
{
    size_t count = 0;

    while (list && list[count])
        count++;
    return count;
}

bool text_list_has(const char *const *list, const char *text)
{
    while (list && *list && strcmp(*list, text) != 0)
        list++;
    return list && *list;
}

json_object *json_new_text_array(const char *const *list)
{
    json_object *array = json_new_array();

    for (; list && *list; list++)
        json_append_text(array, *list);
    return array;
}
