/* The code interpreter's routes. */
#include <string.h>

#include "vmm/protocol/guest_text.h"
#include "vmm/server/api/e2b/access.h"
#include "vmm/server/api/e2b/interpreter.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"

#define CELL_SIZE_MAX (16 * MIB)

static json_object *read_body(struct exchange *x, struct error *err)
{
    const char *language;

    exchange_limit_body(x, CELL_SIZE_MAX);
    SCOPED_JSON json_object *body = exchange_read_json(x, err);
    if (!body || member_text(body, "language", &language, err) < 0)
        return NULL;
    if (language && strcasecmp(language, "python") != 0) {
        error_set(err, ERROR_NOT_SUPPORTED,
                  "mayfly's interpreter runs Python, not '%.40s': run that as a command", language);
        return NULL;
    }
    return TAKE(body);
}

static int send_line(struct exchange *x, json_object *message, struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};

    if (buffer_printf(&line, err, "%s\n", json_format(message, false, NULL)) < 0)
        return -1;
    return exchange_write(x, line.data, line.size, err);
}

/* Reports `err` to the client as the cell's error. If the server is overloaded, the cell is only
 * interrupted. Otherwise the Python process is killed, and the next cell gets a new one. */
static int report_failure(struct exchange *x, struct context *context, struct error *err)
{
    SCOPED_JSON json_object *error = json_new_object();
    SCOPED_JSON json_object *end = json_new_object();

    if (err->code == ERROR_SESSION_ENDED)
        return -1;
    const bool overloaded = err->code == ERROR_OVERLOADED;
    if (overloaded)
        interpreter_process_interrupt(&context->python);
    else
        context_reset(context, context->python.session);
    json_set_text(error, "type", "error");
    json_set_text(error, "name", overloaded ? "ServerOverloaded" : "InterpreterDied");
    json_set(error, "value", json_new_valid_text(err->message, strlen(err->message)));
    json_set_text(error, "traceback", "");
    json_set_text(end, "type", "end_of_execution");
    return send_line(x, error, err) < 0 ? -1 : send_line(x, end, err);
}

/* Streams the cell's messages. If the client leaves, as it does on its timeout, the cell is
 * interrupted. */
static int follow_cell(struct exchange *x, struct context *context, struct error *err)
{
    struct interpreter_process *python = &context->python;

    for (;;) {
        SCOPED_JSON json_object *message = interpreter_process_next(python, x, err);
        if (!message && err->code != ERROR_INTERRUPTED)
            return report_failure(x, context, err);
        if (message && !strcmp(json_get_text(message, "type"), "end_of_execution"))
            return send_line(x, message, err);
        if (!message || send_line(x, message, err) < 0) {
            interpreter_process_interrupt(python);
            return -1;
        }
    }
}

int contexts_execute(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = access_by_token(call, INTERPRETER_PORT, err);
    SCOPED_JSON json_object *body = sandbox ? read_body(call->x, err) : NULL;
    const int gone = exchange_gone(call->x);
    json_object *code = json_get(body, "code", json_type_string);
    json_object *variables;
    const char *id;

    if (!body || member_text(body, "context_id", &id, err) < 0 ||
        member_map(body, "env_vars", &variables, err) < 0)
        return -1;
    if (!code)
        return fail(err, ERROR_BAD_REQUEST, "'code' must be a string");
    SCOPED_CONTEXT struct context *context =
        interpreter_take(sandbox->interpreter, id ? id : DEFAULT_CONTEXT, NULL, gone, err);
    if (!context || context_start(context, sandbox->session, call->x, err) < 0 ||
        session_record_code(sandbox->session, context->python.process, json_object_get_string(code),
                            (size_t)json_object_get_string_len(code), err) < 0)
        return -1;
    exchange_stream(call->x, 200, "application/x-ndjson", EXCHANGE_SIZE_UNKNOWN);
    if (interpreter_process_submit(&context->python, sandbox->id, code, variables, err) < 0)
        return report_failure(call->x, context, err);
    json_release(&body);
    return follow_cell(call->x, context, err);
}

int contexts_create(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = access_by_token(call, INTERPRETER_PORT, err);
    SCOPED_JSON json_object *body = sandbox ? read_body(call->x, err) : NULL;
    const char *workdir;

    if (!body || member_text(body, "cwd", &workdir, err) < 0)
        return -1;
    SCOPED_CONTEXT struct context *context = interpreter_add(sandbox->interpreter, workdir, err);
    if (!context)
        return -1;
    if (context_start(context, sandbox->session, call->x, err) < 0) {
        context_remove(context, sandbox->session);
        return -1;
    }
    exchange_reply_json(call->x, 200, context_describe(context));
    return 0;
}

int contexts_list(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = access_by_token(call, INTERPRETER_PORT, err);

    if (!sandbox)
        return -1;
    exchange_reply_json(call->x, 200, interpreter_list(sandbox->interpreter));
    return 0;
}

static int end_interpreter(struct http_call *call, bool remove_context, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = access_by_token(call, INTERPRETER_PORT, err);
    SCOPED_CONTEXT struct context *context =
        sandbox ? interpreter_take(sandbox->interpreter, call->parameters[0], sandbox->session,
                                   exchange_gone(call->x), err)
                : NULL;

    if (!context)
        return -1;
    if (remove_context)
        context_remove(context, sandbox->session);
    else
        context_reset(context, sandbox->session);
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int contexts_restart(struct http_call *call, struct error *err)
{
    return end_interpreter(call, false, err);
}

int contexts_remove(struct http_call *call, struct error *err)
{
    return end_interpreter(call, true, err);
}
