/* mayfly policy: checks policy files. */
#include <limits.h>
#include <stdio.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/cli/actions.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/policy/webhook_key.h"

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

static bool check_file(const char *path, bool json)
{
    SCOPED_FAULTS struct faults faults = {0};
    SCOPED_POLICY struct policy *policy = policy_check(path, &faults);

    if (policy && !webhook_keys_are_sound(policy, &faults))
        policy_free(&policy);
    (json ? print_json : print_text)(path, policy, &faults);
    return policy != NULL;
}

static int check(const struct action_arguments *arguments, struct error *err)
{
    const char *default_path = setting_from_environment("MAYFLY_POLICY");
    bool json = arguments->values[0];
    bool valid = true;

    if (!*arguments->operands && !default_path)
        return fail(err, ERROR_BAD_USAGE, "'mayfly policy check' needs a policy file");
    if (!*arguments->operands)
        valid = check_file(default_path, json);
    for (char **path = arguments->operands; *path; path++)
        valid &= check_file(*path, json);
    return valid ? 0 : EXIT_MAYFLY;
}

static int schema(const struct action_arguments *arguments, struct error *err)
{
    SCOPED_FD int fd = paths_open_shipped("policy.schema.json", err);
    SCOPED_BUFFER struct buffer text = {0};

    (void)arguments;
    if (fd < 0 || buffer_read_fd(&text, fd, "the policy schema", MIB, err) < 0)
        return -1;
    fputs(text.data, stdout);
    return 0;
}

static const char description[] =
    "A policy says what callers may ask for, and whatever it does not grant is denied. To see\n"
    "what a request would get, add --dry-run to 'mayfly run' or 'mayfly call'.\n";

static const struct action actions[] = {
    {
        .name = "check",
        .summary = "name every fault in a policy",
        .operands = "[FILE...]",
        .description =
            "Names every fault in each policy, with its line, and exits 125 if there is one.\n"
            "FILE defaults to $MAYFLY_POLICY.\n",
        .examples = "# Check a policy before it is used\n"
                    "mayfly policy check policy.json\n",
        .options = {{"json", NULL, "print JSON"}},
        .operands_max = INT_MAX,
        .run = check,
    },
    {
        .name = "schema",
        .summary = "print the JSON Schema of a policy",
        .description = "Prints the JSON Schema of a policy file, for editors.\n",
        .examples = "# Save it, to be named in a policy's \"$schema\"\n"
                    "mayfly policy schema >policy.schema.json\n",
        .run = schema,
    },
    {0},
};

static int policy_main(int argc, char **argv, struct error *err)
{
    return actions_run(actions, description, argc, argv, err);
}

const struct command command_policy = {"policy", "check a policy file", policy_main};
