/* mayfly snapshot: named copies of sandboxes. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/identity.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/cli/resume.h"
#include "vmm/cli/store_table.h"
#include "vmm/sandbox/exec.h"
#include "vmm/sandbox/export.h"
#include "vmm/sandbox/spec.h"

static bool as_json;
static bool quiet;
static struct sandbox_request importer;

static int create(char **operands, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_ENTRY struct sandbox_entry snapshot = SANDBOX_ENTRY_NONE;
    char id[SANDBOX_ID_SIZE];

    if (sandbox_check_name(operands[1], "snapshot", err) < 0 ||
        resume_find(&entry, operands[0], err) < 0)
        return -1;
    saved_new_id(&entry, id);
    if (saved_snapshot(&entry, &resume_options.order, id, operands[1], err) < 0 ||
        store_open(&snapshot, id, err) < 0)
        return fail_within(err, "cannot make a snapshot of %.80s", operands[0]);
    if (snapshot.disk_only)
        resume_note_no_memory(&entry);
    puts(id);
    return 0;
}

static int find_snapshot(struct sandbox_entry *entry, const char *word, struct error *err)
{
    const char *policy_file = resume_options.policy_file;
    SCOPED_POLICY struct policy *policy = policy_file ? policy_load(policy_file, err) : NULL;

    if ((policy_file && !policy) || store_find_snapshot(entry, word, err) < 0)
        return -1;
    return sandbox_check_policy(entry, policy, err);
}

static int salvage(char **operands, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    char id[SANDBOX_ID_SIZE];

    if (sandbox_check_name(operands[1], "snapshot", err) < 0)
        return -1;
    if (resume_find(&entry, operands[0], err) < 0) {
        store_close(&entry);
        if (err->code != ERROR_NOT_FOUND || find_snapshot(&entry, operands[0], err) < 0)
            return -1;
    }
    resume_options.order.disk_only = resume_options.order.salvages = true;
    saved_new_id(&entry, id);
    if (saved_snapshot(&entry, &resume_options.order, id, operands[1], err) < 0)
        return fail_within(err, "cannot salvage %.80s", operands[0]);
    puts(id);
    return 0;
}

static void add_snapshot(void *list, const struct sandbox_entry *entry)
{
    if (entry->state != SANDBOX_SNAPSHOT || json_get_flag(entry->spec, "for_fork"))
        return;
    json_object *about = store_describe(entry);
    json_object *saved = spec_part(about, "saved");
    const uint64_t size = (uint64_t)spec_number(saved, "size");

    json_set_text(about, "source", json_get_text(entry->spec, "source"));
    json_append(list, about);
    if (as_json)
        return;
    json_set_text(about, "size", units_format_size((size + MIB - 1) / MIB * MIB).text);
    json_set_text(about, "holds",
                  entry->damaged     ? "damaged"
                  : entry->disk_only ? "disk"
                                     : "memory");
}

static int list(char **operands, struct error *err)
{
    static const char *const columns[] = {"id",  "name",    "holds",   "size", "image",
                                          "key", "created", "expires", NULL};

    (void)operands;
    return store_table_print(add_snapshot, columns, as_json, quiet, err);
}

static int remove_one(const char *word, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_JSON json_object *caller = identity_describe();

    return store_find_snapshot(&entry, word, err) < 0 ? -1
                                                      : client_kill(&entry, "removed", caller, err);
}

static int remove_snapshots(char **operands, struct error *err)
{
    return store_table_act(operands, "remove", remove_one, err);
}

/* NULL for a standard stream. */
static const char *file_operand(const char *word)
{
    return strcmp(word, "-") ? word : NULL;
}

static int export(char **operands, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    const char *path = file_operand(operands[1]);

    if (!path && isatty(STDOUT_FILENO))
        return fail(err, ERROR_BAD_USAGE, "a snapshot is not for a terminal: name a file");
    if (find_snapshot(&entry, operands[0], err) < 0)
        return -1;
    SCOPED_JSON json_object *variables =
        snapshot_export(&entry, path, resume_options.order.disk_only, err);
    if (!variables)
        return fail_within(err, "cannot export %.80s", operands[0]);
    if (json_length(variables) > 0) {
        error_set(err, ERROR_NONE,
                  "the file holds the values of the variables %.700s (--disk-only leaves them out)",
                  json_format(variables, false, NULL));
        display_error(err);
    }
    return 0;
}

static int import(char **operands, struct error *err)
{
    const char *policy_file = resume_options.policy_file;
    SCOPED_POLICY struct policy *policy = policy_file ? policy_load(policy_file, err) : NULL;
    struct sandbox_request request = SANDBOX_REQUEST_INIT;
    char id[SANDBOX_ID_SIZE];

    request.policy = policy;
    request.engine = importer.engine;
    request.audit_file = importer.audit_file;
    request.audit_key_file = importer.audit_key_file;
    if ((policy_file && !policy) || sandbox_check_name(operands[0], "snapshot", err) < 0)
        return -1;
    if (snapshot_import(&request, operands[0], file_operand(operands[1]), id, err) < 0)
        return fail_within(err, "cannot import %.300s", operands[1]);
    puts(id);
    return 0;
}

