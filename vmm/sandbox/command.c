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
        error_set(err, ERROR_BAD_IMAGE,
                  "the image's command or environment is not a list of strings");
    else if (list)
        memcpy(all + text_list_length(all), list, count * sizeof(*list));
    return all;
}

/* If several variables have the same name, keeps only the last. */
static void drop_overridden(const char **env)
{
    SCOPED_JSON json_object *names = json_new_object();
    size_t count = text_list_length(env);
    size_t first = count;

    for (size_t i = count; i-- > 0;) {
        SCOPED_FREE char *name = strndup(env[i], strcspn(env[i], "="));
        if (name && json_get_flag(names, name))
            continue;
        if (name)
            json_set_flag(names, name, true);
        env[--first] = env[i];
    }
    memmove(env, env + first, (count - first + 1) * sizeof(*env));
}

static int join(const char *folder, const char *path, char absolute[PATH_MAX], struct error *err)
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

int sandbox_command_path(const struct sandbox_command *command, const char *path,
                         char absolute[PATH_MAX], struct error *err)
{
    return join(command->workdir, path, absolute, err);
}

static int resolve_argv(struct sandbox_command *command, const struct sandbox_request *request,
                        const struct image *image, struct error *err)
{
    if (text_list_length(request->command) > 0 || request->session) {
        command->argv = concatenate(NULL, request->command, err);
        return command->argv ? 0 : -1;
    }
    SCOPED_FREE const char **arguments = concatenate(image->cmd, NULL, err);
    command->argv = arguments ? concatenate(image->entrypoint, arguments, err) : NULL;
    if (command->argv && !*command->argv)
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
    if (join("/", image->workdir ? image->workdir : "", image_workdir, err) < 0 ||
        join(image_workdir, request->workdir ? request->workdir : "", command->workdir, err) < 0 ||
        resolve_argv(command, request, image, err) < 0)
        return -1;
    command->env = concatenate(image->env, request->env, err);
    if (!command->env)
        return -1;
    drop_overridden(command->env);
    return 0;
}

int sandbox_command_add_env(struct sandbox_command *command, const struct sandbox_request *request,
                            const struct image *image, const char *const *variables,
                            struct error *err)
{
    const size_t added = text_list_length(variables);
    const size_t own = text_list_length(request->env);

    if (added == 0)
        return 0;
    const char **env = json_text_list(image->env, added + own);
    if (!env)
        return fail_memory(err);
    const char **end = mempcpy(env + text_list_length(env), variables, added * sizeof(*env));
    for (size_t i = 0; i < own; i++)
        end[i] = request->env[i];
    drop_overridden(env);
    free(command->env);
    command->env = env;
    return 0;
}

const char **sandbox_command_env(const struct sandbox_command *command, const char *const *extra,
                                 struct error *err)
{
    const size_t own = text_list_length(command->env);
    const size_t added = text_list_length(extra);
    const char **env = calloc(own + added + 1, sizeof(*env));

    if (!env) {
        (void)fail_memory(err);
        return NULL;
    }
    for (size_t i = 0; i < own + added; i++)
        env[i] = i < own ? command->env[i] : extra[i - own];
    drop_overridden(env);
    return env;
}

void sandbox_command_free(struct sandbox_command *command)
{
    free(TAKE(command->argv));
    free(TAKE(command->env));
}
