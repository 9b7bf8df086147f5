/* mayfly cp: copies to or from a sandbox. Where a copy lands follows `docker cp`. */
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/cli/command.h"
#include "vmm/cli/run_console.h"
#include "vmm/sandbox/exec.h"
#include "vmm/sandbox/store.h"

static bool overwrite;

enum path_kind {
    PATH_MISSING,
    PATH_FILE,
    PATH_FOLDER,
};

/* A source or a destination. */
struct end {
    const char *path;
    enum path_kind kind;
};

/* Returns the PATH of SANDBOX:PATH, or NULL for a host path. A host path may have a colon after a
 * slash, as in ./a:b. */
static const char *guest_path(const char *operand)
{
    const size_t length = strcspn(operand, ":/");

    if (length == 0 || operand[length] != ':' || *operand == '.')
        return NULL;
    return operand[length + 1] ? operand + length + 1 : ".";
}

static void examine_host(struct end *end)
{
    struct stat info;

    if (stat(end->path, &info) == 0)
        end->kind = S_ISDIR(info.st_mode) ? PATH_FOLDER : PATH_FILE;
}

static int examine_guest(struct end *end, const struct sandbox_request *request, struct error *err)
{
    const int is_folder = sandbox_is_folder(request, end->path, err);

    if (is_folder >= 0)
        end->kind = is_folder ? PATH_FOLDER : PATH_FILE;
    return is_folder < 0 && err->code != ERROR_NOT_FOUND ? -1 : 0;
}

/* The path that the source becomes. A folder that exists gets the source under its own name, unless
 * the source has no name, as in "DIR/.". */
static char *landing_path(const struct end *from, const struct end *to)
{
    SCOPED_FREE char *source = text_copy(from->path);

    for (size_t size = strlen(source); size > 0 && source[size - 1] == '/';)
        source[--size] = '\0';
    const char *name = pathname_last(source);
    if (to->kind != PATH_FOLDER || !*name || !strcmp(name, ".") || !strcmp(name, ".."))
        return text_copy(to->path);
    return text_format("%s%s%s", to->path, *pathname_last(to->path) ? "/" : "", name);
}

/* Whether a path ends in "/" or "/.", as only a folder's may. */
static bool names_folder(const char *path)
{
    return !*pathname_last(path) || !strcmp(pathname_last(path), ".");
}

static int check_kinds(const struct end *from, const struct end *to, struct error *err)
{
    if (from->kind == PATH_FILE && names_folder(from->path))
        return fail(err, ERROR_BAD_PATH, "cannot copy %s: it is not a folder", from->path);
    if (from->kind == PATH_FOLDER && to->kind == PATH_FILE)
        return fail(err, ERROR_BAD_PATH, "cannot copy the folder %s onto the file %s", from->path,
                    to->path);
    if (from->kind == PATH_FILE && to->kind != PATH_FOLDER && names_folder(to->path))
        return fail(err, ERROR_BAD_PATH, "cannot copy %s into %s: there is no such folder",
                    from->path, to->path);
    return 0;
}

/* Adds the copy to the request. A fault in its paths is deferred, so that the policy decides first.
 */
static void add_copy(struct run_options *options, const struct end *from, const struct end *to,
                     bool is_input)
{
    SCOPED_FREE char *landing = landing_path(from, to);
    const char *host = is_input ? from->path : landing;
    const char *guest = is_input ? landing : from->path;
    struct sandbox_request *request = &options->request;
    struct copy_path *copy = &options->copy_paths[options->copy_path_count++];
    struct error *err = &options->unopened;

    if (check_kinds(from, to, err) < 0 ||
        (is_input ? copy_path_open_stored_input(copy, host, guest, err)
                  : copy_path_open_output(copy, host, guest, true, err)) < 0) {
        *copy = (struct copy_path){text_copy(host), text_copy(guest), .fd = -1};
        request->unopened = err;
    }
    request->inputs = request->outputs = copy;
    request->input_count = is_input;
    request->output_count = !is_input;
}

static int copy(struct run_options *options, struct sandbox_entry *entry,
                struct sandbox_result *result, struct error *err)
{
    char **operands = options->operands;
    const bool is_input = guest_path(operands[1]) != NULL;
    const char *inside = operands[is_input];
    struct end host = {operands[!is_input], PATH_MISSING};
    struct end guest = {guest_path(inside), PATH_MISSING};

    if (!guest.path || guest_path(host.path))
        return fail(err, ERROR_BAD_USAGE,
                    "exactly one of SOURCE and DESTINATION must be SANDBOX:PATH. Begin a host path "
                    "that has a colon with ./");
    if (!*host.path || !strcmp(host.path, "-"))
        return fail(err, ERROR_BAD_USAGE,
                    "'%s' is not a path: for a stream, pipe it through 'mayfly exec'", host.path);
    SCOPED_FREE char *sandbox = text_copy_n(inside, strcspn(inside, ":"));
    options->no_stdin = true;
    options->request.within = entry;
    if (store_find(entry, sandbox, err) < 0 || run_console_prepare(options, err) < 0 ||
        examine_guest(&guest, &options->request, err) < 0)
        return -1;
    examine_host(&host);
    add_copy(options, is_input ? &host : &guest, is_input ? &guest : &host, is_input);
    run_console_within(options, result);
    return 0;
}

static int cp_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    sandbox_result_init(&result);
    if (run_options_parse(&options, command, FOR_CP, argv, err) < 0 ||
        (!options.help && copy(&options, &entry, &result, err) < 0))
        sandbox_result_fail(&result, STATUS_ERROR, err);
    return options.help ? 0 : run_console_report(&options, &result);
}

const struct command command_cp = {
    .name = "cp",
    .summary = "copy files to or from a sandbox",
    .usage = "[options] SOURCE DESTINATION",
    .description =
        "Copies a file or a folder. One side is SANDBOX:PATH, and a relative PATH starts at the\n"
        "sandbox's working directory. If DESTINATION is a folder, the copy goes inside it; a "
        "SOURCE\n"
        "that ends in /. stands for its contents. Files are replaced, and nothing is deleted.\n"
        "A link that leads out of the copy, and a .git that the host already has, are skipped.\n",
    .examples = "# Copy a folder in, and later back over itself\n"
                "mayfly cp src work:/task\n"
                "mayfly cp work:/task/src/. src\n",
    .options = OPTIONS({"--overwrite", option_flag, &overwrite, NULL, NULL}), /* always in force */
    .operands_min = 2,
    .operands_max = 2,
    .main = cp_main,
};
