/* The service process.Process: commands and terminals. */
#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/rpc.h"

/* The supervisor keeps each running command's description, as text. Linux itself takes 128K in one
 * argument. */
#define COMMAND_SIZE_MAX (2 * MIB)
/* The most output in one message. */
#define OUTPUT_CHUNK_MAX (64 * KIB)

static json_object *done(int status)
{
    return status < 0 ? NULL : json_new_object();
}

static json_object *event(const char *kind, json_object *content)
{
    return json_wrap("event", json_wrap(kind, content));
}

static json_object *describe_end(json_object *exit)
{
    const int signal = (int)spec_number(exit, "signal");
    const int code = (int)spec_number(exit, "exit_code");
    const char *cause = json_get_flag(exit, "out_of_memory") ? " (out of memory)" : "";
    json_object *end = json_new_object();
    char status[80];

    if (signal)
        snprintf(status, sizeof(status), "signal: %s%s", sigdescr_np(signal) ?: "unknown", cause);
    else
        snprintf(status, sizeof(status), "exit status %d%s", code, cause);
    for (char *each = status; *each; each++)
        *each = (char)tolower((unsigned char)*each);
    json_set_int(end, "exitCode", signal ? -1 : code);
    json_set_flag(end, "exited", !signal);
    json_set_text(end, "status", status);
    if (signal || code)
        json_set_text(end, "error", status);
    return end;
}

static int send_end(struct rpc *rpc, json_object *exit, struct error *err)
{
    const char *limit = json_get_text(exit, "limit");

    if (limit && !strcmp(limit, "timeout"))
        return fail(err, ERROR_TIMED_OUT, "the command was killed when its time was up");
    /* Any other limit is the whole sandbox's. */
    if (limit || !(member_find(exit, "exit_code") || member_find(exit, "signal")))
        return fail_ended(err);
    return rpc_send(rpc, event("end", describe_end(exit)), err);
}

static int send_output(struct rpc *rpc, const char *stream, const struct frame *output,
                       struct error *err)
{
    for (size_t sent = 0; sent < output->size; sent += OUTPUT_CHUNK_MAX) {
        SCOPED_BUFFER struct buffer text = {0};

        base64_append(&text, output->data + sent, MIN(output->size - sent, OUTPUT_CHUNK_MAX));
        json_object *data = json_new_object();
        json_set_text(data, stream, text.data);
        if (rpc_send(rpc, event("data", data), err) < 0)
            return -1;
    }
    return 0;
}

/* Sends "exec" or "attach", and streams the command's events. Takes `request`. A gap in the output
 * is passed on as a line of text. */
static int follow(struct rpc *rpc, const char *op, json_object *request, struct error *err)
{
    SCOPED_ATTACHMENT struct attachment attachment = ATTACHMENT_NONE;
    struct frame frame;
    int news;

    if (attachment_open(&attachment, &rpc->client, op, request, err) < 0)
        return -1;
    const bool has_terminal = json_get_flag(attachment.answer, "terminal");
    json_object *pid = json_object_new_int64(spec_number(attachment.answer, "pid"));
    if (rpc_send(rpc, event("start", json_wrap("pid", pid)), err) < 0)
        return -1;
    while ((news = attachment_next(&attachment, &frame, rpc_wake(rpc), err)) != ATTACHMENT_ENDED) {
        const char *stream = has_terminal ? "pty" : news == ATTACHMENT_STDOUT ? "stdout" : "stderr";
        if (news < 0 || (news != ATTACHMENT_IDLE && send_output(rpc, stream, &frame, err) < 0) ||
            rpc_idle(rpc, event("keepalive", json_new_object()), err) < 0)
            return -1;
    }
    return send_end(rpc, attachment.exit, err);
}

/* Sets the request's "terminal", and returns 1, if the message has one. */
static int read_terminal(json_object *message, json_object *request, struct error *err)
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
    if (!terminal)
        return 0;
    json_object *size = json_new_object();
    json_set_int(size, "rows", rows);
    json_set_int(size, "columns", columns);
    json_set(request, "terminal", size);
    return 1;
}

static int read_argv(json_object *config, json_object *request, struct error *err)
{
    json_object *argv = json_new_array();
    json_object *arguments;
    const char *word;

    json_set(request, "command", argv);
    if (member_text(config, "cmd", &word, err) < 0 ||
        member_of_type(config, "args", json_type_array, &arguments, err) < 0)
        return -1;
    for (size_t i = 0; word; word = json_text(json_object_array_get_idx(arguments, i++))) {
        json_append_text(argv, word);
        if (i == json_length(arguments))
            return 0;
    }
    return fail(err, ERROR_BAD_REQUEST, "'process' needs 'cmd', and 'args' of strings with no NUL");
}

