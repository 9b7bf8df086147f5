#include "vmm/server/api/e2b/interpreter_process.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/supervisor/warm_up.h"

#define START_TIME (120 * SECOND)
/* A buffer that has grown past this is not used again. */
#define ROOM_KEPT_MAX (1 * MIB)

static struct session_target target_of(const struct kernel *kernel)
{
    return (struct session_target){.number = kernel->process};
}

static int explain_death(struct kernel *kernel, struct error *err)
{
    const struct session_report report = session_listener_report(kernel->listener);

    return fail(err, "kernel_died", "Python %s %d%s, and its variables are lost%s%s",
                report.signal ? "was killed by signal" : "exited with status",
                report.signal ? report.signal : report.exit_code,
                report.out_of_memory ? " for lack of memory" : "", *kernel->complaint ? ": " : "",
                kernel->complaint);
}

static int drop_taken(struct kernel *kernel, struct error *err)
{
    struct buffer *received = &kernel->received;
    const size_t left = received->size - kernel->taken;
    struct buffer rest = {0};

    if (received->capacity <= ROOM_KEPT_MAX) {
        memmove(received->data, received->data + kernel->taken, left);
        received->size = left;
    } else {
        if (buffer_append(&rest, received->data + kernel->taken, left, err) < 0)
            return -1;
        buffer_free(received);
        *received = rest;
    }
    kernel->taken = 0;
    return 0;
}

static int receive(struct kernel *kernel, struct exchange *x, int64_t deadline, struct error *err)
{
    struct buffer *received = &kernel->received;

    if (kernel->taken > 0 && drop_taken(kernel, err) < 0)
        return -1;
    const size_t before = received->size;
    if (before > KERNEL_LINE_MAX)
        return fail(err, "too_large", "a cell's result is over the limit of 64M");
    const int news =
        session_listener_next(kernel->listener, received, exchange_gone(x), deadline, err);
    if (news == NEWS_STDOUT)
        return exchange_hold(x, received->size - before, err);
    if (news == NEWS_STDERR) {
        const size_t kept = MIN(received->size - before, sizeof(kernel->complaint) - 1);
        snprintf(kernel->complaint, sizeof(kernel->complaint), "%s",
                 received->data + received->size - kept);
        received->size = before;
    }
    if (news == NEWS_NONE)
        return fail(err, "kernel_died", "Python did not start in time");
    return news == NEWS_ENDED ? explain_death(kernel, err) : MIN(news, 0);
}

static json_object *next_line(struct kernel *kernel, struct exchange *x, int64_t deadline,
                              struct error *err)
{
    const struct buffer *received = &kernel->received;
    const char *end = NULL;
    json_object *message = NULL;

    while (!end) {
        const size_t from = kernel->taken + kernel->scanned;
        end = from < received->size ? memchr(received->data + from, '\n', received->size - from)
                                    : NULL;
        kernel->scanned = end ? 0 : received->size - kernel->taken;
        if (!end && receive(kernel, x, deadline, err) < 0)
            return NULL;
    }
    char *start = received->data + kernel->taken;
    const struct buffer line = {.data = start, .size = (size_t)(end - start)};
    kernel->taken += line.size + 1;
    const bool is_partial = kernel->mid_line;
    kernel->mid_line = false;
    if (exchange_parse_json(x, &line, &message, err) < 0 && !strcmp(err->code, "overloaded"))
        return NULL;
    if (json_get_text(message, "type"))
        return message;
    json_release(&message);
    if (is_partial)
        return json_new_object();
    error_set(err, "kernel_died", "Python sent a message that cannot be read, and was stopped");
    return NULL;
}

static int spawn(struct kernel *kernel, const char *workdir, struct error *err)
{
    SCOPED_BUFFER struct buffer source = {0};

    if (kernel_variable(&source, err) < 0)
        return -1;
    const char *const env[] = {source.data, NULL};
    const struct session_command command = {kernel_argv, env, workdir, .has_input = true,
                                            .private_input = true};
    kernel->listener = session_spawn(kernel->session, &command, err);
    if (!kernel->listener)
        return strcmp(err->code, "session_ended") ? fail_within(err, "cannot start the interpreter")
                                                  : -1;
    kernel->process = session_listener_report(kernel->listener).number;
    return 0;
}

int kernel_start(struct kernel *kernel, struct session *session, const char *workdir,
                 struct exchange *x, struct error *err)
{
    *kernel = (struct kernel){.session = session};
    SCOPED_JSON json_object *ready = spawn(kernel, workdir, err) < 0
                                         ? NULL
                                         : next_line(kernel, x, clock_now() + START_TIME, err);
    const char *where = json_get_text(ready, "cwd");

    kernel->workdir = where ? strndup(where, PATH_MAX) : NULL;
    if (!ready)
        kernel_stop(kernel);
    return ready ? 0 : -1;
}

bool kernel_adopt(struct kernel *kernel, struct session *session, uint32_t process)
{
    struct error ignored;

    *kernel = (struct kernel){.session = session, .process = process, .mid_line = true};
    kernel->listener = session_listen(session, target_of(kernel), &ignored);
    return kernel->listener;
}

static void send_signal(struct kernel *kernel, int signal)
{
    struct error ignored;

    if (kernel->listener)
        (void)!session_signal(kernel->session, target_of(kernel), signal, &ignored);
}

void kernel_interrupt(struct kernel *kernel)
{
    send_signal(kernel, SIGINT);
}

void kernel_rest(struct kernel *kernel)
{
    struct buffer *received = &kernel->received;

    if (received->size > kernel->taken)
        kernel->mid_line = received->data[received->size - 1] != '\n';
    buffer_free(received);
    kernel->taken = kernel->scanned = 0;
}

void kernel_stop(struct kernel *kernel)
{
    send_signal(kernel, SIGKILL);
    session_listener_close(&kernel->listener);
    buffer_free(&kernel->received);
    free(kernel->workdir);
    *kernel = (struct kernel){0};
}

int kernel_submit(struct kernel *kernel, const char *identity, json_object *code,
                  json_object *variables, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_BUFFER struct buffer line = {0};
    json_object *shared = session_variables(kernel->session, err);

    if (!shared)
        return -1;
    kernel->cell = MAX(calendar_now(), kernel->cell + 1);
    json_set_int(request, "cell", kernel->cell);
    json_set_text(request, "session", identity);
    json_set(request, "session_env", shared);
    json_set(request, "code", json_object_get(code));
    json_set(request, "env", json_object_get(variables));
    if (buffer_printf(&line, err, "%s\n", json_format(request, false, NULL)) < 0)
        return -1;
    if (session_send_input(kernel->session, target_of(kernel), line.data, line.size, err) == 0)
        return 0;
    /* If it has ended, kernel_next() says how. */
    return strcmp(err->code, "not_found") ? -1 : 0;
}

json_object *kernel_next(struct kernel *kernel, struct exchange *x, struct error *err)
{
    static const char *const types[] = {
        "stdout", "stderr", "result", "error", "number_of_executions", "end_of_execution"};
    int64_t cell;

    for (;;) {
        exchange_return_held(exchange_take_held(x));
        SCOPED_JSON json_object *message = next_line(kernel, x, NO_DEADLINE, err);
        if (!message)
            return NULL;
        if (!json_get_int(message, "cell", kernel->cell, kernel->cell, &cell))
            continue;
        json_object_object_del(message, "cell");
        for (size_t i = 0; i < ARRAY_LEN(types); i++) {
            if (!strcmp(types[i], json_get_text(message, "type")))
                return TAKE(message);
        }
    }
}
