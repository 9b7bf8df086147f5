/* mayfly volume: named disks that outlive sandboxes. */
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/random.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/cli/run_console.h"
#include "vmm/policy/decide.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/volume_actions.h"

static struct {
    bool json;
    bool quiet;
    bool overwrite;
    uint64_t size;
    const char *key;
    const char *policy;
    const char *engine;
    bool allow_weak_jail;
    struct audit_settings audit;
} given;

struct caller {
    struct sandbox_request request;
    struct policy *policy;
    char *owner;
};

static void caller_close(struct caller *caller)
{
    policy_free(&caller->policy);
    free(caller->owner);
}
#define SCOPED_CALLER SCOPED(caller_close)

static bool is_of_key(json_object *volume, const char *key)
{
    return !strcmp(json_get_text(volume, "key") ?: "", key) ||
           !strcmp(json_get_text(volume, "key_id") ?: "", key);
}

/* A revoked key's name can be given to a new key, so a name may stand for several ids. */
static int find_owner(struct caller *caller, const char *name, struct error *err)
{
    SCOPED_JSON json_object *list = volume_list(NULL, true, false, err);

    for (size_t i = 0; i < json_length(list); i++) {
        json_object *volume = json_object_array_get_idx(list, i);

        if (strcmp(json_get_text(volume, "name"), name) != 0 || !is_of_key(volume, given.key))
            continue;
        if (caller->owner)
            return fail(err, ERROR_BAD_USAGE,
                        "several keys have had that name: give its id, from 'mayfly volume list "
                        "--json'");
        caller->request.volume_owner = caller->owner = text_copy(json_get_text(volume, "key_id"));
    }
    if (list && !caller->owner)
        return fail(err, ERROR_NOT_FOUND, "the key '%.80s' has no volume '%.80s'", given.key, name);
    return list ? 0 : -1;
}

static int caller_open(struct caller *caller, const char *name, struct error *err)
{
    caller->request = SANDBOX_REQUEST_INIT;
    caller->request.audit_file = given.audit.path;
    caller->request.audit_key_file = given.audit.key_file;
    caller->request.engine = given.engine;
    caller->request.allow_weak_jail = given.allow_weak_jail;
    if (given.policy && given.key)
        return fail(err, ERROR_DENIED, "denied: under a policy, no key's volume can be named");
    if (given.policy && !(caller->request.policy = caller->policy = policy_load(given.policy, err)))
        return -1;
    return given.key ? find_owner(caller, name, err) : 0;
}

static int make_volume(const struct caller *caller, const char *name, struct error *err)
{
    char id[SANDBOX_ID_SIZE];

    random_hex(id, 2 * SANDBOX_ID_BYTES);
    return volume_create(&caller->request, id, name, given.size, err);
}

static int create(char **operands, struct error *err)
{
    SCOPED_CALLER struct caller caller = {0};
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    if (caller_open(&caller, operands[0], err) < 0 || make_volume(&caller, operands[0], err) < 0 ||
        volume_open(&volume, NULL, operands[0], err) < 0)
        return -1;
    SCOPED_JSON json_object *about = volume_describe(&volume);
    if (given.json)
        display_json(about);
    else
        puts(volume.name);
    return 0;
}

static int list(char **operands, struct error *err)
{
    SCOPED_JSON json_object *volumes = volume_list(NULL, true, true, err);

    (void)operands;
    if (!volumes)
        return -1;
    if (given.json) {
        display_json(volumes);
        return 0;
    }
    for (size_t i = 0; i < json_length(volumes); i++) {
        json_object *row = json_object_array_get_idx(volumes, i);
        const uint64_t used = (uint64_t)spec_number(row, "used");

        if (given.quiet && !json_get_text(row, "key_id"))
            puts(json_get_text(row, "name"));
        json_set_text(row, "size", units_format_size((uint64_t)spec_number(row, "size")).text);
        json_set_text(row, "used", units_format_size(roundup(used, MIB)).text);
    }
    if (!given.quiet)
        display_table(volumes, (const char *const[]){"name", "size", "used", "state", "key",
                                                     "created", NULL});
    return 0;
}

