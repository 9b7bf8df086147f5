#include "vmm/supervisor/interpreter.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/supervisor/command.h"

int interpreter_open(struct interpreter *interpreter, struct error *err)
{
    for (size_t i = 0; cell_built_in_languages[i]; i++) {
        struct context *context = &interpreter->contexts[i];

        snprintf(context->language, sizeof(context->language), "%s", cell_built_in_languages[i]);
        cell_language_default_context(context->language, context->id);
    }
    interpreter->contexts[0].process = WARM_INTERPRETER_PROCESS;
    for (enum interpreter_program each = 0; each < INTERPRETER_PROGRAM_COUNT; each++) {
        if ((interpreter->sources[each] = interpreter_program_open(each, err)) < 0)
            return -1;
    }
    return 0;
}

static json_object *describe_contexts(const struct interpreter *interpreter)
{
    json_object *about = json_new_object();
    json_object *list = json_new_array();

    for (size_t i = 0; i < CONTROL_CONTEXTS_MAX; i++) {
        const struct context *context = &interpreter->contexts[i];
        if (!*context->id)
            continue;
        json_object *each = json_new_object();
        json_set_text(each, "id", context->id);
        json_set_text(each, "language", context->language);
        json_set_text(each, "workdir", context->workdir);
        json_set_int(each, "process", context->process);
        json_append(list, each);
    }
    json_set(about, "contexts", list);
    return about;
}

json_object *interpreter_save(const struct interpreter *interpreter)
{
    json_object *saved = describe_contexts(interpreter);

    json_set_int(saved, "last_context", interpreter->last_context);
    return saved;
}

static struct context *find(struct interpreter *interpreter, const char *id, struct error *err)
{
    for (size_t i = 0; id && *id && i < CONTROL_CONTEXTS_MAX; i++) {
        if (!strcmp(id, interpreter->contexts[i].id))
            return &interpreter->contexts[i];
    }
    error_set(err, ERROR_NOT_FOUND, "the context '%.80s' was not found", id ? id : "");
    return NULL;
}

static void set_workdir(struct context *context, const char *workdir)
{
    free(context->workdir);
    context->workdir = workdir ? text_copy_n(workdir, PATH_MAX) : NULL;
}

static struct context *add(struct interpreter *interpreter, const char *id, const char *language,
                           struct error *err)
{
    for (size_t i = 0; i < CONTROL_CONTEXTS_MAX; i++) {
        struct context *context = &interpreter->contexts[i];
        if (*context->id || context->holder)
            continue;
        set_workdir(context, NULL);
        *context = (struct context){0};
        snprintf(context->id, sizeof(context->id), "%s", id);
        snprintf(context->language, sizeof(context->language), "%s", language);
        return context;
    }
    error_set(err, ERROR_CONFLICT, "the sandbox already has %d contexts", CONTROL_CONTEXTS_MAX);
    return NULL;
}

void interpreter_restore(struct interpreter *interpreter, json_object *saved)
{
    json_object *list = json_get(saved, "contexts", json_type_array);
    char language[CELL_LANGUAGE_SIZE];
    struct error ignored;

    interpreter->last_context = MIN(spec_number(saved, "last_context"), INT64_MAX / 2);
    for (size_t i = 0; i < MIN(json_length(list), CONTROL_CONTEXTS_MAX); i++) {
        json_object *each = json_object_array_get_idx(list, i);
        const char *id = json_get_text(each, "id");
        struct context *context = find(interpreter, id, &ignored);

        if (!context && id && *id &&
            cell_language_read(json_get_text(each, "language"), language, &ignored) == 0)
            context = add(interpreter, id, language, &ignored);
        if (!context)
            continue;
        set_workdir(context, json_get_text(each, "workdir"));
        context->process = (uint32_t)spec_number(each, "process");
    }
}

/* The context that a "cell" request names, or a new one. */
static struct context *find_or_add(struct interpreter *interpreter, json_object *request,
                                   struct error *err)
{
    const char *id = json_get_text(request, "context");
    struct context *context = find(interpreter, id, err);
    char language[CELL_LANGUAGE_SIZE];
    char new_id[CELL_CONTEXT_SIZE];

    if (context || cell_language_read(json_get_text(request, "language"), language, err) < 0)
        return context;
    if (id)
        cell_language_default_context(language, new_id);
    else
        snprintf(new_id, sizeof(new_id), "c%" PRId64, ++interpreter->last_context);
    if ((id && strcmp(id, new_id) != 0) || !(context = add(interpreter, new_id, language, err)))
        return NULL;
    set_workdir(context, json_get_text(request, "workdir"));
    context->is_new = true;
    return context;
}

static struct command *running_process(const struct supervisor *s, const struct context *context)
{
    struct command *process = command_find(s, context->process);

    return process && process->is_interpreter && !process->finished && !process->must_stop &&
                   !process->agent.exited
               ? process
               : NULL;
}

/* A built-in language's default context is never removed. */
static void reset(struct supervisor *s, struct context *context, bool remove)
{
    struct command *process = running_process(s, context);

    if (process)
        command_stop(process, LIMIT_NONE);
    context->process = 0;
    if (remove && context >= s->interpreter.contexts + text_list_length(cell_built_in_languages))
        *context->id = '\0';
}

