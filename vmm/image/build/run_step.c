/* RUN: its command, its mounts, and its sandbox. builder.h declares these. */
#include <ctype.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/image/build/builder.h"
#include "vmm/image/build/cache_mounts.h"
#include "vmm/image/build/dockerfile_check.h"
#include "vmm/image/store.h"

#define SECRETS_FOLDER "/run/secrets"
#define SCRIPT_PATH "/dev/pipes/script"
/* Where a cache's volume is mounted, until the agent moves it to its target. */
#define VOLUME_PATH "/.mayfly-"
/* Linux's limit on one argument, with its NUL. */
#define ARGUMENT_SIZE_MAX (128 * KIB)

struct run {
    struct step *step;
    struct sandbox_request request;
    json_object *command;
    json_object *config; /* the stage's variables, user and folder, with its arguments */
    json_object *mounts; /* as in struct build_step_request, with `volume` for a cache */
    struct image image;  /* what is booted */
    bool is_uncacheable; /* a bind mount's files changed while they were read */
};

static void run_free(struct run *run)
{
    json_release(&run->command);
    json_release(&run->config);
    json_release(&run->mounts);
    image_close(&run->image);
}

static struct cache_scope scope_of(const struct run *run)
{
    const struct builder *builder = run->step->builder;

    return (struct cache_scope){&run->request, builder->request->name, builder->context.folder};
}

static const char *secret_id(json_object *mount)
{
    return json_get_text(mount, "id")
               ?: json_get_text(mount, "source")
                  ?: pathname_last(json_get_text(mount, "target"));
}

/* A secret's name is a variable's, so "npm-token" stands for NPM_TOKEN. */
static bool is_same_name(const char *id, const char *name)
{
    for (; *id && *name; id++, name++) {
        if (isalnum((unsigned char)*id)
                ? toupper((unsigned char)*id) != toupper((unsigned char)*name)
                : isalnum((unsigned char)*name))
            return false;
    }
    return *id == *name;
}

/* Returns the name of the secret that the sandbox will have for `id`, to be freed; or NULL. */
static char *find_secret(const struct sandbox_request *request, const char *id)
{
    const char *refused;
    SCOPED_JSON json_object *rules =
        egress_rules_for(request->policy, NULL, &request->requested_egress, &refused);
    const char *found = NULL;

    for (size_t i = 0; i < json_length(rules); i++) {
        const char *name = json_get_text(json_object_array_get_idx(rules, i), "secret");

        if (name && (!strcmp(id, name) || (!found && is_same_name(id, name))))
            found = name;
    }
    return text_copy(found);
}

static int check_secret(const struct sandbox_request *request, json_object *mount,
                        struct error *err)
{
    if (!json_get_flag(mount, "required"))
        return 0;
    SCOPED_FREE char *name = find_secret(request, secret_id(mount));
    if (name)
        return 0;
    return fail(err, ERROR_BAD_USAGE, "the secret '%.100s' is required, and %s", secret_id(mount),
                request->requested_egress.none ? "a command with no network has none"
                : request->policy              ? "no rule of the policy's \"egress\" has it"
                                               : "needs --secret NAME@HOST");
}

int run_step_check_secret(const struct builder *builder, json_object *mount, struct error *err)
{
    return check_secret(&builder->request->sandbox, mount, err);
}

/* Returns 0 if the mount is left out, as under Docker, because there is no such secret. */
static int prepare_secret(const struct run *run, json_object *mount, struct error *err)
{
    SCOPED_FREE char *name = find_secret(&run->request, secret_id(mount));
    const char *variable = json_get_text(mount, "env");

    if (!name && check_secret(&run->request, mount, err) < 0)
        return -1;
    if (!name) {
        step_notice(run->step, "there is no secret '%.100s', so it is not mounted",
                    secret_id(mount));
        return 0;
    }
    if (!variable && !json_get_text(mount, "target")) {
        SCOPED_FREE char *target =
            text_format(SECRETS_FOLDER "/%s", pathname_last(secret_id(mount)));
        json_set_text(mount, "target", target);
    }
    json_set_text(mount, "type", "file");
    json_set_text(mount, "secret", name);
    json_set_text(mount, "variable", variable);
    return 1;
}

static int fold_target(const struct run *run, json_object *mount, struct error *err)
{
    const char *target = json_get_text(mount, "target");
    char path[PATH_MAX];

    if (!target)
        return 0;
    if (!pathname_fold(stage_settings_workdir(&run->step->stage->settings), target, path) ||
        !path[1])
        return fail(err, ERROR_BAD_PATH, "'%.200s' cannot be a mount's target: it is / or too long",
                    target);
    json_set_text(mount, "target", path);
    return 0;
}

