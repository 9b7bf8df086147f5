#include "vmm/sandbox/interpreter.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"

#define START_TIMEOUT (300 * SECOND)
/* A buffer that has grown past this is not used again. */
#define BUFFER_KEPT_MAX (1 * MIB)

static int explain_death(const struct cell *cell, struct error *err)
{
    json_object *exit = cell->attachment.exit;
    const int signal = (int)spec_number(exit, "signal");

    return fail(err, ERROR_KERNEL_DIED,
                "the %s interpreter %s %d%s, and its variables are lost%s%s", cell->language,
                signal ? "was killed by signal" : "exited with status",
                signal ? signal : (int)spec_number(exit, "exit_code"),
                json_get_flag(exit, "out_of_memory") ? " for lack of memory" : "",
                *cell->stderr_tail ? ": " : "", cell->stderr_tail);
}

static void drop_taken(struct cell *cell)
{
    struct buffer *received = &cell->received;
    const size_t left = received->size - cell->taken;
    struct buffer rest = {0};

    if (received->capacity <= BUFFER_KEPT_MAX) {
        memmove(received->data, received->data + cell->taken, left);
        received->size = left;
    } else {
        buffer_append(&rest, received->data + cell->taken, left);
        buffer_free(received);
        *received = rest;
    }
    cell->taken = 0;
}

static void keep_stderr_tail(struct cell *cell, const struct frame *frame)
{
    const size_t kept = MIN(frame->size, sizeof(cell->stderr_tail) - 1);

    memcpy(cell->stderr_tail, frame->data + frame->size - kept, kept);
    cell->stderr_tail[kept] = '\0';
}

static int receive(struct cell *cell, int64_t deadline, struct error *err)
{
    struct frame frame;

    if (cell->taken > 0)
        drop_taken(cell);
    if (cell->received.size > INTERPRETER_LINE_MAX)
        return fail(err, ERROR_TOO_LARGE, "a cell's result is over the limit of 64M");
    switch (attachment_next(&cell->attachment, &frame, deadline, err)) {
    case ATTACHMENT_STDOUT:
        if (cell->budget.hold(cell->budget.context, frame.size, err) < 0)
            return -1;
        buffer_append(&cell->received, frame.data, frame.size);
        return 0;
    case ATTACHMENT_STDERR:
        keep_stderr_tail(cell, &frame);
        return 0;
    case ATTACHMENT_GAP:
        cell->received.size = cell->scanned = 0;
        cell->mid_line = true;
        return 0;
    case ATTACHMENT_IDLE:
        return fail(err, ERROR_KERNEL_DIED, "the %s interpreter did not start in time",
                    cell->language);
    case ATTACHMENT_ENDED:
        return explain_death(cell, err);
    default:
        return -1;
    }
}

/* The tail of an earlier cell's line is returned as an empty object. */
static json_object *next_line(struct cell *cell, int64_t deadline, struct error *err)
{
    const struct buffer *received = &cell->received;
    const char *end = NULL;
    json_object *message = NULL;

    while (!end) {
        const size_t from = cell->taken + cell->scanned;
        end = from < received->size ? memchr(received->data + from, '\n', received->size - from)
                                    : NULL;
        cell->scanned = end ? 0 : received->size - cell->taken;
        if (!end && receive(cell, deadline, err) < 0)
            return NULL;
    }
    char *start = received->data + cell->taken;
    const struct buffer line = {.data = start, .size = (size_t)(end - start)};
    cell->taken += line.size + 1;
    const bool is_partial = cell->mid_line;
    cell->mid_line = false;
    if (cell->budget.parse(cell->budget.context, &line, &message, err) < 0 &&
        err->code == ERROR_OVERLOADED)
        return NULL;
    if (json_get_text(message, "type"))
        return message;
    json_release(&message);
    if (is_partial)
        return json_new_object();
    error_set(err, ERROR_KERNEL_DIED,
              "the %s interpreter sent a message that cannot be read, and was stopped",
              cell->language);
    return NULL;
}

/* Sends the context's working directory, or with none says that it could not start. */
static int report_start(struct cell *cell, const char *workdir, struct error *err)
{
    json_object *item = json_new_object();

    json_set_text(item, "workdir", workdir);
    json_set_flag(item, "remove", !workdir);
    if (control_put(&cell->attachment.link, FRAME_ITEM, item, err) < 0)
        return -1;
    control_send_queued(&cell->attachment.link);
    return 0;
}

