/* mayfly task: lists and clears task histories, which a policy's sequence rules and caps use. */
#include <stdio.h>
#include <string.h>

#include "vmm/base/identity.h"
#include "vmm/cli/actions.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/policy/history.h"
#include "vmm/policy/policy.h"

enum forget_option {
    KEY,
    POLICY,
    AUDIT,
    AUDIT_KEY
};

static void print_cell(const char *text, int width)
{
    display_text(text, strlen(text));
    printf("%*s", MAX(width - (int)strlen(text), 0) + 2, "");
}

static void print_row(const char *task, const char *key, const char *expires)
{
    print_cell(task, 24);
    print_cell(key, 12);
    print_cell(expires, 24);
}

static int list(const struct action_arguments *arguments, struct error *err)
{
    SCOPED_JSON json_object *tasks = history_list(err);

    if (!tasks)
        return -1;
    if (arguments->values[0]) {
        display_json(tasks);
        return 0;
    }
    print_row("TASK", "KEY", "EXPIRES");
    puts("CALLS");
    for (size_t i = 0; i < json_length(tasks); i++) {
        json_object *task = json_object_array_get_idx(tasks, i);
        const char *key = json_get_text(task, "key");

        print_row(json_get_text(task, "task"), key ? key : "-", json_get_text(task, "expires"));
        display_json(json_get(task, "calls", json_type_object));
    }
    return 0;
}

static int record_forgetting(const struct action_arguments *arguments, json_object *details,
                             struct error *err)
{
    const char *const *given = arguments->values;
    const char *path = given[POLICY] ? given[POLICY] : setting_from_environment("MAYFLY_POLICY");
    struct audit_settings settings = {
        .path = given[AUDIT] ? given[AUDIT] : setting_from_environment("MAYFLY_AUDIT"),
        .key_file = given[AUDIT_KEY] ? given[AUDIT_KEY]
                                     : setting_from_environment("MAYFLY_AUDIT_KEY_FILE")};
    SCOPED_POLICY struct policy *policy = path ? policy_load(path, err) : NULL;
    SCOPED_JSON json_object *context = json_new_object();
    SCOPED_AUDIT struct audit log = AUDIT_NONE;

    if (path && !policy)
        return -1;
    if (policy)
        policy_complete_audit(policy, &settings);
    json_set(context, "caller", identity_describe());
    if (audit_open(&log, &settings, err) < 0 ||
        audit_add(&log, "task_forgotten", context, details, err) < 0 || audit_flush(&log, err) < 0)
        return -1;
    return audit_sync(&log, err);
}

static int forget(const struct action_arguments *arguments, struct error *err)
{
    const char *task = arguments->operands[0];
    SCOPED_HISTORY struct history history = HISTORY_NONE;
    SCOPED_JSON json_object *found = history_find(&history, task, arguments->values[KEY], err);

    /* Write the audit record first, so that a history is never cleared without one. */
    if (!found || record_forgetting(arguments, found, err) < 0 || history_remove(&history, err) < 0)
        return fail_within(err, "cannot forget the task '%.300s'", task);
    fputs("forgot ", stdout);
    display_value(json_get(found, "task", json_type_string));
    if (json_get_text(found, "key")) {
        fputs(", of the key ", stdout);
        display_value(json_get(found, "key", json_type_string));
    }
    putchar('\n');
    return 0;
}

static const char description[] =
    "Calls with the same --task share a history, which a policy's sequences and caps go by.\n"
    "It is kept in the state folder until it expires, or until it is forgotten.\n";

static const struct action actions[] = {
    {
        .name = "list",
        .summary = "list the tasks that have a history",
        .description =
            "Shows each task's id, its API key if it has one, when its history expires,\n"
            "and how often it has called each tool.\n",
        .examples = "# See which tasks have a history\n"
                    "mayfly task list\n",
        .options = {{"json", NULL, "print JSON"}},
        .run = list,
    },
    {
        .name = "forget",
        .summary = "clear a task's history",
        .operands = "ID",
        .description =
            "Clears the history of a task, which lifts its sequence rules and resets its caps.\n"
            "Do so only once the model has lost what it read. It is recorded in the audit log.\n",
        .examples = "# Clear the task that a denial named\n"
                    "mayfly task forget \"$id\"\n",
        .options = {{"key", "NAME", "the API key whose task it is, by name or id"},
                    {"policy", "FILE", "take the audit log from a policy ($MAYFLY_POLICY)"},
                    {"audit", "FILE", "the audit log ($MAYFLY_AUDIT)"},
                    {"audit-key", "FILE", "the key of a keyed log ($MAYFLY_AUDIT_KEY_FILE)"}},
        .needs = "the ID of a task",
        .operands_max = 1,
        .run = forget,
    },
    {0},
};

static int task_main(int argc, char **argv, struct error *err)
{
    return actions_run(actions, description, argc, argv, err);
}

const struct command command_task = {"task", "list and forget the histories of tasks", task_main};
