/* mayfly ps: lists the sandboxes in the state folder, whichever front end started them. */
#include "vmm/cli/command.h"
#include "vmm/cli/store_table.h"

static bool as_json;
static bool quiet;

static const char *const columns[] = {"id",  "name", "state",   "kind",    "image",
                                      "key", "task", "created", "expires", NULL};

/* In JSON these are all "paused", and "saved" has the rest. */
static const char *pause_word(const struct sandbox_entry *entry)
{
    if (entry->damaged)
        return "paused/damaged";
    if (entry->is_idle)
        return "paused/idle";
    return entry->is_frozen ? "paused/frozen" : entry->disk_only ? "paused/disk" : "paused";
}

static void add_sandbox(void *list, const struct sandbox_entry *entry)
{
    if (entry->state == SANDBOX_SNAPSHOT)
        return;
    json_object *about = store_describe(entry);
    if (entry->state == SANDBOX_PAUSED && !as_json)
        json_set_text(about, "state", pause_word(entry));
    json_append(list, about);
}

static int list_sandboxes(char **operands, struct error *err)
{
    (void)operands;
    return store_table_print(add_sandbox, columns, as_json, quiet, err);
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
