#include "vmm/server/api/e2b/templates/steps.h"

#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/command.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/scripts.h"
#include "vmm/server/api/e2b/templates/uploads.h"

#define DEFAULT_USER "user"
/* useradd's longest name, a colon and a group. Every $HOME in a request repeats the name. */
#define USER_SIZE_MAX 65
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static json_object *arguments_of(json_object *step)
{
    return json_get(step, "args", json_type_array);
}

/* NULL for one that is absent or empty. */
static const char *argument(json_object *step, size_t index)
{
    const char *text = json_text(json_object_array_get_idx(arguments_of(step), index));

    return text && *text ? text : NULL;
}

static struct instruction *add(struct build_plan *plan, enum instruction_kind kind,
                               const char *const *flags, const char *const *words,
                               struct error *err)
{
    struct instruction *added =
        dockerfile_add(&plan->file, kind, flags, words, kind == INSTRUCTION_RUN, err);

    if (!added)
        return NULL;
    added->no_cache = plan->no_cache;
    plan->step_of = memory_resize(plan->step_of, plan->file.count, sizeof(*plan->step_of));
    plan->step_of[plan->file.count - 1] = plan->step;
    return added;
}

/* `user` may be NULL. */
static int add_run(struct build_plan *plan, const char *const *words, const char *user,
                   struct error *err)
{
    struct instruction *run = add(plan, INSTRUCTION_RUN, NULL, words, err);

    if (run)
        run->user = user;
    return run ? 0 : -1;
}

static void append_home(struct buffer *text, const struct build_plan *plan)
{
    SCOPED_FREE char *name = text_copy_n(plan->user, strcspn(plan->user, ":"));

    if (text_list_has(WORDS("root", "0"), name))
        buffer_printf(text, "/root");
    else
        buffer_printf(text, "/home/%s", name);
}

