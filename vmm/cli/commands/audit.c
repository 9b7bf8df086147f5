/* mayfly audit: shows, reports on, verifies and rotates the audit log. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/audit/reset.h"
#include "vmm/audit/verify.h"
#include "vmm/cli/audit_options.h"
#include "vmm/cli/audit_report.h"
#include "vmm/cli/audit_show.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"

static struct {
    const char *head, *after, *retention, *html;
    struct audit_filter filter;
    bool json, follow;
} given;

#define JSON_OPTION                                                                                \
    {                                                                                              \
        "--json", option_flag, &given.json, "print JSON", NULL                                     \
    }

static int show(char **operands, struct error *err)
{
    SCOPED_AUDIT_FILTER struct audit_filter filter = given.filter;
    SCOPED_POLICY struct policy *policy = NULL;
    struct audit_settings settings;
    char path[PATH_MAX];

    if (audit_filter_begin(&filter, err) < 0 ||
        audit_options_find_log(operands[0], &policy, &settings, err) < 0 ||
        audit_locate(&settings, path, err) < 0)
        return -1;
    return (given.follow ? audit_show_following : audit_show)(path, &filter, given.json, err);
}

static int report(char **operands, struct error *err)
{
    SCOPED_POLICY struct policy *policy = NULL;
    struct task_query query = {.task = given.filter.task, .key = given.filter.key};

    if (audit_options_find_log(operands[0], &policy, &query.log, err) < 0)
        return -1;
    return audit_report(&query, given.html, err);
}

static int parse_hash(const char *text, char hash[SEAL_HASH_DIGITS + 1], const char **parsed,
                      struct error *err)
{
    if (!text)
        return 0;
    if (strlen(text) != SEAL_HASH_DIGITS || text[strspn(text, "0123456789abcdefABCDEF")])
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a hash of %d hex digits", text,
                    SEAL_HASH_DIGITS);
    for (size_t i = 0; i <= SEAL_HASH_DIGITS; i++)
        hash[i] = (char)tolower(text[i]);
    *parsed = hash;
    return 0;
}

static void print_verified(const struct audit_verification *found)
{
    for (size_t i = 0; i < json_object_array_length(found->torn); i++) {
        json_object *torn = json_object_array_get_idx(found->torn, i);
        display_value(json_get(torn, "file", json_type_string));
        printf(": line %s was torn by a crash; the next record accounts for it\n",
               json_format(json_get(torn, "line", json_type_int), false, NULL));
    }
    if (found->unsynced > 0)
        printf("%" PRIu64 " records had not been synced when the host stopped, and are gone\n",
               found->unsynced);
    if (!found->has_kept_head && !found->head)
        puts("the end is not checked: this state folder has no head for a log at this path");
    printf("ok: records %" PRIu64 " to %" PRIu64 " are unbroken, %s\nhead: %s\n", found->first,
           found->last.sequence, *found->last.key ? "keyed" : "not keyed", found->last.hash);
}

static void print_verification(const struct audit_verification *found, const struct error *fault)
{
    SCOPED_JSON json_object *document = json_new_object();

    json_set_flag(document, "ok", !fault);
    json_set_int(document, "records", (int64_t)found->records);
    json_set_int(document, "first", (int64_t)found->first);
    json_set_text(document, "head", fault ? NULL : found->last.hash);
    json_set_flag(document, "keyed", *found->last.key);
    json_set_flag(document, "end_checked", found->has_kept_head || found->head);
    json_set_int(document, "unsynced", (int64_t)found->unsynced);
    json_set(document, "torn", json_object_get(found->torn));
    json_set_text(document, "error", fault ? fault->message : NULL);
    display_json(document);
}

static int verify(char **operands, struct error *err)
{
    SCOPED_POLICY struct policy *policy = NULL;
    SCOPED_JSON json_object *torn = json_new_array();
    struct audit_verification found = {.torn = torn};
    struct audit_settings settings;
    char hashes[2][SEAL_HASH_DIGITS + 1];

    if (parse_hash(given.head, hashes[0], &found.head, err) < 0 ||
        parse_hash(given.after, hashes[1], &found.after, err) < 0 ||
        audit_options_find_log(operands[0], &policy, &settings, err) < 0)
        return -1;
    int status = audit_verify(&settings, &found, err);
    if (given.json)
        print_verification(&found, status < 0 ? err : NULL);
    else if (status == 0)
        print_verified(&found);
    return status;
}

static int rotate(char **operands, struct error *err)
{
    SCOPED_POLICY struct policy *policy = NULL;
    SCOPED_AUDIT struct audit log = AUDIT_NONE;
    struct audit_settings settings;
    const char *retention = given.retention;

    if (audit_options_find_log(operands[0], &policy, &settings, err) < 0 ||
        (retention && audit_parse_retention(retention, &settings.retention, err) < 0))
        return -1;
    settings.expire_unlimited = retention != NULL;
    if (settings.path && access(settings.path, F_OK) < 0)
        return fail_errno(err, "cannot rotate %s", settings.path);
    return audit_open(&log, &settings, err) < 0 ? -1 : audit_rotate(&log, err);
}

static int reset(char **operands, struct error *err)
{
    SCOPED_POLICY struct policy *policy = NULL;
    SCOPED_JSON json_object *document = json_new_object();
    struct audit_settings settings;
    struct archive_path folder;

    if (audit_options_find_log(operands[0], &policy, &settings, err) < 0 ||
        audit_reset(&settings, &folder, err) < 0)
        return -1;
    json_set_text(document, "moved_to", folder.text);
    if (given.json)
        display_json(document);
    else
        puts(folder.text);
    return 0;
}

static const struct command show_action = {
    .name = "audit show",
    .summary = "print the events that pass filters",
    .usage = "[options] [FILE]",
    .description = "Prints the events that pass every filter. WHEN is 2026-01-31, or "
                   "2026-01-31T09:30Z (UTC\n"
                   "unless a zone is given), or a time ago, such as 2h. A date is all of that "
                   "day.\n" WHICH_LOG,
    .examples = "# What was denied in the last two hours\n"
                "mayfly audit show --status denied --since 2h\n"
                "# Watch one key's egress from now on\n"
                "mayfly audit show --follow --since 1s --key my-agent --event egress\n",
    .options = OPTIONS(
        {"--id ID", option_any, &given.filter.id, "events of the runs whose ids begin with this",
         NULL},
        {"--task ID", option_any, &given.filter.task, "events of this task", NULL},
        {"--tool NAME", option_any, &given.filter.tool, "calls of this tool", NULL},
        {"--key NAME", option_any, &given.filter.key, "what this API key did, by its name or id",
         NULL},
        {"--event NAME", option_any, &given.filter.event, "events of this kind, such as egress",
         NULL},
        {"--status STATUS", option_any, &given.filter.status,
         "results with this status, such as denied", NULL},
        {"--label KEY=VALUE", option_any, &given.filter.label, "events with this label", NULL},
        {"--since WHEN", option_any, &given.filter.since, "none earlier", NULL},
        {"--until WHEN", option_any, &given.filter.until, "none later", NULL},
        {"-f, --follow", option_flag, &given.follow, "go on to print new events, until interrupted",
         NULL},
        JSON_OPTION),
    .more_options = audit_options,
    .operands_max = 1,
    .run = show,
};

static const struct command report_action = {
    .name = "audit report",
    .summary = "tell the story of one task",
    .usage = "--task ID [options] [FILE]",
    .description =
        "Tells what a task did, in order: who asked, what ran, what went in and came out, which\n"
        "hosts and secrets were used, what was denied, and who approved what. It also checks the\n"
        "chain, and exits 125 after the report if that does not hold.\n" WHICH_LOG,
    .examples = "# A page for an auditor\n"
                "mayfly audit report --task order-17 --html order-17.html\n",
    .options = OPTIONS(
        {"--task ID", option_any, &given.filter.task, "the task", NULL},
        {"--key NAME", option_once, &given.filter.key, "only this API key's task of that id", NULL},
        {"--html FILE", option_once, &given.html,
         "write one HTML page in place of text; - is stdout", NULL}),
    .more_options = audit_options,
    .operands_max = 1,
    .run = report,
};

static const struct command verify_action = {
    .name = "audit verify",
    .summary = "check that the log is unbroken",
    .usage = "[options] [FILE]",
    .description =
        "Exits 0 only for an unbroken log that reaches the head kept in the state folder,\n"
        "and prints its head hash. Keep that elsewhere, to check a copy with "
        "--head.\n" WHICH_LOG,
    .examples = "# Check the chain\n"
                "mayfly audit verify\n",
    .options = OPTIONS({"--head HASH", option_any, &given.head,
                        "a head that was printed earlier, which the log must still hold", NULL},
                       {"--after HASH", option_any, &given.after,
                        "for a part of a log: the hash that its first line must follow", NULL},
                       JSON_OPTION),
    .more_options = audit_options,
    .operands_max = 1,
    .run = verify,
};

static const struct command rotate_action = {
    .name = "audit rotate",
    .summary = "start a new file, and remove expired ones",
    .usage = "[options] [FILE]",
    .description = "Starts a new file, compresses the old one, and removes those that have "
                   "expired.\n" WHICH_LOG,
    .examples = "# Keep 90 days\n"
                "mayfly audit rotate --retention 90d\n",
    .options = OPTIONS({"--retention TIME", option_any, &given.retention,
                        "remove what is older, unless its policy set a longer period", NULL},
                       JSON_OPTION),
    .more_options = audit_options,
    .operands_max = 1,
    .run = rotate,
};

static const struct command reset_action = {
    .name = "audit reset",
    .summary = "set the log aside, and start a new one",
    .usage = "[options] [FILE]",
    .description = "Moves the log and its rotated files into a new folder beside it, prints that "
                   "folder,\n"
                   "and starts a new chain. Nothing is deleted.\n" WHICH_LOG,
    .examples = "# Start afresh, after a log was cut or moved away\n"
                "mayfly audit reset\n",
    .options = OPTIONS(JSON_OPTION),
    .more_options = audit_options,
    .operands_max = 1,
    .run = reset,
};

const struct command command_audit = {
    .name = "audit",
    .summary = "read, verify or rotate the audit log",
    .description = "Every sandbox is recorded in the audit log, as lines of JSON that are chained "
                   "by hashes.\n",
    .actions = ACTIONS(&show_action, &report_action, &verify_action, &rotate_action, &reset_action),
};
