/* mayfly task: lists and clears task histories, which a policy's sequence rules and caps use. */
#include <stdio.h>

#include "vmm/base/identity.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/policy/history.h"
#include "vmm/policy/policy.h"

static struct {
    bool json;
    const char *key;
    const char *policy;
    struct audit_settings audit;
} given;

static int list(char **operands, struct error *err)
{
    SCOPED_JSON json_object *tasks = history_list(err);

    (void)operands;
    if (!tasks)
        return -1;
    if (given.json)
        display_json(tasks);
    else
        display_table(tasks, (const char *const[]){"task", "key", "expires", "calls", NULL});
    return 0;
}

static int record_forgetting(json_object *task, struct error *err)
{
    const char *path = given.policy;
    struct audit_settings settings = given.audit;
    SCOPED_POLICY struct policy *policy = path ? policy_load(path, err) : NULL;
    SCOPED_JSON json_object *context = json_new_object();
    SCOPED_JSON json_object *details = json_copy(task);
    SCOPED_AUDIT struct audit log = AUDIT_NONE;

    if (path && !policy)
        return -1;
    if (policy)
        policy_complete_audit(policy, &settings);
    /* In a keyed log, a record's "key" is the chain's. */
    json_set_text(details, "key_name", json_get_text(task, "key"));
    json_object_object_del(details, "key");
    json_set(context, "caller", identity_describe());
    if (audit_open(&log, &settings, err) < 0 ||
        audit_add(&log, "task_forgotten", context, details, err) < 0 || audit_flush(&log, err) < 0)
        return -1;
    return audit_sync(&log, err);
}

static int forget(char **operands, struct error *err)
{
    const char *task = operands[0];
    SCOPED_HISTORY struct history history = HISTORY_NONE;
    SCOPED_JSON json_object *found = history_find(&history, task, given.key, err);

    /* Write the audit record first, so that a history is never cleared without one. */
    if (!found || record_forgetting(found, err) < 0 || history_remove(&history, err) < 0)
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

static const struct command list_action = {
    .name = "task list",
    .summary = "list the tasks that have a history",
    .description = "Shows each task's id, its API key if it has one, when its history expires,\n"
                   "and how often it has called each tool.\n",
    .examples = "# See which tasks have a history\n"
                "mayfly task list\n",
    .options = OPTIONS({"--json", option_flag, &given.json, "print JSON", NULL}),
    .run = list,
};

static const struct command forget_action = {
    .name = "task forget",
    .summary = "clear a task's history",
    .usage = "[options] ID",
    .description =
        "Clears the history of a task, which lifts its sequence rules and resets its caps.\n"
        "Do so only once the model has lost what it read. It is recorded in the audit log.\n",
    .examples = "# Clear the task that a denial named\n"
                "mayfly task forget \"$id\"\n",
    .options =
        OPTIONS({"--key NAME", option_once, &given.key,
                 "the API key whose task it is, by name or id", NULL},
                {"--policy FILE", option_once, &given.policy, "take the audit log from a policy",
                 "$MAYFLY_POLICY"},
                {"--audit FILE", option_once, &given.audit.path, "the audit log", "$MAYFLY_AUDIT"},
                {"--audit-key FILE", option_once, &given.audit.key_file, "the key of a keyed log",
                 "$MAYFLY_AUDIT_KEY_FILE"}),
    .operands_min = 1,
    .needs = "the ID of a task",
    .operands_max = 1,
    .run = forget,
};

const struct command command_task = {
    .name = "task",
    .summary = "list and forget the histories of tasks",
    .description =
        "Calls with the same --task share a history, which a policy's sequences and caps go by.\n"
        "It is kept in the state folder until it expires, or until it is forgotten.\n",
    .actions = ACTIONS(&list_action, &forget_action),
};