/* The first line says where the process started, which the supervisor keeps for the context. */
static int await_ready(struct cell *cell, struct error *err)
{
    SCOPED_JSON json_object *ready = next_line(cell, clock_now() + START_TIMEOUT, err);
    const char *failure = json_get_text(ready, "failure");
    const char *workdir = json_get_text(ready, "cwd");

    if (failure)
        return fail(err, ERROR_COMMAND_NOT_FOUND, "%.300s", failure);
    if (!workdir)
        return ready ? 0 : -1;
    free(cell->workdir);
    cell->workdir = text_copy_n(workdir, PATH_MAX);
    return report_start(cell, cell->workdir, err);
}

/* Fills in the request's context and the usual name of its language. */
static int choose_context(struct cell *cell, json_object *request, struct error *err)
{
    const char *language = json_get_text(request, "language");
    char id[CELL_CONTEXT_SIZE];

    if (language && json_get_text(request, "context"))
        return fail(err, ERROR_BAD_REQUEST, "give a context or a language, but not both");
    if (cell_language_read(language, cell->language, err) < 0)
        return -1;
    if (json_get_text(request, "context"))
        return 0;
    json_set_text(request, "language", cell->language);
    cell_language_default_context(cell->language, id);
    if (json_get(request, "code", json_type_string))
        json_set_text(request, "context", id);
    return 0;
}

/* A supervisor from before there were languages names none, and always starts Python. */
static int take_answer(struct cell *cell, bool language_is_known, struct error *err)
{
    json_object *answer = cell->attachment.answer;
    char language[CELL_LANGUAGE_SIZE];

    cell->context = json_get_text(answer, "context");
    cell->workdir = text_copy(json_get_text(answer, "workdir"));
    cell->number = spec_number(answer, "cell");
    cell->mid_line = json_get_flag(answer, "mid_line");
    if (cell_language_read(json_get_text(answer, "language"), language, err) < 0)
        return -1;
    if (language_is_known && strcmp(language, cell->language) != 0)
        return fail(err, ERROR_NOT_SUPPORTED,
                    "an older mayfly started this sandbox, so it runs only Python cells");
    memcpy(cell->language, language, sizeof(language));
    return json_get_flag(answer, "fresh") ? await_ready(cell, err) : 0;
}

int cell_open(struct cell *cell, const struct sandbox_client *client, json_object *request,
              struct interpreter_budget budget, struct error *err)
{
    SCOPED_JSON json_object *owned = request;
    const bool names_context = json_get_text(request, "context");
    struct error ignored;

    *cell = (struct cell){ATTACHMENT_NONE, .budget = budget};
    if (choose_context(cell, request, err) < 0)
        return -1;
    if (attachment_open(&cell->attachment, client, "cell", TAKE(owned), err) == 0) {
        if (take_answer(cell, !names_context, err) == 0)
            return 0;
        if (!names_context)
            (void)!report_start(cell, NULL, &ignored);
        cell_kill_process(cell);
    }
    if (err->code != ERROR_COMMAND_NOT_FOUND)
        return -1;
    return fail_within(err, "the image cannot run %s cells",
                       names_context ? "this context's" : cell->language);
}

void cell_close(struct cell *cell)
{
    attachment_close(&cell->attachment);
    buffer_free(&cell->received);
    free(cell->workdir);
    *cell = CELL_NONE;
}

json_object *cell_next(struct cell *cell, struct error *err)
{
    static const char *const types[] = {
        "stdout", "stderr", "result", "error", "number_of_executions", "end_of_execution", NULL};
    int64_t number;

    for (;;) {
        cell->budget.release_all(cell->budget.context);
        SCOPED_JSON json_object *message = next_line(cell, NO_DEADLINE, err);
        if (!message)
            return NULL;
        if (json_get_int(message, "cell", cell->number, cell->number, &number) &&
            text_list_has(types, json_get_text(message, "type"))) {
            json_object_object_del(message, "cell");
            return TAKE(message);
        }
    }
}

void cell_interrupt(struct cell *cell)
{
    attachment_signal(&cell->attachment, SIGINT);
}

void cell_kill_process(struct cell *cell)
{
    attachment_signal(&cell->attachment, SIGKILL);
}
