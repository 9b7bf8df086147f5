/* Decides which stages a build needs, and takes each through its instructions. builder.h declares
 * these. */
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/image/build/builder.h"
#include "vmm/image/build/flags.h"

#if defined(__x86_64__)
#define ARCHITECTURE "amd64"
#define PLATFORMS "amd64", "x86_64", "x86-64", "amd64/v1", "amd64/v2", "amd64/v3"
#else
#define ARCHITECTURE "arm64"
#define PLATFORMS "arm64", "aarch64", "arm64/v8"
#endif
#define OS "linux"

/* `variables` may be NULL, as in struct expander. */
static struct expander expander_for(struct builder *builder, const struct instruction *instruction,
                                    json_object *variables)
{
    return (struct expander){variables, builder->file->escape ?: '\\', instruction->is_literal,
                             &builder->expansion_steps};
}

/* Only the innermost of several stages that are being built names its line. */
static int fail_at(struct builder *builder, const struct instruction *instruction,
                   struct error *err)
{
    if (builder->has_named_line || err->code == ERROR_INTERRUPTED)
        return -1;
    builder->has_named_line = true;
    error_prefix(err, "line %u", instruction->line);
    return builder->file_name ? fail_within(err, "%s", builder->file_name) : -1;
}

static void predefine(struct builder *builder, const struct stage *target)
{
    static const char *const values[][2] = {
        {"PLATFORM", OS "/" ARCHITECTURE}, {"OS", OS}, {"ARCH", ARCHITECTURE}, {"VARIANT", ""}};
    static const char *const sides[] = {"BUILD", "TARGET"};
    SCOPED_JSON json_object *predefined = json_new_object();

    for (size_t i = 0; i < ARRAY_LEN(values) * ARRAY_LEN(sides); i++) {
        SCOPED_FREE char *name = text_format("%s%s", sides[i % 2], values[i / 2][0]);

        json_set_text(predefined, name, json_get_text(builder->given, name) ?: values[i / 2][1]);
    }
    json_set_text(predefined, "TARGETSTAGE", target->name ?: "default");
    builder->globals = (struct stage_settings){.document = json_new_object(),
                                               .arguments = json_copy(predefined),
                                               .variables = json_copy(predefined)};
    json_set(builder->globals.document, "config", json_new_object());
}

static int declare_globals(struct builder *builder, struct error *err)
{
    const struct argument_sources sources = {.given = builder->given};

    for (const struct instruction *each = builder->file->instructions;
         each->kind != INSTRUCTION_FROM; each++) {
        const struct expander expander = expander_for(builder, each, builder->globals.variables);

        if (stage_settings_apply(&builder->globals, each, &expander, &sources, err) < 0)
            return fail_at(builder, each, err);
    }
    return 0;
}

static void list_stages(struct builder *builder)
{
    const struct dockerfile *file = builder->file;
    size_t count = 0;

    builder->stages = memory_new(file->stage_count, sizeof(*builder->stages));
    for (const struct instruction *each = file->instructions;
         each < file->instructions + file->count; each++) {
        if (each->kind == INSTRUCTION_FROM) {
            struct stage *stage = &builder->stages[count];

            *stage = (struct stage){each, .name = instruction_word(each, 1), .image = IMAGE_NONE};
            snprintf(stage->number, sizeof(stage->number), "stage-%zu", count++);
        }
        if (count > 0)
            builder->stages[count - 1].count++;
    }
}

static struct stage *find_stage(const struct builder *builder, const char *name)
{
    for (size_t i = 0; i < builder->file->stage_count; i++) {
        if (builder->stages[i].name && !strcasecmp(builder->stages[i].name, name))
            return &builder->stages[i];
    }
    return NULL;
}

/* Sets *found to the stage that a --from in `stage` names, or to NULL if it names an image. */
static int find_source(const struct builder *builder, const struct stage *stage, const char *name,
                       struct stage **found, struct error *err)
{
    const bool is_number = !name[strspn(name, "0123456789")];
    const size_t index = (size_t)(stage - builder->stages);

    *found = is_number ? &builder->stages[MIN(strtoul(name, NULL, 10), index)]
                       : find_stage(builder, name);
    if (*found && *found >= stage)
        return fail(err, ERROR_BAD_USAGE, "'%.100s' is not an earlier stage", name);
    return 0;
}

/* What is done to each stage or image that an instruction takes files from. */
typedef int source_visitor(struct builder *builder, struct stage *source, const char *name,
                           struct error *err);

/* Visits the sources whose names have no variables. The others are found when their step runs. */
static int visit_sources(struct builder *builder, const struct stage *stage,
                         const struct instruction *instruction, source_visitor *visit,
                         struct error *err)
{
    const struct expander expander = expander_for(builder, instruction, NULL);
    SCOPED_JSON json_object *flags = flags_read(instruction, &expander, err);
    json_object *mounts = json_get(flags, "mounts", json_type_array);
    struct stage *source;