/* Keeps the list in the order of its targets' lengths, so that a mount within another is later. */
static void insert_mount(struct run *run, json_object *mount)
{
    const size_t length = strlen(json_get_text(mount, "target") ?: "");
    size_t place = json_length(run->mounts);

    for (; place > 0; place--) {
        json_object *before = json_object_array_get_idx(run->mounts, place - 1);

        if (strlen(json_get_text(before, "target") ?: "") <= length)
            break;
        json_object_array_put_idx(run->mounts, place, json_object_get(before));
    }
    json_object_array_put_idx(run->mounts, place, json_object_get(mount));
}

static bool has_type(json_object *mount, const char *type)
{
    return !strcmp(json_get_text(mount, "type"), type);
}

static int add_mount(struct run *run, json_object *mount, struct error *err)
{
    const struct cache_scope scope = scope_of(run);
    struct cache_volume volume;

    if (fold_target(run, mount, err) < 0)
        return -1;
    const int kept = has_type(mount, "secret") ? prepare_secret(run, mount, err) : 1;
    if (kept <= 0)
        return kept;
    if (has_type(mount, "cache")) {
        if (cache_mount_find(&scope, mount, &volume, err) < 0)
            return -1;
        json_set_text(mount, "volume", volume.name);
    }
    insert_mount(run, mount);
    return 0;
}

static void use_script(struct run *run, const char *text, json_object *command)
{
    SCOPED_JSON json_object *mount = json_new_object();

    json_set_text(mount, "type", "file");
    json_set_text(mount, "target", SCRIPT_PATH);
    json_set_text(mount, "content", text);
    json_set_int(mount, "mode", 0755);
    insert_mount(run, mount);
    run->command = command;
}

/* A here-document that is the whole command is the script. The shell reads any others itself. */
static void make_command(struct run *run)
{
    const struct instruction *instruction = run->step->instruction;
    const struct stage_settings *settings = &run->step->stage->settings;
    const char *line = instruction_word(instruction, 0);
    json_object *alone = instruction_heredoc(instruction, line);
    SCOPED_BUFFER struct buffer script = {0};

    buffer_printf(&script, "%s", alone ? json_get_text(alone, "content") : line);
    if (!alone)
        instruction_append_heredocs(instruction, &script);
    if (instruction->is_exec)
        run->command = json_copy(instruction->words);
    else if (alone && !strncmp(script.data, "#!", 2))
        use_script(run, script.data, stage_settings_shell_command(settings, SCRIPT_PATH));
    else if (script.size >= ARGUMENT_SIZE_MAX)
        use_script(run, script.data, stage_settings_shell_command(settings, ". " SCRIPT_PATH));
    else
        run->command = stage_settings_shell_command(settings, script.data);
}

/* Arguments join the image's variables, so that the broker's proxy variables override both. */
static void make_config(struct run *run)
{
    const struct stage_settings *settings = &run->step->stage->settings;
    json_object *own = stage_settings_config(settings);
    json_object *listed = json_get(own, "Env", json_type_array);
    json_object *variables = stage_settings_visible_arguments(settings);
    json_object *config = json_new_object();

    for (size_t i = 0; i < json_length(listed); i++)
        json_append(variables, json_object_get(json_object_array_get_idx(listed, i)));
    json_set(config, "Env", variables);
    json_set_text(config, "User", run->step->instruction->user ?: json_get_text(own, "User") ?: "");
    json_set_text(config, "WorkingDir", stage_settings_workdir(settings));
    run->config = json_new_object();
    json_set(run->config, "config", config);
    json_set(run->config, "history", json_new_array());
}

static int prepare(struct run *run, struct error *err)
{
    json_object *mounts = json_get(run->step->flags, "mounts", json_type_array);
    const char *network = json_get_text(run->step->flags, "network");

    if (network && !strcmp(network, "none")) {
        run->request.requested_egress = (struct requested_egress){.none = true};
        run->request.build.reports_denials = false;
    }
    make_command(run);
    make_config(run);
    for (size_t i = 0; i < json_length(mounts); i++) {
        if (add_mount(run, json_object_array_get_idx(mounts, i), err) < 0)
            return -1;
    }
    return 0;
}

/* Returns all that decides the layer. A cache's volume is part of that: what one project's cache
 * has put in a layer must not reach another project. */
static json_object *describe(struct run *run, struct error *err)
{
    SCOPED_JSON json_object *work = json_new_array();

    json_append(work, json_object_get(run->command));
    json_append(work, json_object_get(run->config));
    json_append(work, json_copy(run->mounts));
    json_append_text(work, json_get_text(run->step->flags, "network"));
    for (size_t i = 0; i < json_length(run->mounts); i++) {
        json_object *mount = json_object_array_get_idx(run->mounts, i);

        if (!has_type(mount, "bind"))
            continue;
        json_object *source = copy_step_describe_mount(run->step, mount, err);
        if (!source)
            return NULL;
        json_append(work, source);
    }
    return TAKE(work);
}

