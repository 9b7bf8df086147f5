#include "vmm/server/api/e2b/interpreter.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/thread.h"
#include "vmm/supervisor/warm_up.h"

#define CANCEL_CHECK_INTERVAL (100 * MILLISECOND)

struct interpreter {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t last_id;
    struct context contexts[INTERPRETER_CONTEXTS_MAX];
};

struct interpreter *interpreter_new(struct error *err)
{
    struct interpreter *interpreter = calloc(1, sizeof(*interpreter));

    if (!interpreter) {
        (void)fail_memory(err);
        return NULL;
    }
    pthread_mutex_init(&interpreter->lock, NULL);
    pthread_cond_init(&interpreter->changed, NULL);
    interpreter->contexts[0] =
        (struct context){interpreter, .id = DEFAULT_CONTEXT, .process = WARM_INTERPRETER_PROCESS};
    return interpreter;
}

void interpreter_free(struct interpreter **interpreter)
{
    if (!*interpreter)
        return;
    for (size_t i = 0; i < INTERPRETER_CONTEXTS_MAX; i++) {
        interpreter_process_stop(&(*interpreter)->contexts[i].python);
        free((*interpreter)->contexts[i].workdir);
    }
    pthread_cond_destroy(&(*interpreter)->changed);
    pthread_mutex_destroy(&(*interpreter)->lock);
    free(TAKE(*interpreter));
}

int interpreter_inherit(struct interpreter *interpreter, struct interpreter *source,
                        struct error *err)
{
    HOLD(&source->lock);

    interpreter->last_id = source->last_id;
    for (size_t i = 0; i < INTERPRETER_CONTEXTS_MAX; i++) {
        const struct context *from = &source->contexts[i];
        struct context *copy = &interpreter->contexts[i];
        *copy = (struct context){interpreter, .process = from->process};
        memcpy(copy->id, from->id, sizeof(copy->id));
        if (from->workdir && !(copy->workdir = strdup(from->workdir)))
            return fail_memory(err);
    }
    return 0;
}

struct context *interpreter_add(struct interpreter *interpreter, const char *workdir,
                                struct error *err)
{
    SCOPED_FREE char *copy = workdir ? strndup(workdir, PATH_MAX) : NULL;
    HOLD(&interpreter->lock);

    if (workdir && !copy) {
        (void)fail_memory(err);
        return NULL;
    }
    for (size_t i = 0; i < INTERPRETER_CONTEXTS_MAX; i++) {
        struct context *context = &interpreter->contexts[i];
        if (*context->id || context->taken)
            continue;
        *context = (struct context){interpreter, .workdir = TAKE(copy), .taken = true};
        snprintf(context->id, sizeof(context->id), "c%" PRIu64, ++interpreter->last_id);
        return context;
    }
    error_set(err, ERROR_CONFLICT, "the sandbox already has %d contexts", INTERPRETER_CONTEXTS_MAX);
    return NULL;
}

static struct context *find(struct interpreter *interpreter, const char *id, struct error *err)
{
    for (size_t i = 0; *id && i < INTERPRETER_CONTEXTS_MAX; i++) {
        if (!strcmp(id, interpreter->contexts[i].id))
            return &interpreter->contexts[i];
    }
    error_set(err, ERROR_NOT_FOUND, "the context '%.80s' was not found", id);
    return NULL;
}

struct context *interpreter_take(struct interpreter *interpreter, const char *id,
                                 struct session *by_force, int cancel, struct error *err)
{
    HOLD(&interpreter->lock);
    struct context *context;
    struct error ignored;

    while ((context = find(interpreter, id, err)) && context->taken) {
        if (by_force && context->process)
            (void)!session_signal(by_force, (struct session_target){.number = context->process},
                                  SIGKILL, &ignored);
        if (fd_wait(cancel, POLLIN, clock_now()) == 0) {
            error_set(err, ERROR_CLIENT_GONE, "the client left while its cell was waiting");
            return NULL;
        }
        condition_wait(&interpreter->changed, &interpreter->lock,
                       clock_now() + CANCEL_CHECK_INTERVAL);
    }
    if (context)
        context->taken = true;
    return context;
}

json_object *context_describe(const struct context *context)
{
    json_object *about = json_new_object();

    json_set_text(about, "id", context->id);
    json_set_text(about, "language", "python");
    json_set_text(about, "cwd", context->workdir ? context->workdir : "~");
    return about;
}

json_object *interpreter_list(struct interpreter *interpreter)
{
    HOLD(&interpreter->lock);
    json_object *list = json_new_array();

    for (size_t i = 0; i < INTERPRETER_CONTEXTS_MAX; i++) {
        if (*interpreter->contexts[i].id)
            json_append(list, context_describe(&interpreter->contexts[i]));
    }
    return list;
}

int context_start(struct context *context, struct session *session, struct exchange *x,
                  struct error *err)
{
    if (!context->python.listener &&
        !interpreter_process_adopt(&context->python, session, context->process) &&
        interpreter_process_start(&context->python, session, context->workdir, x, err) < 0)
        return -1;
    HOLD(&context->interpreter->lock);
    context->process = context->python.process;
    if (context->python.workdir) {
        free(context->workdir);
        context->workdir = TAKE(context->python.workdir);
    }
    return 0;
}

void context_reset(struct context *context, struct session *session)
{
    if (!context->python.listener)
        interpreter_process_adopt(&context->python, session, context->process);
    interpreter_process_stop(&context->python);
    HOLD(&context->interpreter->lock);
    context->process = 0;
}

void context_remove(struct context *context, struct session *session)
{
    context_reset(context, session);
    HOLD(&context->interpreter->lock);
    if (strcmp(context->id, DEFAULT_CONTEXT) != 0) {
        *context->id = '\0';
        free(TAKE(context->workdir));
    }
}

void context_put_back(struct context **context)
{
    if (!*context)
        return;
    interpreter_process_drop_output(&(*context)->python);
    HOLD(&(*context)->interpreter->lock);
    pthread_cond_broadcast(&(*context)->interpreter->changed);
    TAKE(*context)->taken = false;
}
