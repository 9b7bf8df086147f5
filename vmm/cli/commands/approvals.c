/* mayfly approvals: lists and answers the calls that wait for a person. */
#include <stdio.h>
#include <string.h>

#include "vmm/cli/actions.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/policy/approval.h"

#define REASON_MAX 1000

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

static int list(const struct action_arguments *arguments, struct error *err)
{
    SCOPED_JSON json_object *requests = approval_list(err);

    if (!requests)
        return -1;
    if (arguments->values[0]) {
        display_json(requests);
        return 0;
    }
    for (size_t i = 0; i < json_object_array_length(requests); i++)
        print_request(json_object_array_get_idx(requests, i));
    return 0;
}

static int answer(const struct action_arguments *arguments, bool allowed, struct error *err)
{
    const char *reason = arguments->values[0];

    if (reason && strlen(reason) > REASON_MAX)
        return fail(err, ERROR_BAD_USAGE, "--reason is over %d bytes", REASON_MAX);
    return approval_answer(arguments->operands[0], allowed, reason, NULL, err);
}

static int allow(const struct action_arguments *arguments, struct error *err)
{
    return answer(arguments, true, err);
}

static int deny(const struct action_arguments *arguments, struct error *err)
{
    return answer(arguments, false, err);
}

static const char description[] =
    "An answer covers the one call that 'list' shows under that ID, with its input and files.\n"
    "A call that gets no answer by its deadline is denied.\n";

static const struct action actions[] = {
    {
        .name = "list",
        .summary = "list the calls that wait",
        .description = "Shows each call that waits for approval: its ID, its whole input, and its "
                       "files' hashes.\n",
        .examples = "# See what waits\n"
                    "mayfly approvals list\n",
        .options = {{"json", NULL, "print JSON"}},
        .run = list,
    },
    {
        .name = "allow",
        .summary = "let a waiting call run",
        .operands = "ID",
        .description = "Lets the call that 'mayfly approvals list' shows under ID run, once.\n",
        .examples = "# Let a call run\n"
                    "mayfly approvals allow \"$id\"\n",
        .options = {{"reason", "TEXT", "why, for the audit log"}},
        .needs = "the ID of a waiting call",
        .operands_max = 1,
        .run = allow,
    },
    {
        .name = "deny",
        .summary = "refuse a waiting call",
        .operands = "ID",
        .description = "Refuses the call that 'mayfly approvals list' shows under ID.\n",
        .examples = "# Refuse a call, and record why\n"
                    "mayfly approvals deny \"$id\" --reason 'wrong recipient'\n",
        .options = {{"reason", "TEXT", "why, for the audit log"}},
        .needs = "the ID of a waiting call",
        .operands_max = 1,
        .run = deny,
    },
    {0},
};

static int approvals_main(int argc, char **argv, struct error *err)
{
    return actions_run(actions, description, argc, argv, err);
}

const struct command command_approvals = {
    "approvals", "list and answer calls that wait for approval", approvals_main};
