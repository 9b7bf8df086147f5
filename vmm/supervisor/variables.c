#include "vmm/supervisor/variables.h"

#include <string.h>

#include "vmm/base/memory.h"

json_object *variables_merge(json_object *first, json_object *second)
{
    const size_t split = json_length(first);
    const size_t count = split + json_length(second);
    SCOPED_FREE json_object **kept = memory_new(count, sizeof(json_object *));
    SCOPED_JSON json_object *seen = json_new_object();
    json_object *merged = json_new_array();

    for (size_t i = count; i-- > 0;) {
        json_object *variable = i < split ? json_object_array_get_idx(first, i)
                                          : json_object_array_get_idx(second, i - split);
        const char *text = json_text(variable);
        SCOPED_FREE char *name = text ? text_copy_n(text, strcspn(text, "=")) : NULL;

        if (!name || json_get_flag(seen, name))
            continue;
        json_set_flag(seen, name, true);
        kept[i] = variable;
    }
    for (size_t i = 0; i < count; i++) {
        if (kept[i])
            json_append(merged, json_object_get(kept[i]));
    }
    return merged;
}
