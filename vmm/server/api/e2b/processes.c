/* The service process.Process: commands and terminals. */
#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/json_list.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/rpc.h"
#include "vmm/supervisor/session_process.h"

/* The host keeps each running command's description, as text. Linux itself takes 128K in one
 * argument. */
#define COMMAND_SIZE_MAX (2 * MIB)

static json_object *done(int status)
{
    return status < 0 ? NULL : json_new_object();
}

static json_object *event(const char *kind, json_object *content)
{
    return json_wrap("event", json_wrap(kind, content));
}

static json_object *describe_end(const struct session_report *report)
{
    json_object *end = json_new_object();
    char status[80];

    if (report->signal)
        snprintf(status, sizeof(status), "signal: %s%s", sigdescr_np(report->signal) ?: "unknown",
                 report->out_of_memory ? " (out of memory)" : "");
    else
        snprintf(status, sizeof(status), "exit status %d%s", report->exit_code,
                 report->out_of_memory ? " (out of memory)" : "");
    for (char *each = status; *each; each++)
        *each = (char)tolower((unsigned char)*each);
    json_set_int(end, "exitCode", report->signal ? -1 : report->exit_code);
    json_set_flag(end, "exited", !report->signal);
    json_set_text(end, "status", status);
    if (report->signal || report->exit_code)
        json_set_text(end, "error", status);
    return end;
}

static int send_output(struct rpc *rpc, const char *stream, const struct buffer *output,
                       struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (base64_append(&text, output->data, output->size, err) < 0)
        return -1;
    json_object *data = json_new_object();
    json_set_text(data, stream, text.data);
    return rpc_send(rpc, event("data", data), err);
}

static int follow(struct rpc *rpc, struct session_listener *listener, struct error *err)
{
    struct session_report report = session_listener_report(listener);
    SCOPED_BUFFER struct buffer output = {0};
    int news = NEWS_NONE;

    if (rpc_send(rpc, event("start", json_wrap("pid", json_object_new_int64(report.pid))), err) < 0)
        return -1;
    while (news != NEWS_ENDED) {
        output.size = 0;
        news = session_listener_next(listener, &output, exchange_gone(rpc->x), rpc_wake(rpc), err);
        const char *stream = report.terminal ? "pty" : news == NEWS_STDOUT ? "stdout" : "stderr";
        if (news < 0 || (output.size > 0 && send_output(rpc, stream, &output, err) < 0) ||
            (news != NEWS_ENDED && rpc_idle(rpc, event("keepalive", json_new_object()), err) < 0))
            return -1;
    }
    report = session_listener_report(listener);
    if (report.timed_out)
        return fail(err, ERROR_TIMED_OUT, "the command was killed when its time was up");
    return rpc_send(rpc, event("end", describe_end(&report)), err);
}

/* Returns 1 if the message has a size. */
static int read_size(json_object *message, struct terminal_size *size, struct error *err)
{
    json_object *terminal;
    json_object *given;
    int64_t rows;
    int64_t columns;

    if (member_of_type(message, "pty", json_type_object, &terminal, err) < 0 ||
        member_of_type(terminal, "size", json_type_object, &given, err) < 0 ||
        member_number(given, "rows", UINT16_MAX, &rows, err) < 0 ||
        member_number(given, "cols", UINT16_MAX, &columns, err) < 0)
        return -1;
    *size = (struct terminal_size){(uint16_t)rows, (uint16_t)columns};
    return terminal != NULL;
}

static const char **read_argv(json_object *config, struct error *err)
{
    const char *program;
    json_object *arguments;

    if (member_text(config, "cmd", &program, err) < 0 ||
        member_of_type(config, "args", json_type_array, &arguments, err) < 0)
        return NULL;
    const char **argv = program ? json_text_list(arguments, 1) : NULL;
    if (!argv) {
        error_set(err, ERROR_BAD_REQUEST,
                  "'process' needs 'cmd', and 'args' of strings with no NUL");
        return NULL;
    }
    memmove(argv + 1, argv, (arguments ? json_object_array_length(arguments) : 0) * sizeof(*argv));
    argv[0] = program;
    return argv;
}

static struct session_listener *spawn(struct rpc *rpc, struct error *err)
{
    struct session_command command = {.user = rpc->user, .timeout = rpc->timeout};
    struct terminal_size size;
    json_object *config;
    const int has_terminal = read_size(rpc->request, &size, err);

    if (has_terminal < 0 || member_text(rpc->request, "tag", &command.tag, err) < 0 ||
        member_flag(rpc->request, "stdin", &command.has_input, err) < 0 ||
        member_of_type(rpc->request, "process", json_type_object, &config, err) < 0 ||
        member_text(config, "cwd", &command.workdir, err) < 0)
        return NULL;
    SCOPED_FREE const char **argv = read_argv(config, err);
    SCOPED_JSON json_object *variables = argv ? member_variables(config, "envs", err) : NULL;
    if (!variables)
        return NULL;
    SCOPED_FREE const char **env = json_text_list(variables, 0);
    command.note = json_format(config, false, NULL);
    if (!env || strlen(command.note) > COMMAND_SIZE_MAX) {
        error_set(err, ERROR_TOO_LARGE, "the command and its variables are over the limit of 2M");
        return NULL;
    }
    command.argv = argv;
    command.env = env;
    command.terminal = has_terminal ? &size : NULL;
    /* Clients that predate the `stdin` field expect stdin to be open. */
    command.has_input |= has_terminal || !member_find(rpc->request, "stdin");
    return session_spawn(rpc->sandbox->session, &command, err);
}