static struct command *spawn_process(struct supervisor *s, struct context *context,
                                     struct error *err)
{
    SCOPED_BUFFER struct buffer source = {0};
    SCOPED_JSON json_object *request = json_new_object();

    if (interpreter_program_variable(
            s->interpreter.sources[interpreter_program_for(context->language)], &source, err) < 0)
        return NULL;
    json_set(request, "command", interpreter_program_command(context->language));
    json_set(request, "env", json_new_text_array((const char *const[]){source.data, NULL}));
    json_set_text(request, "workdir", context->workdir);
    json_set_flag(request, "login", true);
    json_set_flag(request, "input", true);
    struct command *process = command_spawn(s, request, true, err);
    if (process)
        context->process = process->agent.id;
    return process;
}

static int record_code(struct supervisor *s, const struct command *process, json_object *code,
                       struct error *err)
{
    json_object *details = json_new_object();
    struct stream_digest digest;

    stream_digest_begin(&digest, json_get_flag(spec_part(s->spec, "audit"), "full_input"));
    stream_digest_add(&digest, json_object_get_string(code),
                      (size_t)json_object_get_string_len(code));
    json_set_int(details, "process", process->agent.id);
    json_set(details, "code", stream_digest_end(&digest));
    return recorder_record(&s->recorder, "code", details, err);
}

/* A context reseeds its random generators when "session" differs from the last cell's. A cell's id
 * is a time, so that it also differs from those of the sandbox that this one was copied from. It
 * counts microseconds, which JavaScript's numbers hold exactly. */
static int submit(struct supervisor *s, struct command *process, json_object *request,
                  struct error *err)
{
    json_object *code = json_get(request, "code", json_type_string);
    SCOPED_JSON json_object *cell = json_new_object();
    size_t size;

    if (!code)
        return 0;
    if (recorder_admit(s, err) < 0 || record_code(s, process, code, err) < 0)
        return -1;
    s->interpreter.last_cell = MAX(calendar_now() / 1000, s->interpreter.last_cell + 1);
    json_set_int(cell, "cell", s->interpreter.last_cell);
    json_set_text(cell, "session", json_get_text(s->spec, "id"));
    json_set(cell, "session_env", json_object_get(s->env));
    json_set(cell, "code", json_object_get(code));
    json_set(cell, "env", json_object_get(spec_part(request, "env")));
    const char *text = json_format(cell, false, &size);
    fifo_append(&process->input, text, size);
    fifo_append(&process->input, "\n", 1);
    return 0;
}

int interpreter_start_cell(struct supervisor *s, struct connection *c, struct error *err)
{
    if (!s->detached)
        return fail(err, ERROR_CONFLICT, "only an open session has an interpreter");
    struct context *context = find_or_add(&s->interpreter, c->request, err);
    if (!context)
        return -1;
    struct command *process = running_process(s, context);
    /* An earlier cell, whose client has left, may not have been read yet. */
    if (context->holder || (process && fifo_size(&process->input) > 0))
        return OPERATION_LATER;
    context->holder = c;
    c->context = context;

    const bool fresh = !process;
    if ((fresh && !(process = spawn_process(s, context, err))) ||
        submit(s, process, c->request, err) < 0)
        return -1;
    json_object *answer = json_new_object();
    json_set_text(answer, "context", context->id);
    json_set_text(answer, "language", context->language);
    json_set_text(answer, "workdir", context->workdir);
    json_set_int(answer, "cell", s->interpreter.last_cell);
    json_set_flag(answer, "fresh", fresh);
    json_set_flag(answer, "mid_line", process->mid_line);
    return attached_add(s, c, process, answer, err);
}

int interpreter_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                     struct error *err)
{
    if (frame->type != FRAME_ITEM)
        return attached_take(s, c, frame, err);
    SCOPED_JSON json_object *item = json_parse_object(frame->data, frame->size, err);
    if (json_get_text(item, "workdir"))
        set_workdir(c->context, json_get_text(item, "workdir"));
    if (json_get_flag(item, "remove"))
        reset(s, c->context, true);
    return item ? OPERATION_DONE : -1;
}

void interpreter_release(struct supervisor *s, struct connection *c)
{
    struct context *context = TAKE(c->context);
    const bool answered = c->command && !c->answer;

    attached_release(s, c);
    if (!context)
        return;
    /* Nobody knows the id of a new context whose process did not start. */
    if (context->is_new && !answered)
        reset(s, context, true);
    context->is_new = false;
    context->holder = NULL;
}

int interpreter_start_list(struct supervisor *s, struct connection *c, struct error *err)
{
    (void)err;
    return connection_finish(s, c, FRAME_DONE, describe_contexts(&s->interpreter));
}

int interpreter_start_reset(struct supervisor *s, struct connection *c, struct error *err)
{
    struct context *context = find(&s->interpreter, json_get_text(c->request, "context"), err);

    if (!context)
        return -1;
    reset(s, context, json_get_flag(c->request, "remove"));
    return connection_finish(s, c, FRAME_DONE, NULL);
}