static int remove_volumes(char **operands, struct error *err)
{
    int status = 0;

    for (; *operands; operands++) {
        SCOPED_CALLER struct caller caller = {0};

        if (caller_open(&caller, *operands, err) < 0 ||
            volume_remove(&caller.request, *operands, err) < 0) {
            display_error(err);
            status = EXIT_MAYFLY;
        } else {
            puts(*operands);
        }
    }
    return status;
}

/* Under a policy, an archive is a copy in or out like any other. */
static int check_archive(const struct caller *caller, const char *name, const char *file,
                         bool writes, char real[PATH_MAX], struct error *err)
{
    SCOPED_DECISION struct decision decision = {0};
    struct audit_settings audit = given.audit;
    char own[3][PATH_MAX];
    char path[PATH_MAX];

    if (!pathname_resolve(file, real))
        return fail_errno(err, "cannot tell where %s leads", file);
    if (!caller->policy)
        return 0;
    policy_complete_audit(caller->policy, &audit);
    if (paths_state(path, err) < 0 || !pathname_resolve(path, own[0]) ||
        audit_locate(&audit, path, err) < 0 || !pathname_resolve(path, own[1]) ||
        !pathname_resolve(audit.key_file ?: path, own[2]))
        return fail_errno(err, "cannot tell where mayfly's own files are");
    const struct policy_copy copy = {real, .guest = "/volume"};
    policy_decide_copies(caller->policy,
                         &(struct policy_request){.inputs = &copy,
                                                  .input_count = !writes,
                                                  .outputs = &copy,
                                                  .output_count = writes,
                                                  .state_folder = own[0],
                                                  .audit_log = own[1],
                                                  .audit_key = own[2]},
                         &decision);
    if (decision.verdict != VERDICT_DENY)
        return 0;
    error_set(err, ERROR_DENIED, "denied: %s", decision.reason.message);
    return volume_refuse(&caller->request, writes ? "export" : "import", name, real, err);
}

static int run_helper(const struct caller *caller, const struct volume *volume, enum volume_job job,
                      int archive, struct error *err)
{
    /* As for --json, the console's own streams are left alone. */
    SCOPED_RUN_OPTIONS struct run_options options = {caller->request, .json = true,
                                                     .no_stdin = true};
    SCOPED_RESULT struct sandbox_result result;
    struct volume_helper helper;

    volume_helper_prepare(&helper, &options.request, volume, job);
    *(volume_job_writes(job) ? &options.request.io.input : &options.request.io.outputs[0]) =
        archive;
    sandbox_result_init(&result);
    run_console_start(&options, &result);
    return volume_helper_check(&result, err);
}

/* A file gets its name only once it is whole. */
static int export_to_file(const struct caller *caller, const struct volume *volume,
                          enum volume_job job, const char *path, struct error *err)
{
    SCOPED_FREE char *draft = text_format("%s.XXXXXX", path);
    SCOPED_FD int file = mkostemp(draft, O_CLOEXEC);

    if (file < 0)
        return fail_errno(err, "cannot write %s", path);
    int status = run_helper(caller, volume, job, file, err);
    if (status == 0 && (fsync(file) < 0 || rename(draft, path) < 0))
        status = fail_errno(err, "cannot write %s", path);
    if (status < 0)
        unlink(draft);
    return status;
}

