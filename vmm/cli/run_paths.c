/* The values of --in, --out, --patch and --changes: one path, or two with a colon between them. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/cli/run_options.h"

#define DEFAULT_GUEST_FOLDER "/task"

struct path_pair {
    char first[PATH_MAX];
    char second[PATH_MAX];
    bool has_second;
};

/* Splits at the first colon. A colon that is part of the first path is written "\:". */
static int split(const char *text, struct path_pair *pair, struct error *err)
{
    char *end = pair->first;

    if (strlen(text) >= PATH_MAX)
        return fail(err, ERROR_BAD_USAGE, "a path is over %d bytes long", PATH_MAX - 1);
    pair->has_second = false;
    *pair->second = '\0';
    for (; *text; text++) {
        if (*text == ':' && !pair->has_second) {
            *end = '\0';
            end = pair->second;
            pair->has_second = true;
            continue;
        }
        text += text[0] == '\\' && text[1] == ':';
        *end++ = *text;
    }
    *end = '\0';
    return 0;
}

/* A host path may contain colons, as in a timestamp, so split after the shortest prefix that
 * exists. A longer one, such as ".:/task/p", could be a symlink that an earlier run created inside
 * the shorter path. */
static void prefer_existing(const char *text, struct path_pair *pair)
{
    char host[PATH_MAX];

    if (!pair->has_second || faccessat(AT_FDCWD, pair->first, F_OK, AT_SYMLINK_NOFOLLOW) == 0)
        return;
    for (const char *rest = strchr(text, ':'); rest && *rest;) {
        rest = strchrnul(rest + 1, ':');
        snprintf(host, sizeof(host), "%.*s", (int)(rest - text), text);
        if (access(host, F_OK) < 0)
            continue;
        pair->has_second = *rest;
        snprintf(pair->first, sizeof(pair->first), "%s", host);
        snprintf(pair->second, sizeof(pair->second), "%s", rest + pair->has_second);
        return;
    }
}

static void base_name(const char *path, char name[PATH_MAX])
{
    size_t end = strlen(path);

    while (end > 0 && path[end - 1] == '/')
        end--;
    const char *slash = memrchr(path, '/', end);
    const char *start = slash ? slash + 1 : path;
    snprintf(name, PATH_MAX, "%.*s", (int)(path + end - start), start);
}

/* Treats input->guest as a folder, and appends the host path's base name to it. */
static void add_base_name(struct copy_path *input)
{
    char name[PATH_MAX];
    char real[PATH_MAX];

    base_name(input->host, name);
    if ((!strcmp(name, ".") || !strcmp(name, "..")) && realpath(input->host, real))
        base_name(real, name);
    bool has_slash = input->guest[strlen(input->guest) - 1] == '/';
    char *path = text_format("%s%s%s", input->guest, has_slash ? "" : "/", name);
    free(input->guest);
    input->guest = path;
}

/* Keeps the names of a path that could not be opened, for the policy to check. Returns -1. */
static int fail_unopened(struct copy_path *copy_path, const char *host, const char *guest)
{
    if (*host && *guest)
        *copy_path = (struct copy_path){text_copy(host), text_copy(guest), .fd = -1};
    return -1;
}

static int open_input(struct copy_path *input, const char *text,
                      const struct sandbox_request *request, struct error *err)
{
    const char *folder = request->tool ? TOOL_INBOX : DEFAULT_GUEST_FOLDER;
    struct path_pair pair = {0};
    char default_guest[PATH_MAX];

    if (split(text, &pair, err) < 0)
        return -1;
    prefer_existing(text, &pair);
    snprintf(default_guest, sizeof(default_guest), "%s/%s", folder, pathname_last(pair.first));
    if ((request->policy ? copy_path_open_stored_input : copy_path_open_input)(
            input, pair.first, pair.has_second ? pair.second : folder, err) < 0)
        return fail_unopened(input, pair.first, pair.has_second ? pair.second : default_guest);
    input->has_default_place = !pair.has_second;
    input->lent = request->layer >= 0 && !pair.has_second;
    bool names_folder = input->guest[strlen(input->guest) - 1] == '/' || !strcmp(input->guest, ".");
    if (!pair.has_second || (names_folder && !copy_path_is_folder(input)))
        add_base_name(input);
    return 0;
}

static int open_output(struct copy_path *output, const char *text, bool overwrite,
                       struct error *err)
{
    struct path_pair pair = {0};

