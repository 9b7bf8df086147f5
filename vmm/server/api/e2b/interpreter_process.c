#include "vmm/server/api/e2b/interpreter_process.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/supervisor/warm_up.h"

#define START_TIMEOUT (120 * SECOND)
/* A buffer that has grown past this is not used again. */
#define BUFFER_KEPT_MAX (1 * MIB)

static struct session_target target_of(const struct interpreter_process *python)
{
    return (struct session_target){.number = python->process};
}

static int explain_death(struct interpreter_process *python, struct error *err)
{
    const struct session_report report = session_listener_report(python->listener);

    return fail(err, ERROR_KERNEL_DIED, "Python %s %d%s, and its variables are lost%s%s",
                report.signal ? "was killed by signal" : "exited with status",
                report.signal ? report.signal : report.exit_code,
                report.out_of_memory ? " for lack of memory" : "", *python->stderr_tail ? ": " : "",
                python->stderr_tail);
}

static int drop_taken(struct interpreter_process *python, struct error *err)
{
    struct buffer *received = &python->received;
    const size_t left = received->size - python->taken;
    struct buffer rest = {0};

    if (received->capacity <= BUFFER_KEPT_MAX) {
        memmove(received->data, received->data + python->taken, left);
        received->size = left;
    } else {
        if (buffer_append(&rest, received->data + python->taken, left, err) < 0)
            return -1;
        buffer_free(received);
        *received = rest;
    }
    python->taken = 0;
    return 0;
}

static int receive(struct interpreter_process *python, struct exchange *x, int64_t deadline,
                   struct error *err)
{
    struct buffer *received = &python->received;

    if (python->taken > 0 && drop_taken(python, err) < 0)
        return -1;
    const size_t before = received->size;
    if (before > INTERPRETER_LINE_MAX)
        return fail(err, ERROR_TOO_LARGE, "a cell's result is over the limit of 64M");
    const int news =
        session_listener_next(python->listener, received, exchange_gone(x), deadline, err);
    if (news == NEWS_STDOUT)
        return exchange_hold(x, received->size - before, err);
    if (news == NEWS_STDERR) {
        const size_t kept = MIN(received->size - before, sizeof(python->stderr_tail) - 1);
        snprintf(python->stderr_tail, sizeof(python->stderr_tail), "%s",
                 received->data + received->size - kept);
        received->size = before;
    }
    if (news == NEWS_NONE)
        return fail(err, ERROR_KERNEL_DIED, "Python did not start in time");
    return news == NEWS_ENDED ? explain_death(python, err) : MIN(news, 0);
}

static json_object *next_line(struct interpreter_process *python, struct exchange *x,
                              int64_t deadline, struct error *err)
{
    const struct buffer *received = &python->received;
    const char *end = NULL;
    json_object *message = NULL;

    while (!end) {
        const size_t from = python->taken + python->scanned;
        end = from < received->size ? memchr(received->data + from, '\n', received->size - from)
                                    : NULL;
        python->scanned = end ? 0 : received->size - python->taken;
        if (!end && receive(python, x, deadline, err) < 0)
            return NULL;
    }
    char *start = received->data + python->taken;
    const struct buffer line = {.data = start, .size = (size_t)(end - start)};
    python->taken += line.size + 1;
    const bool is_partial = python->mid_line;
    python->mid_line = false;
    if (exchange_parse_json(x, &line, &message, err) < 0 && err->code == ERROR_OVERLOADED)
        return NULL;
    if (json_get_text(message, "type"))
        return message;
    json_release(&message);
    if (is_partial)
        return json_new_object();
    error_set(err, ERROR_KERNEL_DIED, "Python sent a message that cannot be read, and was stopped");
    return NULL;
}

static int spawn(struct interpreter_process *python, const char *workdir, struct error *err)
{
    SCOPED_BUFFER struct buffer source = {0};

    if (interpreter_source_variable(&source, err) < 0)
        return -1;
    const char *const env[] = {source.data, NULL};
    const struct session_command command = {interpreter_argv, env, workdir, .has_input = true,
                                            .private_input = true};
    python->listener = session_spawn(python->session, &command, err);
    if (!python->listener)
        return err->code != ERROR_SESSION_ENDED ? fail_within(err, "cannot start the interpreter")
                                                : -1;
    python->process = session_listener_report(python->listener).number;
    return 0;
}

int interpreter_process_start(struct interpreter_process *python, struct session *session,
                              const char *workdir, struct exchange *x, struct error *err)
{
    *python = (struct interpreter_process){.session = session};
    SCOPED_JSON json_object *ready = spawn(python, workdir, err) < 0
                                         ? NULL
                                         : next_line(python, x, clock_now() + START_TIMEOUT, err);
    const char *where = json_get_text(ready, "cwd");

    python->workdir = where ? strndup(where, PATH_MAX) : NULL;
    if (!ready)
        interpreter_process_stop(python);
    return ready ? 0 : -1;
}

bool interpreter_process_adopt(struct interpreter_process *python, struct session *session,
                               uint32_t process)
{
    struct error ignored;

    *python =
        (struct interpreter_process){.session = session, .process = process, .mid_line = true};
    python->listener = session_listen(session, target_of(python), &ignored);
    return python->listener;
}

static void send_signal(struct interpreter_process *python, int signal)
{
    struct error ignored;

    if (python->listener)
        (void)!session_signal(python->session, target_of(python), signal, &ignored);
}

void interpreter_process_interrupt(struct interpreter_process *python)
{
    send_signal(python, SIGINT);
}

void interpreter_process_drop_output(struct interpreter_process *python)
{
    struct buffer *received = &python->received;

    if (received->size > python->taken)
        python->mid_line = received->data[received->size - 1] != '\n';
    buffer_free(received);
    python->taken = python->scanned = 0;
}

void interpreter_process_stop(struct interpreter_process *python)
{
    send_signal(python, SIGKILL);
    session_listener_close(&python->listener);
    buffer_free(&python->received);
    free(python->workdir);
    *python = (struct interpreter_process){0};
}

int interpreter_process_submit(struct interpreter_process *python, const char *identity,
                               json_object *code, json_object *variables, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_BUFFER struct buffer line = {0};
    json_object *shared = session_variables(python->session, err);

    if (!shared)
        return -1;
    python->cell = MAX(calendar_now(), python->cell + 1);
    json_set_int(request, "cell", python->cell);
    json_set_text(request, "session", identity);
    json_set(request, "session_env", shared);
    json_set(request, "code", json_object_get(code));
    json_set(request, "env", json_object_get(variables));
    if (buffer_printf(&line, err, "%s\n", json_format(request, false, NULL)) < 0)
        return -1;
    if (session_send_input(python->session, target_of(python), line.data, line.size, err) == 0)
        return 0;
    /* If it has ended, interpreter_process_next() says how. */
    return err->code != ERROR_NOT_FOUND ? -1 : 0;
}

json_object *interpreter_process_next(struct interpreter_process *python, struct exchange *x,
                                      struct error *err)
{
    static const char *const types[] = {
        "stdout", "stderr", "result", "error", "number_of_executions", "end_of_execution"};
    int64_t cell;

    for (;;) {
        exchange_return_held(exchange_take_held(x));
        SCOPED_JSON json_object *message = next_line(python, x, NO_DEADLINE, err);
        if (!message)
            return NULL;
        if (!json_get_int(message, "cell", python->cell, python->cell, &cell))
            continue;
        json_object_object_del(message, "cell");
        for (size_t i = 0; i < ARRAY_LEN(types); i++) {
            if (!strcmp(types[i], json_get_text(message, "type")))
                return TAKE(message);
        }
    }
}