static int export(char **operands, struct error *err)
{
    const char *file = operands[1];
    const bool is_stdout = !strcmp(file, "-");
    const enum volume_job job =
        !fnmatch("*.gz", file, FNM_CASEFOLD) || !fnmatch("*.tgz", file, FNM_CASEFOLD)
            ? VOLUME_EXPORT_GZIP
            : VOLUME_EXPORT;
    SCOPED_CALLER struct caller caller = {0};
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    char real[PATH_MAX];
    struct stat info;

    if (is_stdout && isatty(STDOUT_FILENO))
        return fail(err, ERROR_BAD_USAGE, "an archive is not for a terminal: name a file");
    if (caller_open(&caller, operands[0], err) < 0 ||
        volume_open(&volume, caller.owner, operands[0], err) < 0 ||
        (!is_stdout && check_archive(&caller, volume.name, file, true, real, err) < 0) ||
        volume_admit(&caller.request, &volume, "export", is_stdout ? file : real, false, err) < 0)
        return -1;
    if (is_stdout)
        return run_helper(&caller, &volume, job, STDOUT_FILENO, err);
    if (stat(file, &info) < 0 || S_ISREG(info.st_mode))
        return export_to_file(&caller, &volume, job, real, err);
    SCOPED_FD int stream = open(file, O_WRONLY | O_NOCTTY | O_CLOEXEC);
    return stream < 0 ? fail_errno(err, "cannot write %s", file)
                      : run_helper(&caller, &volume, job, stream, err);
}

static int open_archive(const struct caller *caller, const char *name, const char *file,
                        char real[PATH_MAX], struct error *err)
{
    struct stat info;

    snprintf(real, PATH_MAX, "%s", file);
    if (!strcmp(file, "-"))
        return fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    if (check_archive(caller, name, file, false, real, err) < 0)
        return -1;
    SCOPED_FD int fd = open(caller->policy ? real : file, O_RDONLY | O_NOCTTY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &info) < 0)
        return fail_errno(err, "cannot read %s", file);
    if (S_ISDIR(info.st_mode))
        return fail(err, ERROR_BAD_USAGE,
                    "%.400s is a folder: pipe 'tar -C FOLDER -c .' in, with - as the FILE", file);
    return fd_take(&fd);
}

static int import(char **operands, struct error *err)
{
    const char *name = operands[0];
    SCOPED_CALLER struct caller caller = {0};
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    char real[PATH_MAX];
    struct error ignored;

    SCOPED_FD int archive = caller_open(&caller, name, err) < 0
                                ? -1
                                : open_archive(&caller, name, operands[1], real, err);
    if (archive < 0)
        return -1;
    const bool is_new = volume_open(&volume, caller.owner, name, err) < 0;
    if (is_new && (err->code != ERROR_NOT_FOUND || make_volume(&caller, name, err) < 0 ||
                   volume_open(&volume, NULL, name, err) < 0))
        return -1;
    if (given.size && roundup(given.size, MIB) != volume.size)
        return fail(err, ERROR_BAD_USAGE, "the volume '%s' exists, and its size is %s", name,
                    units_format_size(volume.size).text);
    if (volume_admit(&caller.request, &volume, "import", real, true, err) == 0 &&
        run_helper(&caller, &volume, given.overwrite ? VOLUME_REPLACE : VOLUME_IMPORT, archive,
                   err) == 0)
        return 0;
    /* After a conflict, someone else has begun to use it. */
    if (is_new && err->code != ERROR_CONFLICT)
        (void)!volume_remove(&caller.request, name, &ignored);
    return fail_within(err, "cannot import %s", operands[1]);
}

/* clang-format off */
#define JSON_OPTION {"--json", option_flag, &given.json, "print JSON", NULL}
#define SIZE_OPTION {"--size SIZE", option_size, &given.size, "the most that it can hold (10G)", NULL}
#define KEY_OPTION {"--key NAME", option_text, &given.key, "it belongs to this API key", NULL}
#define ENGINE_OPTIONS                                                                             \
    {"--engine NAME", option_text, &given.engine,                                                  \
     "auto, kvm, qemu or libvirt ($MAYFLY_ENGINE, or auto)", "$MAYFLY_ENGINE"},                    \
    {"--allow-weak-jail", option_flag, &given.allow_weak_jail,                                     \
     "run QEMU even without namespaces or Landlock", NULL}
/* clang-format on */

