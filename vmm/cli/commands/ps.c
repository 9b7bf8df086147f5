/* mayfly ps: lists the sandboxes in the state folder, whichever front end started them. */
#include <stdio.h>
#include <string.h>

#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/sandbox/store.h"

static bool as_json;
static bool quiet;

static const char *const columns[] = {"id",  "name", "state",   "kind",    "image",
                                      "key", "task", "created", "expires", NULL};

static void add_sandbox(void *list, const struct sandbox_entry *entry)
{
    if (entry->state != SANDBOX_SNAPSHOT)
        json_append(list, store_describe(entry));
}

static int newest_first(const void *left, const void *right)
{
    return strcmp(json_get_text(*(json_object *const *)right, "created"),
                  json_get_text(*(json_object *const *)left, "created"));
}

static int list_sandboxes(char **operands, struct error *err)
{
    SCOPED_JSON json_object *list = json_new_array();
    SCOPED_JSON json_object *problems = json_new_array();

    (void)operands;
    if (store_each(add_sandbox, list, problems, err) < 0)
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

const struct command command_ps = {
    .name = "ps",
    .summary = "list the sandboxes",
    .description =
        "Lists the sandboxes of this state folder, newest first. A server's sandboxes and runs "
        "are\n"
        "among them. One that is found to have crashed is reported, recorded and cleared away.\n",
    .examples = "# See what is running\n"
                "mayfly ps\n",
    .options = OPTIONS({"--json", option_flag, &as_json, "print JSON", NULL},
                       {"-q, --quiet", option_flag, &quiet, "print only the ids", NULL}),
    .run = list_sandboxes,
};