    for (size_t i = 0; flags && i <= json_length(mounts); i++) {
        json_object *part = i == 0 ? flags : json_object_array_get_idx(mounts, i - 1);
        const char *name = json_get_text(part, "from");

        if (!expand_is_unknown(&expander, json_get_text(part, "id") ?: "") &&
            run_step_check_secret(builder, part, err) < 0)
            return -1;
        if (name && !expand_is_unknown(&expander, name) &&
            (find_source(builder, stage, name, &source, err) < 0 ||
             visit(builder, source, name, err) < 0))
            return -1;
    }
    return flags ? 0 : -1;
}

static int visit_all_sources(struct builder *builder, const struct stage *stage,
                             source_visitor *visit, struct error *err)
{
    for (size_t i = 1; i < stage->count; i++) {
        if (visit_sources(builder, stage, &stage->from[i], visit, err) < 0)
            return fail_at(builder, &stage->from[i], err);
    }
    return 0;
}

static int check_platform(const char *platform, struct error *err)
{
    static const char *const own[] = {PLATFORMS, OS, NULL};

    if (!platform || text_list_has(own, platform) ||
        (!strncmp(platform, OS "/", strlen(OS "/")) &&
         text_list_has(own, platform + strlen(OS "/"))))
        return 0;
    return fail(err, ERROR_WRONG_ARCHITECTURE,
                "the platform '%.100s' is not supported: this host builds only " OS
                "/" ARCHITECTURE,
                platform);
}

static int plan(struct builder *builder, struct stage *stage, struct error *err);

static int plan_base(struct builder *builder, struct stage *stage, struct error *err)
{
    const struct expander expander = expander_for(builder, stage->from, builder->globals.variables);
    SCOPED_JSON json_object *flags = flags_read(stage->from, &expander, err);
    SCOPED_FREE char *name =
        flags ? expand_word(&expander, instruction_word(stage->from, 0), err) : NULL;

    if (!name || stage_settings_check_word(INSTRUCTION_FROM, 0, name, err) < 0 ||
        check_platform(json_get_text(flags, "platform"), err) < 0)
        return -1;
    struct stage *named = find_stage(builder, name);
    stage->parent = named && named < stage ? named : NULL;
    if (stage->parent && plan(builder, stage->parent, err) < 0)
        return -1;
    stage->base = stage->parent ? stage->parent->base : build_admit_image(builder, name, err);
    return stage->base ? 0 : -1;
}

static int plan_source(struct builder *builder, struct stage *source, const char *name,
                       struct error *err)
{
    if (source)
        return plan(builder, source, err);
    return build_admit_image(builder, name, err) ? 0 : -1;
}

static int plan(struct builder *builder, struct stage *stage, struct error *err)
{
    if (stage->base)
        return 0;
    if (plan_base(builder, stage, err) < 0)
        return fail_at(builder, stage->from, err);
    return visit_all_sources(builder, stage, plan_source, err);
}

struct stage *stages_plan(struct builder *builder, struct error *err)
{
    const char *wanted = builder->request->target;

    if (builder->file->stage_count == 0) {
        error_set(err, ERROR_BAD_USAGE, "the build has no FROM");
        return NULL;
    }
    list_stages(builder);
    struct stage *target =
        wanted ? find_stage(builder, wanted) : &builder->stages[builder->file->stage_count - 1];
    if (!target) {
        error_set(err, ERROR_BAD_USAGE, "there is no stage named '%.100s'", wanted);
        return NULL;
    }
    predefine(builder, target);
    return declare_globals(builder, err) < 0 || plan(builder, target, err) < 0 ? NULL : target;
}

static int pull(struct builder *builder, struct base_image *base, struct error *err)
{
    const struct build_request *request = builder->request;
    const struct pull_settings settings = {request->image.show_progress, request->sandbox.cancel,
                                           request->sandbox.pull_queue, request->image.fetch};

    if (base->needs_pull && (audit_sync(&builder->audit.log, err) < 0 ||
                             image_open_or_pull(&base->image, base->full_name, &settings, err) < 0))
        return -1;
    base->needs_pull = false;
    return 0;
}

const struct image *stage_open_source(const struct step *step, const char *name, struct error *err)
{
    struct builder *builder = step->builder;
    struct stage *source;

    if (find_source(builder, step->stage, name, &source, err) < 0)
        return NULL;
    if (source)
        return plan(builder, source, err) < 0 || stage_build(builder, source, err) < 0
                   ? NULL
                   : &source->image;
    struct base_image *base = build_admit_image(builder, name, err);
    return !base || pull(builder, base, err) < 0 ? NULL : &base->image;
}

static int from_step(struct step *step, struct error *err)
{
    struct stage *stage = step->stage;
    const struct stage *parent = stage->parent;

    if ((!parent && pull(step->builder, stage->base, err) < 0) ||
        step_copy_image(&stage->image, parent ? &parent->image : &stage->base->image, err) < 0)
        return -1;
    stage_settings_init(&stage->settings,
                        parent ? json_copy(parent->settings.document)
                               : image_config(&stage->base->image),
                        parent ? parent->settings.arguments : NULL);
    return 0;
}

