/* mayfly policy: checks policy files, and suggests one from the audit log. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/cli/audit_options.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/policy/webhook_key.h"
#include "vmm/review/suggest.h"

static bool as_json;
static struct task_query query;

static void print_json(const char *path, const struct policy *policy, const struct faults *faults)
{
    SCOPED_JSON json_object *report = json_new_object();
    json_object *lists[] = {json_new_array(), json_new_array()};

    for (size_t i = 0; i < faults->count; i++) {
        json_object *entry = json_new_object();
        json_set_text(entry, "file", faults->items[i].file);
        json_set_int(entry, "line", faults->items[i].line);
        json_set_text(entry, "message", faults->items[i].message);
        json_append(lists[faults->items[i].is_note], entry);
    }
    json_set_text(report, "file", path);
    json_set_flag(report, "ok", policy);
    json_set_text(report, "sha256", policy ? policy->hash.hex : NULL);
    json_set(report, "faults", lists[false]);
    json_set(report, "notes", lists[true]);
    display_json(report);
}

static void print_text(const char *path, const struct policy *policy, const struct faults *faults)
{
    size_t unshown = faults->errors;
    struct error line;

    for (size_t i = 0; i < faults->count; i++) {
        fault_describe(&faults->items[i], ERROR_BAD_POLICY, &line);
        if (faults->items[i].is_note)
            puts(line.message);
        else
            fprintf(stderr, "mayfly: %s\n", line.message);
        fflush(stdout); /* both streams may go to one log */
        unshown -= !faults->items[i].is_note;
    }
    if (unshown > 0)
        fprintf(stderr, "mayfly: and %zu more faults\n", unshown);
    if (policy)
        printf("%s: ok, sha256 %s\n", path, policy->hash.hex);
}

static bool check_file(const char *path)
{
    SCOPED_FAULTS struct faults faults = {0};
    SCOPED_POLICY struct policy *policy = policy_check(path, &faults);

    if (policy && !webhook_keys_are_sound(policy, &faults))
        policy_free(&policy);
    (as_json ? print_json : print_text)(path, policy, &faults);
    return policy != NULL;
}

static int check(char **operands, struct error *err)
{
    const char *default_path = option_from_environment("MAYFLY_POLICY");
    bool valid = true;

    if (!*operands && !default_path)
        return fail(err, ERROR_BAD_USAGE, "'mayfly policy check' needs a policy file");
    if (!*operands)
        valid = check_file(default_path);
    for (char **path = operands; *path; path++)
        valid &= check_file(*path);
    return valid ? 0 : EXIT_MAYFLY;
}

static int schema(char **operands, struct error *err)
{
    SCOPED_FD int fd = paths_open_shipped("policy.schema.json", err);
    SCOPED_BUFFER struct buffer text = {0};

    (void)operands;
    if (fd < 0 || buffer_read_fd(&text, fd, "the policy schema", MIB, err) < 0)
        return -1;
    fputs(text.data, stdout);
    return 0;
}

static int suggest(char **operands, struct error *err)
{
    SCOPED_POLICY struct policy *policy = NULL;
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_BUFFER struct buffer warnings = {0};

    if (audit_options_find_log(operands[0], &policy, &query.log, err) < 0 ||
        suggest_policy(&query, policy, &text, &warnings, err) < 0)
        return -1;
    fputs(text.data, stdout);
    fflush(stdout); /* both streams may go to one terminal */
    for (const char *line = warnings.data; line && *line; line = strchr(line, '\n') + 1)
        fprintf(stderr, "mayfly: %.*s\n", (int)strcspn(line, "\n"), line);
    return 0;
}

static const struct command check_action = {
    .name = "policy check",
    .summary = "name every fault in a policy",
    .usage = "[options] [FILE...]",
    .description =
        "Names every fault in each policy, with its line, and exits 125 if there is one.\n"
        "FILE defaults to $MAYFLY_POLICY.\n",
    .examples = "# Check a policy before it is used\n"
                "mayfly policy check policy.json\n",
    .options = OPTIONS({"--json", option_flag, &as_json, "print JSON", NULL}),
    .operands_max = INT_MAX,
    .run = check,
};

static const struct command schema_action = {
    .name = "policy schema",
    .summary = "print the JSON Schema of a policy",
    .description = "Prints the JSON Schema of a policy file, for editors.\n",
    .examples = "# Save it, to be named in a policy's \"$schema\"\n"
                "mayfly policy schema >policy.schema.json\n",
    .run = schema,
};

static const struct command suggest_action = {
    .name = "policy suggest",
    .summary = "print the narrowest policy for what a task did",
    .usage = "--task ID [options] [FILE]",
    .description =
        "Reads a task in the audit log FILE, and prints the narrowest policy that would have\n"
        "allowed what it did. What was denied appears in comments, and is not granted. Tools,\n"
        "secrets and restrictions come from the policy that the task ran under.\n" WHICH_LOG,
    .examples = "# Run a job once, and then hold it to what it needed\n"
                "mayfly run --task trial -- python3 -c 'print(6 * 7)'\n"
                "mayfly policy suggest --task trial >narrow.json\n",
    .options = OPTIONS(
        {"--task ID", option_any, &query.task, "the task", NULL},
        {"--key NAME", option_once, &query.key, "choose this API key's task of that id", NULL}),
    .more_options = audit_options,
    .operands_max = 1,
    .run = suggest,
};

const struct command command_policy = {
    .name = "policy",
    .summary = "check a policy file, or suggest one",
    .description =
        "A policy says what callers may ask for, and whatever it does not grant is denied. To see\n"
        "what a request would get, add --dry-run to 'mayfly run' or 'mayfly call'.\n",
    .actions = ACTIONS(&check_action, &suggest_action, &schema_action),
};
