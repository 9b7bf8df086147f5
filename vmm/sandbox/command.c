#include "vmm/sandbox/command.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"

/* The array's strings, and then the list's. */
static const char **concatenate(json_object *array, const char *const *list, struct error *err)
{
    size_t count = text_list_length(list);
    const char **all = json_text_list(array, count);

    if (!all)
        error_set(err, ERROR_BAD_IMAGE, "the image's command is not a list of strings");
    else if (list)
        memcpy(all + text_list_length(all), list, count * sizeof(*list));
    return all;
}

int guest_path_join(const char *folder, const char *path, char absolute[PATH_MAX],
                    struct error *err)
{
    const char *base = *path == '/' ? "" : folder;
    const char *slash = *path == '/' || !strcmp(folder, "/") ? "" : "/";
    int length = snprintf(absolute, PATH_MAX, "%s%s%s", base, slash, path);

    if (length >= PATH_MAX)
        return fail(err, ERROR_BAD_USAGE, "a path in the guest is over %d bytes long",
                    PATH_MAX - 1);
    while (length > 1 && absolute[length - 1] == '/')
        absolute[--length] = '\0';
    return 0;
}

const char *login_start_folder(const char *workdir)
{
    return workdir && strcmp(workdir, "/") != 0 && strcmp(workdir, TOOL_WORKDIR) != 0 ? workdir
                                                                                      : NULL;
}

int login_path_resolve(const char *workdir, const char *path, char resolved[PATH_MAX],
                       struct error *err)
{
    const char *start = login_start_folder(workdir);
    const bool is_in_home = path[0] == '~' && (path[1] == '/' || !path[1]);

    if (start && !is_in_home)
        return guest_path_join(start, path, resolved, err);
    if (snprintf(resolved, PATH_MAX, "%s", path) >= PATH_MAX)
        return fail(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
    return 0;
}

/* ENTRYPOINT [""] is how a Dockerfile drops the entry point of its base. */
static bool is_cleared(json_object *entrypoint)
{
    const char *only =
        json_length(entrypoint) == 1 ? json_text(json_object_array_get_idx(entrypoint, 0)) : NULL;

    return only && !*only;
}

static int resolve_argv(struct sandbox_command *command, const struct sandbox_request *request,
                        const struct image *image, struct error *err)
{
    if (text_list_length(request->command) > 0 || request->session.wanted) {
        command->argv = concatenate(NULL, request->command, err);
        return command->argv ? 0 : -1;
    }
    SCOPED_FREE const char **arguments = concatenate(image->cmd, NULL, err);
    json_object *entrypoint = is_cleared(image->entrypoint) ? NULL : image->entrypoint;
    command->argv = arguments ? concatenate(entrypoint, arguments, err) : NULL;
    if (command->argv && (!*command->argv || (!**command->argv && !command->argv[1])))
        return fail(err, ERROR_BAD_USAGE,
                    "no command is given, and the image '%s' has none of its own", request->image);
    return command->argv ? 0 : -1;
}

int sandbox_command_resolve(struct sandbox_command *command, const struct sandbox_request *request,
                            const struct image *image, struct error *err)
{
    char image_workdir[PATH_MAX];

    command->user = request->user ? request->user : image->user;
    command->make_workdir = !request->workdir;
    if (guest_path_join("/", image->workdir ? image->workdir : "", image_workdir, err) < 0 ||
        guest_path_join(image_workdir, request->workdir ? request->workdir : "", command->workdir,
                        err) < 0 ||
        resolve_argv(command, request, image, err) < 0)
        return -1;
    return 0;
}

void sandbox_command_free(struct sandbox_command *command)
{
    free(TAKE(command->argv));
}