static int carry_out(struct step *step, struct error *err)
{
    const struct builder *builder = step->builder;
    const struct instruction *instruction = step->instruction;
    const enum instruction_kind kind = instruction->kind;
    const struct argument_sources sources = {builder->given, builder->globals.arguments};

    if (poll(&(struct pollfd){builder->request->sandbox.cancel, POLLIN, 0}, 1, 0) > 0)
        return fail(err, ERROR_INTERRUPTED, "the build was interrupted");
    if (kind == INSTRUCTION_FROM)
        return from_step(step, err);
    if (kind == INSTRUCTION_RUN || kind == INSTRUCTION_COPY || kind == INSTRUCTION_ADD) {
        SCOPED_JSON json_object *flags = step->flags =
            flags_read(instruction, &step->expander, err);

        return !flags ? -1 : kind == INSTRUCTION_RUN ? run_step(step, err) : copy_step(step, err);
    }
    if (stage_settings_apply(&step->stage->settings, instruction, &step->expander, &sources, err) <
        0)
        return -1;
    return kind == INSTRUCTION_WORKDIR ? copy_step_make_workdir(step, err) : 0;
}

static void end_step(struct step *step, const char *outcome, int64_t started)
{
    const char *text = step->instruction->text;
    json_object *entry = json_new_object();
    SCOPED_BUFFER struct buffer valid = {0};

    step->event.outcome = outcome;
    step->event.duration = clock_now() - started;
    unicode_append_valid(&valid, text, strlen(text));
    json_set_text(entry, "stage", step->stage->name ?: step->stage->number);
    json_set_int(entry, "line", step->event.line);
    json_set_text(entry, "instruction", valid.data);
    json_set_text(entry, "outcome", outcome);
    json_set_int(entry, "duration_ms", step->event.duration / MILLISECOND);
    json_set_text(entry, "sandbox", *step->sandbox ? step->sandbox : NULL);
    json_append(step->builder->result->steps, entry);
    step_report(step, BUILD_STEP_ENDED, NULL, 0);
}

/* `place` is the instruction itself, or for an ONBUILD the FROM that has set it off. */
static int take_step(struct builder *builder, struct stage *stage,
                     const struct instruction *instruction, const struct instruction *place,
                     struct error *err)
{
    struct step step = {
        builder, stage, instruction, expander_for(builder, instruction, stage->settings.variables),
        .event = {.stage = builder->file->stage_count > 1 ? stage->name ?: stage->number : NULL,
                  .step = (unsigned)(place - stage->from) + 1,
                  .step_count = (unsigned)stage->count,
                  .line = place->line,
                  .instruction = instruction->text}};
    SCOPED_FREE char *before = text_copy(stage->image.digest ?: "");
    const int64_t started = clock_now();

    builder->no_cache |= instruction->no_cache;
    step_report(&step, BUILD_STEP_STARTED, NULL, 0);
    const int status = carry_out(&step, err);
    end_step(&step, status < 0 ? "failed" : step.is_cached ? "cached" : "done", started);
    if (status == 0 && instruction->kind != INSTRUCTION_FROM)
        stage_settings_add_history(&stage->settings, instruction->text,
                                   strcmp(before, stage->image.digest ?: "") != 0);
    return status;
}

/* The base's ONBUILD instructions run once, and are not passed on. */
static int run_triggers(struct builder *builder, struct stage *stage, struct error *err)
{
    json_object *config = stage_settings_config(&stage->settings);
    SCOPED_JSON json_object *texts = json_object_get(json_get(config, "OnBuild", json_type_array));
    SCOPED_DOCKERFILE struct dockerfile triggers = {0};

    json_object_object_del(config, "OnBuild");
    for (size_t i = 0; i < json_length(texts); i++) {
        const char *text = json_text(json_object_array_get_idx(texts, i)) ?: "";

        if (dockerfile_parse_trigger(&triggers, text, err) < 0)
            return fail_within(err, "the image's ONBUILD %.100s", text);
    }
    for (size_t i = 0; i < triggers.count; i++) {
        if (take_step(builder, stage, &triggers.instructions[i], stage->from, err) < 0)
            return fail_within(err, "the image's ONBUILD %.100s", triggers.instructions[i].text);
    }
    return 0;
}

static int build_source(struct builder *builder, struct stage *source, const char *name,
                        struct error *err)
{
    (void)name;
    return source ? stage_build(builder, source, err) : 0;
}

int stage_build(struct builder *builder, struct stage *stage, struct error *err)
{
    if (stage->is_built)
        return 0;
    if ((stage->parent && stage_build(builder, stage->parent, err) < 0) ||
        visit_all_sources(builder, stage, build_source, err) < 0)
        return -1;
    for (const struct instruction *each = stage->from; each < stage->from + stage->count; each++) {
        if (take_step(builder, stage, each, each, err) < 0 ||
            (each == stage->from && run_triggers(builder, stage, err) < 0))
            return fail_at(builder, each, err);
    }
    stage->is_built = true;
    return 0;
}