/* The length of "$HOME" or "${HOME}" at `text`, or 0. */
static size_t match_home(const char *text)
{
    static const char name_characters[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";

    if (!strncmp(text, "${HOME}", strlen("${HOME}")))
        return strlen("${HOME}");
    return !strncmp(text, "$HOME", strlen("$HOME")) && strspn(text + 1, name_characters) == 4
               ? strlen("$HOME")
               : 0;
}

/* E2B replaces the variables in a value, and gives nothing else a meaning but "\$". With `is_path`,
 * a relative one starts where the step does. */
static char *quote(const struct build_plan *plan, const char *value, bool is_path)
{
    SCOPED_BUFFER struct buffer text = {0};
    const bool has_tilde = is_path && value[0] == '~' && (!value[1] || value[1] == '/');

    buffer_printf(&text, "\"");
    if (has_tilde || (is_path && !plan->has_workdir && *value != '/' && *value != '$')) {
        append_home(&text, plan);
        buffer_printf(&text, "/");
    }
    for (const char *at = value + has_tilde; *at; at++) {
        const size_t home = plan->has_home ? 0 : match_home(at);

        if (home) {
            append_home(&text, plan);
            at += home - 1;
        } else if (at[0] == '\\' && at[1] == '$') {
            buffer_append(&text, at++, 2);
        } else {
            buffer_printf(&text, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
        }
    }
    buffer_printf(&text, "\"");
    return TAKE(text.data);
}

static int add_command(struct build_plan *plan, json_object *step, struct error *err)
{
    return add_run(plan,
                   WORDS("/bin/sh", "-c", SCRIPT_LOGIN, plan->has_workdir ? "sh" : "home",
                         steps_command(step)),
                   argument(step, 1), err);
}

static int add_variables(struct build_plan *plan, json_object *step, struct error *err)
{
    if (json_length(arguments_of(step)) % 2 != 0)
        return fail(err, ERROR_BAD_REQUEST, "ENV needs a value for each name");
    /* One at a time, since the SDKs write a Dockerfile's later values in terms of earlier ones. */
    for (size_t i = 0; i < json_length(arguments_of(step)); i += 2) {
        const char *given = argument(step, i) ?: "";
        SCOPED_FREE char *name = quote(plan, given, false);
        SCOPED_FREE char *value = quote(plan, argument(step, i + 1) ?: "", false);

        if (!add(plan, INSTRUCTION_ENV, NULL, WORDS(name, value), err))
            return -1;
        plan->has_home |= !strcmp(given, "HOME");
    }
    return 0;
}

static int add_workdir(struct build_plan *plan, json_object *step, struct error *err)
{
    SCOPED_FREE char *path = quote(plan, argument(step, 0), true);

    plan->has_workdir = true;
    return add(plan, INSTRUCTION_WORKDIR, NULL, WORDS(path), err) ? 0 : -1;
}

static int set_user(struct build_plan *plan, const char *user, struct error *err)
{
    if (strlen(user) > USER_SIZE_MAX)
        return fail(err, ERROR_BAD_USER, "a user's name has at most %d bytes", USER_SIZE_MAX);
    plan->user = user;
    return 0;
}

static int add_user(struct build_plan *plan, json_object *step, struct error *err)
{
    SCOPED_FREE char *name = quote(plan, argument(step, 0), false);
    SCOPED_FREE char *script = text_format("name=%s; %s", name, SCRIPT_ADD_USER);

    if (set_user(plan, argument(step, 0), err) < 0)
        return -1;
    if (!text_list_has(WORDS("root", DEFAULT_USER), plan->user) &&
        add_run(plan, WORDS("/bin/sh", "-c", script), "0", err) < 0)
        return -1;
    return add(plan, INSTRUCTION_USER, NULL, WORDS(name), err) ? 0 : -1;
}

/* The archive holds only what the pattern matched, under its paths in the client's folder. So the
 * source is the folder in which the pattern begins, and what lies below keeps its place. */
static char *quote_source(const char *pattern)
{
    SCOPED_BUFFER struct buffer text = {0};
    const char *end = pattern;

    while (*end && !strchr("*?[{", *end))
        end += end[0] == '\\' && end[1] ? 2 : 1;
    while (*end && end > pattern && end[-1] != '/')
        end--;
    buffer_printf(&text, "\"./");
    for (const char *at = pattern; at < end; at++)
        buffer_printf(&text, "%s%c", strchr("\"\\$", *at) ? "\\" : "", *at);
    buffer_printf(&text, "\"");
    return TAKE(text.data);
}

static int add_copy(struct build_plan *plan, json_object *step, struct error *err)
{
    SCOPED_FREE char *source = quote_source(argument(step, 0));
    SCOPED_FREE char *destination = quote(plan, argument(step, 1) ?: ".", true);
    SCOPED_FREE char *owner = text_format("chown=%s", argument(step, 2) ?: plan->user);
    SCOPED_FREE char *mode = argument(step, 3) ? text_format("chmod=%s", argument(step, 3)) : NULL;
    struct instruction *copy =
        add(plan, INSTRUCTION_COPY, WORDS(owner, mode), WORDS(source, destination), err);

    if (!copy)
        return -1;
    copy->archive = uploads_open(plan->tenant, json_get_text(step, "filesHash"), err);
    return copy->archive < 0 ? -1 : 0;
}

static const struct step_kind {
    const char *type;
    int (*add)(struct build_plan *plan, json_object *step, struct error *err);
} kinds[] = {{"RUN", add_command},
             {"COPY", add_copy},
             {"ENV", add_variables},
             {"WORKDIR", add_workdir},
             {"USER", add_user}};

static const struct step_kind *kind_of(json_object *step)
{
    const char *type = json_get_text(step, "type");

    for (size_t i = 0; type && i < ARRAY_LEN(kinds); i++) {
        if (!strcasecmp(type, kinds[i].type))
            return &kinds[i];
    }
    return NULL;
}

const char *steps_command(json_object *step)
{
    return kind_of(step)->add == add_command ? argument(step, 0) ?: "" : NULL;
}

static int check_step(json_object *step, size_t *copies, struct error *err)
{
    const struct step_kind *kind = kind_of(step);
    SCOPED_FREE const char **arguments = json_text_list(arguments_of(step), 0);
    bool force;

    if (!kind)
        return fail(err, ERROR_BAD_REQUEST, "its 'type' must be RUN, COPY, ENV, WORKDIR or USER");
    if (!arguments || !*arguments || (!**arguments && kind->add != add_command))
        return fail(err, ERROR_BAD_REQUEST, "%s needs 'args' of strings with no NUL", kind->type);
    if (kind->add == add_copy && ++*copies > TEMPLATE_COPIES_MAX)
        return fail(err, ERROR_TOO_LARGE, "a template has at most %d COPY steps",
                    TEMPLATE_COPIES_MAX);
    if (kind->add == add_copy && uploads_check_hash(json_get_text(step, "filesHash"), err) < 0)
        return -1;
    return member_flag(step, "force", &force, err);
}

int steps_check(json_object *steps, struct error *err)
{
    size_t copies = 0;

    if (json_length(steps) > TEMPLATE_STEPS_MAX)
        return fail(err, ERROR_TOO_LARGE, "a template has at most %d steps", TEMPLATE_STEPS_MAX);
    for (size_t i = 0; i < json_length(steps); i++) {
        if (check_step(json_object_array_get_idx(steps, i), &copies, err) < 0)
            return fail_within(err, "step %zu", i + 1);
    }
    return 0;
}

/* The values of variables are left out, since they may be secrets. */
char *steps_describe(json_object *step)
{
    SCOPED_BUFFER struct buffer text = {0};
    const struct step_kind *kind = kind_of(step);

    buffer_printf(&text, "%s", kind->type);
    for (size_t i = 0; i < json_length(arguments_of(step));
         i += kind->add == add_variables ? 2 : 1) {
        if (argument(step, i))
            buffer_printf(&text, " %s", argument(step, i));
    }
    return TAKE(text.data);
}

void build_plan_free(struct build_plan *plan)
{
    for (size_t i = 0; i < plan->file.count; i++)
        uploads_release(&plan->file.instructions[i].archive);
    dockerfile_free(&plan->file);
    free(TAKE(plan->step_of));
}

int build_plan_begin(struct build_plan *plan, const char *name, const struct image *base,
                     bool is_template, struct error *err)
{
    plan->has_workdir = login_start_folder(base->workdir) != NULL;
    if (set_user(plan, is_template && base->user ? base->user : DEFAULT_USER, err) < 0 ||
        !add(plan, INSTRUCTION_FROM, NULL, WORDS(name), err))
        return -1;
    if (is_template)
        return 0;
    if (add_run(plan, WORDS("/bin/sh", "-c", SCRIPT_PREPARE), "0", err) < 0)
        return -1;
    return add(plan, INSTRUCTION_USER, NULL, WORDS(DEFAULT_USER), err) ? 0 : -1;
}

int build_plan_add_steps(struct build_plan *plan, json_object *steps, struct error *err)
{
    while (plan->step < json_length(steps)) {
        json_object *step = json_object_array_get_idx(steps, plan->step++);

        plan->no_cache |= json_get_flag(step, "force");
        if (kind_of(step)->add(plan, step, err) < 0)
            return -1;
    }
    return 0;
}

int build_plan_add_start(struct build_plan *plan, const char *start, const char *ready,
                         struct error *err)
{
    return add_run(plan,
                   WORDS("/bin/sh", "-c", SCRIPT_LOGIN, plan->has_workdir ? "sh" : "home",
                         SCRIPT_TRY_START, "start", ready ?: "true", start ?: "true"),
                   NULL, err);
}