static json_object *start(struct rpc *rpc, struct error *err)
{
    SCOPED_LISTENER struct session_listener *listener = spawn(rpc, err);

    return listener ? done(follow(rpc, listener, err)) : NULL;
}

static int read_target(json_object *message, struct session_target *target, struct error *err)
{
    json_object *selector;
    int64_t pid;

    *target = (struct session_target){0};
    if (member_of_type(message, "process", json_type_object, &selector, err) < 0 ||
        member_number(selector, "pid", UINT32_MAX, &pid, err) < 0 ||
        member_text(selector, "tag", &target->tag, err) < 0)
        return -1;
    target->pid = (uint32_t)pid;
    return pid || target->tag ? 0
                              : fail(err, ERROR_BAD_REQUEST, "'process' needs a 'pid' or a 'tag'");
}

static json_object *reconnect(struct rpc *rpc, struct error *err)
{
    struct session_target target;

    if (read_target(rpc->request, &target, err) < 0)
        return NULL;
    SCOPED_LISTENER struct session_listener *listener =
        session_listen(rpc->sandbox->session, target, err);
    return listener ? done(follow(rpc, listener, err)) : NULL;
}

static json_object *list(struct rpc *rpc, struct error *err)
{
    json_object *processes = session_process_list(rpc->sandbox->session, err);

    return processes ? json_wrap("processes", processes) : NULL;
}

static int pass_input(struct rpc *rpc, struct session_target target, json_object *message,
                      struct error *err)
{
    SCOPED_BUFFER struct buffer bytes = {0};
    json_object *input;
    const char *text;

    if (member_of_type(message, "input", json_type_object, &input, err) < 0 ||
        member_text(input, member_find(input, "pty") ? "pty" : "stdin", &text, err) < 0)
        return -1;
    if (!text)
        return fail(err, ERROR_BAD_REQUEST, "'input' needs 'stdin' or 'pty'");
    if (base64_decode(&bytes, text, strlen(text), err) < 0)
        return -1;
    return session_send_input(rpc->sandbox->session, target, bytes.data, bytes.size, err);
}

static json_object *send_input(struct rpc *rpc, struct error *err)
{
    struct session_target target;

    if (read_target(rpc->request, &target, err) < 0)
        return NULL;
    return done(pass_input(rpc, target, rpc->request, err));
}

static json_object *stream_input(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *first = TAKE(rpc->request);
    struct session_target target;
    int found;

    if (read_target(member_find(first, "start"), &target, err) < 0 ||
        session_send_input(rpc->sandbox->session, target, "", 0, err) < 0)
        return NULL;
    while ((found = rpc_receive(rpc, err)) > 0) {
        json_object *data = member_find(rpc->request, "data");
        if (!member_find(rpc->request, "keepalive") && pass_input(rpc, target, data, err) < 0)
            return NULL;
    }
    return done(found < 0 ? -1 : rpc_send(rpc, json_new_object(), err));
}

static json_object *close_input(struct rpc *rpc, struct error *err)
{
    struct session_target target;

    if (read_target(rpc->request, &target, err) < 0)
        return NULL;
    return done(session_close_input(rpc->sandbox->session, target, err));
}

static json_object *send_signal(struct rpc *rpc, struct error *err)
{
    const char *name = json_get_text(rpc->request, "signal");
    struct session_target target;
    int64_t number = 0;

    if (read_target(rpc->request, &target, err) < 0)
        return NULL;
    if (name)
        number = !strcmp(name, "SIGNAL_SIGKILL")   ? SIGKILL
                 : !strcmp(name, "SIGNAL_SIGTERM") ? SIGTERM
                                                   : 0;
    if (!number && !json_get_int(rpc->request, "signal", 1, NSIG - 1, &number))
        return done(fail(err, ERROR_BAD_REQUEST,
                         "'signal' must be SIGNAL_SIGTERM, SIGNAL_SIGKILL or a signal's number"));
    return done(session_signal(rpc->sandbox->session, target, (int)number, err));
}

static json_object *update(struct rpc *rpc, struct error *err)
{
    struct session_target target;
    struct terminal_size size;
    const int has_size = read_size(rpc->request, &size, err);

    if (has_size < 0 || read_target(rpc->request, &target, err) < 0)
        return NULL;
    return done(has_size ? session_resize(rpc->sandbox->session, target, size, err)
                         : fail(err, ERROR_BAD_REQUEST, "'pty' is missing"));
}

int processes_serve(struct http_call *call, struct error *err)
{
    static const struct rpc_method methods[] = {
        {"Start", start, true},
        {"Connect", reconnect, true},
        {"StreamInput", stream_input, true},
        {"List", list, false},
        {"SendInput", send_input, false},
        {"CloseStdin", close_input, false},
        {"SendSignal", send_signal, false},
        {"Update", update, false},
        {0},
    };

    return rpc_serve(call, methods, err);
}
