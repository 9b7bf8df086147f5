/* mayfly approvals: lists and answers the calls that wait for a person. */
#include <stdio.h>
#include <string.h>

#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/policy/approval.h"

#define REASON_MAX 1000

static struct {
    bool json;
    const char *reason;
} given;

static void print_request(json_object *request)
{
    display_value(json_get(request, "id", json_type_string));
    putchar('\n');
    json_object_object_foreach (request, key, value) {
        if (!value || !strcmp(key, "id") || !strcmp(key, "version"))
            continue;
        fputs("  ", stdout);
        display_text(key, strlen(key));
        fputs(": ", stdout);
        /* A tool's input is already JSON text. Print it without quoting it again. */
        if (!strcmp(key, "input") && json_text(value))
            display_text(json_text(value), strlen(json_text(value)));
        else
            display_value(value);
        putchar('\n');
    }
}

static int list(char **operands, struct error *err)
{
    SCOPED_JSON json_object *requests = approval_list(NULL, NULL, err);

    (void)operands;
    if (!requests)
        return -1;
    if (given.json) {
        display_json(requests);
        return 0;
    }
    for (size_t i = 0; i < json_object_array_length(requests); i++)
        print_request(json_object_array_get_idx(requests, i));
    return 0;
}

static int answer(char **operands, bool allowed, struct error *err)
{
    const char *reason = given.reason;

    if (reason && strlen(reason) > REASON_MAX)
        return fail(err, ERROR_BAD_USAGE, "--reason is over %d bytes", REASON_MAX);
    return approval_answer(operands[0], allowed, reason, NULL, err);
}

static int allow(char **operands, struct error *err)
{
    return answer(operands, true, err);
}

static int deny(char **operands, struct error *err)
{
    return answer(operands, false, err);
}

static const struct command list_action = {
    .name = "approvals list",
    .summary = "list the calls that wait",
    .description = "Shows each call that waits for approval: its ID, its whole input, and its "
                   "files' hashes.\n",
    .examples = "# See what waits\n"
                "mayfly approvals list\n",
    .options = OPTIONS({"--json", option_flag, &given.json, "print JSON", NULL}),
    .run = list,
};

static const struct command allow_action = {
    .name = "approvals allow",
    .summary = "let a waiting call run",
    .usage = "[options] ID",
    .description = "Lets the call that 'mayfly approvals list' shows under ID run, once.\n",
    .examples = "# Let a call run\n"
                "mayfly approvals allow \"$id\"\n",
    .options =
        OPTIONS({"--reason TEXT", option_any, &given.reason, "why, for the audit log", NULL}),
    .operands_min = 1,
    .needs = "the ID of a waiting call",
    .operands_max = 1,
    .run = allow,
};

static const struct command deny_action = {
    .name = "approvals deny",
    .summary = "refuse a waiting call",
    .usage = "[options] ID",
    .description = "Refuses the call that 'mayfly approvals list' shows under ID.\n",
    .examples = "# Refuse a call, and record why\n"
                "mayfly approvals deny \"$id\" --reason 'wrong recipient'\n",
    .options =
        OPTIONS({"--reason TEXT", option_any, &given.reason, "why, for the audit log", NULL}),
    .operands_min = 1,
    .needs = "the ID of a waiting call",
    .operands_max = 1,
    .run = deny,
};

const struct command command_approvals = {
    .name = "approvals",
    .summary = "list and answer calls that wait for approval",
    .description =
        "An answer covers the one call that 'list' shows under that ID, with its input and files.\n"
        "A call that gets no answer by its deadline is denied.\n",
    .actions = ACTIONS(&list_action, &allow_action, &deny_action),
};
