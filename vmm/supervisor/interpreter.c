#include "vmm/supervisor/interpreter.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/supervisor/command.h"

#define SOURCE_VARIABLE "MAYFLY_KERNEL"
/* Linux limits one environment variable to 128K. */
#define SOURCE_SIZE_MAX (120 * KIB)

const char *const interpreter_argv[] = {
    "python3", "-c", "import os; exec(os.environ.pop('" SOURCE_VARIABLE "'))", NULL};

int interpreter_source_variable(int source, struct buffer *variable, struct error *err)
{
    SCOPED_FREE char *text = memory_new(SOURCE_SIZE_MAX + 1, 1);
    const ssize_t size = pread(source, text, SOURCE_SIZE_MAX, 0);

    if (size <= 0 || (size_t)size == SOURCE_SIZE_MAX)
        return fail(err, ERROR_NOT_INSTALLED, "interpreter.py cannot be read: reinstall mayfly");
    buffer_printf(variable, SOURCE_VARIABLE "=%s", text);
    return 0;
}

int interpreter_open(struct interpreter *interpreter, struct error *err)
{
    interpreter->contexts[0] =
        (struct context){DEFAULT_CONTEXT, .process = WARM_INTERPRETER_PROCESS};
    interpreter->source = paths_open_shipped("interpreter.py", err);
    return MIN(interpreter->source, 0);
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

void interpreter_restore(struct interpreter *interpreter, json_object *saved)
{
    json_object *list = json_get(saved, "contexts", json_type_array);

    interpreter->last_context = MIN(spec_number(saved, "last_context"), INT64_MAX / 2);
    for (size_t i = 0; i < MIN(json_length(list), CONTROL_CONTEXTS_MAX); i++) {
        json_object *each = json_object_array_get_idx(list, i);
        struct context *context = &interpreter->contexts[i];
        const char *id = i == 0 ? DEFAULT_CONTEXT : json_get_text(each, "id");

        snprintf(context->id, sizeof(context->id), "%s", id ? id : "");
        context->workdir = text_copy(json_get_text(each, "workdir"));
        context->process = (uint32_t)spec_number(each, "process");
    }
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

static struct context *add(struct interpreter *interpreter, const char *workdir, struct error *err)
{
    for (size_t i = 0; i < CONTROL_CONTEXTS_MAX; i++) {
        struct context *context = &interpreter->contexts[i];
        if (*context->id || context->holder)
            continue;
        snprintf(context->id, sizeof(context->id), "c%" PRId64, ++interpreter->last_context);
        set_workdir(context, workdir);
        context->process = 0;
        context->is_new = true;
        return context;
    }
    error_set(err, ERROR_CONFLICT, "the sandbox already has %d contexts", CONTROL_CONTEXTS_MAX);
    return NULL;
}

static struct command *running_python(const struct supervisor *s, const struct context *context)
{
    struct command *python = command_find(s, context->process);

    return python && python->is_interpreter && !python->finished && !python->must_stop &&
                   !python->agent.exited
               ? python
               : NULL;
}

/* The default context is only reset. */
static void reset(struct supervisor *s, struct context *context, bool remove)
{
    struct command *python = running_python(s, context);

    if (python)
        command_stop(python, LIMIT_NONE);
    context->process = 0;
    if (remove && strcmp(context->id, DEFAULT_CONTEXT) != 0)
        *context->id = '\0';
}

static struct command *spawn_python(struct supervisor *s, struct context *context,
                                    struct error *err)
{
    SCOPED_BUFFER struct buffer source = {0};
    SCOPED_JSON json_object *request = json_new_object();

    if (interpreter_source_variable(s->interpreter.source, &source, err) < 0)
        return NULL;
    json_set(request, "command", json_new_text_array(interpreter_argv));
    json_set(request, "env", json_new_text_array((const char *const[]){source.data, NULL}));
    json_set_text(request, "workdir", context->workdir);
    json_set_flag(request, "login", true);
    json_set_flag(request, "input", true);
    struct command *python = command_spawn(s, request, true, err);
    if (python)
        context->process = python->agent.id;
    return python;
}

static int record_code(struct supervisor *s, const struct command *python, json_object *code,
                       struct error *err)
{
    json_object *details = json_new_object();
    struct stream_digest digest;

    stream_digest_begin(&digest, json_get_flag(spec_part(s->spec, "audit"), "full_input"));
    stream_digest_add(&digest, json_object_get_string(code),
                      (size_t)json_object_get_string_len(code));
    json_set_int(details, "process", python->agent.id);
    json_set(details, "code", stream_digest_end(&digest));
    return recorder_record(&s->recorder, "code", details, err);
}

/* Python reseeds its random generators when "session" differs from the last cell's. A cell's id is
 * a time, so that it also differs from those of the sandbox that this one was copied from. */
static int submit(struct supervisor *s, struct command *python, json_object *request,
                  struct error *err)
{
    json_object *code = json_get(request, "code", json_type_string);
    SCOPED_JSON json_object *cell = json_new_object();
    size_t size;

    if (!code)
        return 0;
    if (recorder_admit(s, err) < 0 || record_code(s, python, code, err) < 0)
        return -1;
    s->interpreter.last_cell = MAX(calendar_now(), s->interpreter.last_cell + 1);
    json_set_int(cell, "cell", s->interpreter.last_cell);
    json_set_text(cell, "session", json_get_text(s->spec, "id"));
    json_set(cell, "session_env", json_object_get(s->env));
    json_set(cell, "code", json_object_get(code));
    json_set(cell, "env", json_object_get(spec_part(request, "env")));
    const char *text = json_format(cell, false, &size);
    fifo_append(&python->input, text, size);
    fifo_append(&python->input, "\n", 1);
    return 0;
}

int interpreter_start_cell(struct supervisor *s, struct connection *c, struct error *err)
{
    const char *id = json_get_text(c->request, "context");

    if (!s->detached)
        return fail(err, ERROR_CONFLICT, "only an open session has an interpreter");
    struct context *context = id ? find(&s->interpreter, id, err)
                                 : add(&s->interpreter, json_get_text(c->request, "workdir"), err);
    if (!context)
        return -1;
    struct command *python = running_python(s, context);
    /* An earlier cell, whose client has left, may not have been read yet. */
    if (context->holder || (python && fifo_size(&python->input) > 0))
        return OPERATION_LATER;
    context->holder = c;
    c->context = context;

    const bool fresh = !python;
    if ((fresh && !(python = spawn_python(s, context, err))) ||
        submit(s, python, c->request, err) < 0)
        return -1;
    json_object *answer = json_new_object();
    json_set_text(answer, "context", context->id);
    json_set_text(answer, "workdir", context->workdir);
    json_set_int(answer, "cell", s->interpreter.last_cell);
    json_set_flag(answer, "fresh", fresh);
    json_set_flag(answer, "mid_line", python->mid_line);
    return attached_add(s, c, python, answer, err);
}

int interpreter_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                     struct error *err)
{
    if (frame->type != FRAME_ITEM)
        return attached_take(s, c, frame, err);
    SCOPED_JSON json_object *item = json_parse_object(frame->data, frame->size, err);
    if (json_get_text(item, "workdir"))
        set_workdir(c->context, json_get_text(item, "workdir"));
    return item ? OPERATION_DONE : -1;
}

void interpreter_release(struct supervisor *s, struct connection *c)
{
    struct context *context = TAKE(c->context);
    const bool answered = c->command && !c->answer;

    attached_release(s, c);
    if (!context)
        return;
    /* Nobody knows the id of a new context whose Python did not start. */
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