/* The image that is booted has the sources of the bind mounts in layers that are not kept. */
static int make_image(struct run *run, struct error *err)
{
    struct image *image = &run->image;

    if (step_copy_image(image, &run->step->stage->image, err) < 0)
        return -1;
    for (size_t i = 0; i < json_length(run->mounts); i++) {
        json_object *mount = json_object_array_get_idx(run->mounts, i);
        SCOPED_FREE char *path = text_format(BUILD_SOURCES "/%zu", i);

        if (!has_type(mount, "bind"))
            continue;
        const int changed = copy_step_add_mount(run->step, mount, path, image, err);
        if (changed < 0)
            return -1;
        run->is_uncacheable |= changed > 0;
        json_set_text(mount, "source", path);
    }
    if (image->root < 0)
        return fail(err, ERROR_COMMAND_NOT_FOUND, "the image is empty, so it has nothing to run");
    return image_configure(image, run->config, err);
}

/* Returns the request's volumes. A cache only saves time, so one that cannot be had is empty. */
static json_object *attach_caches(const struct run *run, bool are_free)
{
    const struct cache_scope scope = scope_of(run);
    SCOPED_JSON json_object *attached = json_new_object();
    json_object *volumes = json_new_array();

    for (size_t i = 0; i < json_length(run->mounts); i++) {
        json_object *mount = json_object_array_get_idx(run->mounts, i);
        const char *name = json_get_text(mount, "volume");
        struct error why;

        if (!name)
            continue;
        SCOPED_FREE char *path = text_format(VOLUME_PATH "%s", name);
        SCOPED_FREE char *volume = text_format("%s:%s", name, path);
        if (!json_get_flag(attached, name)) {
            error_set(&why, ERROR_CONFLICT,
                      are_free ? "a command has too many caches"
                               : "another build is using a cache");
            if (are_free && json_length(volumes) < VOLUMES_MAX &&
                cache_mount_create(&scope, name, &why) == 0) {
                json_append_text(volumes, volume);
                json_set_flag(attached, name, true);
            } else {
                step_notice(run->step, "the cache at %s starts empty and is not kept: %s",
                            json_get_text(mount, "target"), why.message);
            }
        }
        json_set_text(mount, "source", json_get_flag(attached, name) ? path : NULL);
    }
    return volumes;
}

static void start(const struct run *run, bool caches_are_free, struct sandbox_result *result)
{
    SCOPED_JSON json_object *volumes = attach_caches(run, caches_are_free);
    SCOPED_FREE const char **volume_list = json_text_list(volumes, 0);
    SCOPED_FREE const char **command = json_text_list(run->command, 0);
    struct sandbox_request request = run->request;

    request.command = command;
    request.volumes = *volume_list ? volume_list : NULL;
    sandbox_result_free(result);
    sandbox_result_init(result);
    step_sandbox_run(run->step, request, result);
}

static int execute(struct run *run, const struct sha256_digest *key, struct error *err)
{
    struct stage *stage = run->step->stage;
    SCOPED_RESULT struct sandbox_result result = {0};
    SCOPED_FD int layer = make_image(run, err) < 0 ? -1 : image_store_scratch(err);

    if (layer < 0)
        return -1;
    run->request.image = stage->base->full_name;
    run->request.is_own_image = stage->base->is_own;
    run->request.opened_image = &run->image;
    run->request.layer = layer;
    run->request.layer_name = run->step->builder->request->name;
    run->request.build.mounts = run->mounts;
    start(run, true, &result);
    if (result.error.code == ERROR_CONFLICT && !result.may_have_run)
        start(run, false, &result);
    if (step_sandbox_check(run->step, &result, err) < 0)
        return -1;
    const struct sha256_digest granted =
        step_key_with_grant(key, &run->request.requested_egress, json_length(result.denials) > 0);
    struct image_step changes = {layer, .cache_key = run->is_uncacheable ? NULL : granted.hex};
    return step_apply(run->step, &changes, &stage->image, err);
}

int run_step(struct step *step, struct error *err)
{
    SCOPED(run_free)
    struct run run = {step, step_sandbox_request(step), .mounts = json_new_array(),
                      .image = IMAGE_NONE};
    struct image *image = &step->stage->image;

    SCOPED_JSON json_object *work = prepare(&run, err) < 0 ? NULL : describe(&run, err);
    if (!work)
        return -1;
    const struct sha256_digest key = step_key(step, image, work);
    const int found = step_find_with_grant(step, &key, &run.request.requested_egress, image, err);
    step->is_cached = found > 0;
    return found != 0 ? MIN(found, 0) : execute(&run, &key, err);
}
