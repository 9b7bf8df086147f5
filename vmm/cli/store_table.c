#include "vmm/cli/store_table.h"

#include <stdio.h>
#include <string.h>

#include "vmm/cli/display.h"

static int newest_first(const void *left, const void *right)
{
    return strcmp(json_get_text(*(json_object *const *)right, "created"),
                  json_get_text(*(json_object *const *)left, "created"));
}

int store_table_print(store_visitor *add, const char *const *columns, bool as_json, bool quiet,
                      struct error *err)
{
    SCOPED_JSON json_object *list = json_new_array();
    SCOPED_JSON json_object *problems = json_new_array();

    if (store_each(add, list, problems, err) < 0)
        return -1;
    for (size_t i = 0; i < json_length(problems); i++) {
        error_set(err, ERROR_HOST_ERROR, "%s", json_text(json_object_array_get_idx(problems, i)));
        display_error(err);
    }
    json_object_array_sort(list, newest_first);
    if (as_json)
        display_json(list);
    else if (!quiet)
        display_table(list, columns);
    for (size_t i = 0; quiet && !as_json && i < json_length(list); i++)
        puts(json_get_text(json_object_array_get_idx(list, i), "id"));
    return 0;
}

int store_table_act(char **words, const char *verb, int (*act)(const char *, struct error *),
                    struct error *err)
{
    int status = 0;

    for (; *words; words++) {
        if (act(*words, err) >= 0) {
            puts(*words);
            continue;
        }
        error_prefix(err, "cannot %s %s", verb, *words);
        display_error(err);
        status = EXIT_MAYFLY;
    }
    return status;
}