static int read_command(const struct rpc *rpc, json_object *request, struct error *err)
{
    const int has_terminal = read_terminal(rpc->request, request, err);
    json_object *variables;
    json_object *config;
    const char *workdir;
    const char *tag;
    bool has_input;

    if (has_terminal < 0 || member_text(rpc->request, "tag", &tag, err) < 0 ||
        member_flag(rpc->request, "stdin", &has_input, err) < 0 ||
        member_of_type(rpc->request, "process", json_type_object, &config, err) < 0 ||
        member_text(config, "cwd", &workdir, err) < 0 || read_argv(config, request, err) < 0 ||
        !(variables = member_variables(config, "envs", err)))
        return -1;
    json_set(request, "env", variables);
    const char *note = json_format(config, false, NULL);
    if (strlen(note) > COMMAND_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "the command and its variables are over the limit of 2M");
    json_set_text(request, "note", note);
    json_set_text(request, "tag", tag);
    json_set_text(request, "workdir", workdir);
    json_set_text(request, "user", rpc->user);
    json_set_flag(request, "login", true);
    /* Clients that predate the `stdin` field expect stdin to be open. */
    json_set_flag(request, "input",
                  has_input || has_terminal || !member_find(rpc->request, "stdin"));
    if (rpc->timeout)
        json_set_int(request, "timeout", rpc->timeout);
    return 0;
}

static json_object *start(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();

    if (read_command(rpc, request, err) < 0)
        return NULL;
    return done(follow(rpc, "exec", TAKE(request), err));
}

/* Returns a request that has the message's process as its TARGET. */
static json_object *read_target(json_object *message, struct error *err)
{
    json_object *selector;
    const char *tag;
    int64_t pid;

    if (member_of_type(message, "process", json_type_object, &selector, err) < 0 ||
        member_number(selector, "pid", UINT32_MAX, &pid, err) < 0 ||
        member_text(selector, "tag", &tag, err) < 0)
        return NULL;
    if (!pid && !tag) {
        error_set(err, ERROR_BAD_REQUEST, "'process' needs a 'pid' or a 'tag'");
        return NULL;
    }
    json_object *target = json_new_object();
    if (pid)
        json_set_int(target, "pid", pid);
    else
        json_set_text(target, "tag", tag);
    return target;
}

static json_object *reconnect(struct rpc *rpc, struct error *err)
{
    json_object *target = read_target(rpc->request, err);

    return target ? done(follow(rpc, "attach", target, err)) : NULL;
}

/* The note stays text, which takes far less memory than JSON values. */
static json_object *describe_process(json_object *command)
{
    const char *note = json_get_text(command, "note");
    const char *tag = json_get_text(command, "tag");
    json_object *config = json_new_object();
    json_object *about = json_new_object();

    if (note)
        json_object_set_serializer(config, json_object_userdata_to_json_string, text_copy(note),
                                   json_object_free_userdata);
    json_set_int(about, "pid", spec_number(command, "pid"));
    json_set(about, "config", config);
    if (tag)
        json_set_text(about, "tag", tag);
    return about;
}

static json_object *list(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *answer = client_call(&rpc->client, "commands", NULL, err);
    json_object *commands = json_get(answer, "commands", json_type_array);

    if (!answer)
        return NULL;
    json_object *processes = json_new_array();
    for (size_t i = 0; i < MIN(json_length(commands), CONTROL_COMMANDS_MAX); i++)
        json_append(processes, describe_process(json_object_array_get_idx(commands, i)));
    return json_wrap("processes", processes);
}

static int pass_input(const struct rpc *rpc, json_object *target, json_object *message,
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
    return client_send_input(&rpc->client, json_copy(target), bytes.data, bytes.size, false, err);
}

static json_object *send_input(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *target = read_target(rpc->request, err);

    return target ? done(pass_input(rpc, target, rpc->request, err)) : NULL;
}

static json_object *stream_input(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *target = read_target(member_find(rpc->request, "start"), err);
    int found;

    if (!target || client_send_input(&rpc->client, json_copy(target), "", 0, false, err) < 0)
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
    json_object *target = read_target(rpc->request, err);

    return target ? done(client_send_input(&rpc->client, target, "", 0, true, err)) : NULL;
}

static json_object *send_signal(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *request = read_target(rpc->request, err);
    const char *name = json_get_text(rpc->request, "signal");
    int64_t number = 0;

    if (!request)
        return NULL;
    if (name)
        number = !strcmp(name, "SIGNAL_SIGKILL")   ? SIGKILL
                 : !strcmp(name, "SIGNAL_SIGTERM") ? SIGTERM
                                                   : 0;
    if (!number && !json_get_int(rpc->request, "signal", 1, NSIG - 1, &number))
        return done(fail(err, ERROR_BAD_REQUEST,
                         "'signal' must be SIGNAL_SIGTERM, SIGNAL_SIGKILL or a signal's number"));
    json_set_int(request, "signal", number);
    return done(client_do(&rpc->client, "signal", TAKE(request), err));
}

static json_object *update(struct rpc *rpc, struct error *err)
{
    SCOPED_JSON json_object *request = read_target(rpc->request, err);
    const int has_terminal = request ? read_terminal(rpc->request, request, err) : -1;

    if (has_terminal < 0)
        return NULL;
    return done(has_terminal ? client_do(&rpc->client, "resize", TAKE(request), err)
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

    call->urgent = !strcmp(call->parameters[0], "SendSignal");
    return rpc_serve(call, methods, err);
}