static const struct option_row shared_options[] = {
    {"--policy FILE", option_once, &given.policy, "deny whatever FILE does not grant",
     "$MAYFLY_POLICY"},
    {"--audit FILE", option_once, &given.audit.path,
     "the audit log ($MAYFLY_AUDIT, or one in the state folder)", "$MAYFLY_AUDIT"},
    {"--audit-key FILE", option_once, &given.audit.key_file, "a key for the log's chain",
     "$MAYFLY_AUDIT_KEY_FILE"},
    {0},
};

static const struct command create_action = {
    .name = "volume create",
    .summary = "make an empty volume",
    .usage = "[options] NAME",
    .description = "Makes an empty volume. It takes space on the host only as it is written.\n",
    .examples = "# Make a volume for a package cache\nmayfly volume create cache --size 2G\n",
    .options = OPTIONS(SIZE_OPTION, JSON_OPTION),
    .more_options = shared_options,
    .operands_min = 1,
    .operands_max = 1,
    .needs = "a NAME",
    .run = create,
};

static const struct command list_action = {
    .name = "volume list",
    .alias = "ls",
    .summary = "list the volumes",
    .description = "Lists the volumes of this state folder. Those of API keys are among them.\n",
    .examples = "# See what they take, and which are in use\nmayfly volume list\n",
    .options = OPTIONS(JSON_OPTION, {"-q, --quiet", option_flag, &given.quiet,
                                     "print only the names of those that no key owns", NULL}),
    .run = list,
};

static const struct command remove_action = {
    .name = "volume remove",
    .alias = "rm",
    .summary = "delete volumes",
    .usage = "[options] NAME...",
    .description = "Deletes each volume, unless a sandbox that is running or paused has it.\n",
    .examples = "# Delete a volume\nmayfly volume remove cache\n",
    .options = OPTIONS(KEY_OPTION),
    .more_options = shared_options,
    .operands_min = 1,
    .operands_max = INT_MAX,
    .needs = "a NAME",
    .run = remove_volumes,
};

static const struct command export_action = {
    .name = "volume export",
    .summary = "write a volume's files as a tar archive",
    .usage = "[options] NAME FILE",
    .description = "Has a VM read the volume, and writes a tar archive to FILE, or with - to\n"
                   "standard output. A name that ends in .gz or .tgz gets gzip.\n",
    .examples = "# Back a volume up\nmayfly volume export cache cache.tar.gz\n",
    .options = OPTIONS(KEY_OPTION, ENGINE_OPTIONS),
    .more_options = shared_options,
    .operands_min = 2,
    .operands_max = 2,
    .needs = "a NAME and a FILE",
    .run = export,
};

static const struct command import_action = {
    .name = "volume import",
    .summary = "fill a volume from a tar archive",
    .usage = "[options] NAME FILE",
    .description = "Has a VM unpack FILE, or with - standard input, into a volume that is new or\n"
                   "empty. The archive is tar, plain or with gzip, xz or bzip2.\n",
    .examples = "# Restore a backup\nmayfly volume import restored cache.tar.gz\n",
    .options = OPTIONS(
        SIZE_OPTION,
        {"--overwrite", option_flag, &given.overwrite, "replace all that the volume holds", NULL},
        KEY_OPTION, ENGINE_OPTIONS),
    .more_options = shared_options,
    .operands_min = 2,
    .operands_max = 2,
    .needs = "a NAME and a FILE",
    .run = import,
};

const struct command command_volume = {
    .name = "volume",
    .summary = "keep files between sandboxes",
    .description =
        "A volume is a named disk, which --volume NAME:GUEST mounts in a sandbox. It has\n"
        "one writer or many readers, and is never a folder of the host.\n",
    .examples = "# Write in one sandbox, and read in the next\n"
                "mayfly volume create notes\n"
                "mayfly run --volume notes:/notes -- sh -c 'date >/notes/first'\n"
                "mayfly run --volume notes:/notes:ro -- cat /notes/first\n",
    .actions =
        ACTIONS(&create_action, &list_action, &remove_action, &export_action, &import_action),
};