static const struct command create_action = {
    .name = "snapshot create",
    .summary = "keep a copy of a sandbox",
    .usage = "[options] SANDBOX NAME",
    .description =
        "Keeps a copy of a sandbox that is running or paused, and prints its id. It has the\n"
        "sandbox's files and variables, and on the kvm engine its memory too.\n",
    .examples = "# Keep a sandbox that has been set up, and start another from it\n"
                "mayfly snapshot create work ready\n"
                "mayfly create --from ready\n",
    .options = OPTIONS({"--disk-only", option_flag, &resume_options.order.disk_only,
                        "leave out its memory and its processes", NULL}),
    .more_options = resume_policy_option,
    .operands_min = 2,
    .operands_max = 2,
    .run = create,
};

static const struct command list_action = {
    .name = "snapshot list",
    .alias = "ls",
    .summary = "list the snapshots",
    .description =
        "Lists the snapshots of this state folder, newest first, with those of API keys.\n",
    .examples = "# See which snapshots there are\n"
                "mayfly snapshot list\n",
    .options = OPTIONS({"--json", option_flag, &as_json, "print JSON", NULL},
                       {"-q, --quiet", option_flag, &quiet, "print only the ids", NULL}),
    .run = list,
};

static const struct command remove_action = {
    .name = "snapshot remove",
    .alias = "rm",
    .summary = "remove snapshots",
    .usage = "[options] SNAPSHOT...",
    .description = "Removes snapshots. Sandboxes that were started from them carry on.\n",
    .examples = "# Free a snapshot's space\n"
                "mayfly snapshot remove ready\n",
    .operands_min = 1,
    .operands_max = INT_MAX,
    .needs = "a SNAPSHOT",
    .run = remove_snapshots,
};

static const struct command export_action = {
    .name = "snapshot export",
    .summary = "write a snapshot to a file",
    .usage = "[options] SNAPSHOT FILE",
    .description =
        "Writes a snapshot and its image to FILE, for another host; '-' is standard output. The\n"
        "file is not encrypted. It holds all that the sandbox had, but no secret of the host's.\n",
    .examples = "# Take a snapshot to another host\n"
                "mayfly snapshot export ready ready.snapshot\n",
    .options = OPTIONS({"--disk-only", option_flag, &resume_options.order.disk_only,
                        "leave out its memory, its variables and its log", NULL}),
    .more_options = resume_policy_option,
    .operands_min = 2,
    .operands_max = 2,
    .run = export,
};

static const struct command import_action = {
    .name = "snapshot import",
    .summary = "store a snapshot from a file",
    .usage = "[options] NAME FILE",
    .description =
        "Stores an exported FILE as the snapshot NAME, and prints its id; '-' is standard input.\n"
        "The file is not trusted, and brings no grant with it.\n",
    .examples = "# Take in a snapshot from another host\n"
                "mayfly snapshot import ready ready.snapshot\n",
    .options = OPTIONS(
        {"--engine NAME", option_text, &importer.engine, "the engine that will run it (auto)",
         "$MAYFLY_ENGINE"},
        {"--policy FILE", option_once, &resume_options.policy_file,
         "deny whatever FILE does not grant", "$MAYFLY_POLICY"},
        {"--audit FILE", option_once, &importer.audit_file, "the audit log", "$MAYFLY_AUDIT"},
        {"--audit-key FILE", option_once, &importer.audit_key_file, "a key for the log's chain",
         "$MAYFLY_AUDIT_KEY_FILE"}),
    .operands_min = 2,
    .operands_max = 2,
    .run = import,
};

static const struct command salvage_action = {
    .name = "snapshot salvage",
    .summary = "copy a damaged disk as it is",
    .usage = "[options] SOURCE NAME",
    .description =
        "Copies the disk of a paused sandbox or a snapshot into the new snapshot NAME, even if it\n"
        "fails its checksum, and prints the id. SOURCE is not changed. Some of the copy's files\n"
        "may be wrong, and nothing will say which.\n",
    .examples = "# Get at the files of a sandbox whose disk is damaged\n"
                "mayfly snapshot salvage work rescued\n"
                "mayfly create --from rescued\n",
    .options = resume_policy_option,
    .operands_min = 2,
    .operands_max = 2,
    .run = salvage,
};

const struct command command_snapshot = {
    .name = "snapshot",
    .summary = "create, list, remove, export and import snapshots",
    .description =
        "A snapshot is a named copy of a sandbox. 'mayfly create --from' starts from one.\n",
    .actions = ACTIONS(&create_action, &list_action, &remove_action, &export_action, &import_action,
                       &salvage_action),
};