    if (split(text, &pair, err) < 0)
        return -1;
    if (!pair.has_second) {
        base_name(pair.first, pair.second);
        if (!*pair.second || !strcmp(pair.second, ".."))
            return fail(err, ERROR_BAD_USAGE, "--out '%s' has no name to use: write GUEST:HOST",
                        text);
    }
    if (copy_path_open_output(output, pair.second, pair.first, overwrite, err) < 0)
        return fail_unopened(output, pair.second, pair.first);
    return 0;
}

/* The folder that was copied in, if there is just one. */
static const char *project_folder(const struct sandbox_request *request)
{
    const char *found = NULL;

    for (size_t i = 0; i < request->input_count; i++) {
        if (!copy_path_is_folder(&request->inputs[i]))
            continue;
        if (found)
            return DEFAULT_GUEST_FOLDER;
        found = request->inputs[i].guest;
    }
    return found ? found : DEFAULT_GUEST_FOLDER;
}

static int open_changes(struct copy_path *output, const struct run_options *options,
                        struct error *err)
{
    struct path_pair pair = {0};

    if (split(options->changes, &pair, err) < 0)
        return -1;
    const char *host = pair.has_second ? pair.second : pair.first;
    const char *guest = pair.has_second ? pair.first : project_folder(&options->request);
    if (copy_path_open_output(output, host, guest, options->overwrite, err) < 0)
        return fail_unopened(output, host, guest);
    if (strcmp(output->rest, ".") != 0 && faccessat(output->fd, output->rest, F_OK, 0) == 0)
        return fail(err, ERROR_BAD_PATH, "--changes needs a folder, and %s is a file", host);
    return 0;
}

static int open_patch(struct copy_path *output, const struct run_options *options,
                      struct error *err)
{
    struct path_pair pair = {0};
    struct stat info;

    if (split(options->patch, &pair, err) < 0)
        return -1;
    const char *host = pair.has_second ? pair.second : pair.first;
    const char *guest = pair.has_second ? pair.first : project_folder(&options->request);
    if (options->inputs.count == 0)
        return fail(err, ERROR_BAD_USAGE,
                    "--patch needs --in: a patch is against what was copied in");
    if (!strcmp(host, "-"))
        return fail(err, ERROR_BAD_USAGE, "--patch needs a file, since stdout is the command's");
    if (copy_path_open_output(output, host, guest, true, err) < 0)
        return fail_unopened(output, host, guest);
    if (fstatat(output->fd, output->rest, &info, 0) == 0 && S_ISDIR(info.st_mode)) {
        copy_path_close(output);
        error_set(err, ERROR_BAD_PATH, "--patch needs a file, and %s is a folder", host);
        return fail_unopened(output, host, guest);
    }
    output->overwrite = options->overwrite;
    output->patch = pair.has_second ? PATCH_OF_GUEST_PATH : PATCH_OF_PROJECT;
    return 0;
}

static struct copy_path *next_copy_path(struct run_options *options)
{
    options->copy_paths[options->copy_path_count] = COPY_PATH_NONE;
    return &options->copy_paths[options->copy_path_count++];
}

static int open_copy_paths(struct run_options *options, struct error *err)
{
    struct sandbox_request *request = &options->request;

    request->inputs = options->copy_paths;
    request->outputs = options->copy_paths + options->inputs.count;
    while (request->input_count < options->inputs.count) {
        if (open_input(next_copy_path(options), options->inputs.words[request->input_count++],
                       request, err) < 0)
            return -1;
    }
    while (request->output_count < options->outputs.count) {
        if (open_output(next_copy_path(options), options->outputs.words[request->output_count++],
                        options->overwrite, err) < 0)
            return -1;
    }
    request->output_count += options->patch != NULL;
    if (options->patch && open_patch(next_copy_path(options), options, err) < 0)
        return -1;
    if (!options->changes)
        return 0;
    struct copy_path *changes = next_copy_path(options);
    request->changes = changes;
    return open_changes(changes, options, err);
}

int run_options_open(struct run_options *options, struct error *err)
{
    struct sandbox_request *request = &options->request;

    if (options->policy_file) {
        request->policy = options->policy = policy_load(options->policy_file, err);
        if (!request->policy)
            return -1;
    }
    options->copy_paths = memory_new(options->inputs.count + options->outputs.count + 2,
                                     sizeof(*options->copy_paths));
    if (open_copy_paths(options, err) == 0)
        return 0;
    const struct copy_path *last = &options->copy_paths[options->copy_path_count - 1];
    if (!last->host || !last->guest || last->fd >= 0)
        return -1;
    options->unopened = *err;
    request->unopened = &options->unopened;
    return 0;
}
