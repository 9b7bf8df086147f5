/* The code interpreter's routes. */
#include <string.h>

#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/interpreter.h"
#include "vmm/server/api/e2b/access.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"

#define CELL_SIZE_MAX (16 * MIB)

static int hold(void *x, size_t size, struct error *err)
{
    return exchange_hold(x, size, err);
}

static int parse(void *x, const struct buffer *text, json_object **value, struct error *err)
{
    return exchange_parse_json(x, text, value, err);
}

static void release_all(void *x)
{
    exchange_return_held(exchange_take_held(x));
}

/* Takes `request`. The cell's messages count among the requests that the server holds. */
static int open_cell(struct cell *cell, const struct session *session, struct exchange *x,
                     json_object *request, struct error *err)
{
    return cell_open(cell, ACCESS_CLIENT(session, x), request,
                     (struct interpreter_budget){hold, parse, release_all, x}, err);
}

/* Opens the session, and then reads the request. */
static json_object *read_body(struct http_call *call, struct session *session, struct error *err)
{
    struct exchange *x = call->x;

    if (access_by_token(call, INTERPRETER_PORT, session, err) < 0)
        return NULL;
    exchange_limit_body(x, CELL_SIZE_MAX);
    return exchange_read_json(x, err);
}

static int send_line(struct exchange *x, json_object *message, struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};

    buffer_printf(&line, "%s\n", json_format(message, false, NULL));
    return exchange_write(x, line.data, line.size, err);
}

/* Reports `err` to the client as the cell's error. If the server is overloaded, the cell is only
 * interrupted. Otherwise its process is killed, and the next cell gets a new one. */
static int report_failure(struct exchange *x, struct cell *cell, struct error *err)
{
    SCOPED_JSON json_object *error = json_new_object();
    SCOPED_JSON json_object *end = json_new_object();

    if (err->code == ERROR_SESSION_ENDED)
        return -1;
    const bool overloaded = err->code == ERROR_OVERLOADED;
    if (overloaded)
        cell_interrupt(cell);
    else
        cell_kill_process(cell);
    json_set_text(error, "type", "error");
    json_set_text(error, "name", overloaded ? "ServerOverloaded" : "InterpreterDied");
    json_set(error, "value", json_new_valid_text(err->message, strlen(err->message)));
    json_set_text(error, "traceback", "");
    json_set_text(end, "type", "end_of_execution");
    return send_line(x, error, err) < 0 ? -1 : send_line(x, end, err);
}

/* Streams the cell's messages. If the client leaves, as it does on its timeout, the cell is
 * interrupted. */
static int follow_cell(struct exchange *x, struct cell *cell, struct error *err)
{
    for (;;) {
        SCOPED_JSON json_object *message = cell_next(cell, err);
        if (!message && err->code != ERROR_INTERRUPTED)
            return report_failure(x, cell, err);
        if (message && !strcmp(json_get_text(message, "type"), "end_of_execution"))
            return send_line(x, message, err);
        if (!message || send_line(x, message, err) < 0) {
            cell_interrupt(cell);
            return -1;
        }
    }
}

int contexts_execute(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body = read_body(call, &session, err);
    SCOPED_CELL struct cell cell = CELL_NONE;
    json_object *code = json_get(body, "code", json_type_string);
    json_object *variables;
    const char *id, *language;

    if (!body || member_text(body, "context_id", &id, err) < 0 ||
        member_text(body, "language", &language, err) < 0 ||
        member_map(body, "env_vars", &variables, err) < 0)
        return -1;
    if (!code)
        return fail(err, ERROR_BAD_REQUEST, "'code' must be a string");
    json_object *request = json_wrap("code", json_object_get(code));
    json_set_text(request, "context", id);
    json_set_text(request, "language", language);
    json_set(request, "env", json_object_get(variables));
    json_release(&body);
    sessions_mark_stream(&session);
    if (open_cell(&cell, &session, call->x, request, err) < 0)
        return -1;
    exchange_stream(call->x, 200, "application/x-ndjson", EXCHANGE_SIZE_UNKNOWN);
    return follow_cell(call->x, &cell, err);
}

static json_object *describe_context(const char *id, const char *language, const char *workdir)
{
    json_object *about = json_new_object();

    json_set_text(about, "id", id);
    json_set_text(about, "language", language ? language : "python");
    json_set_text(about, "cwd", workdir ? workdir : "~");
    return about;
}

int contexts_create(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body = read_body(call, &session, err);
    SCOPED_CELL struct cell cell = CELL_NONE;
    const char *workdir, *language;

    if (!body || member_text(body, "cwd", &workdir, err) < 0 ||
        member_text(body, "language", &language, err) < 0)
        return -1;
    json_object *request = json_new_object();
    json_set_text(request, "workdir", workdir);
    json_set_text(request, "language", language);
    if (open_cell(&cell, &session, call->x, request, err) < 0)
        return -1;
    exchange_reply_json(call->x, 200, describe_context(cell.context, cell.language, cell.workdir));
    return 0;
}

int contexts_list(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (access_by_token(call, INTERPRETER_PORT, &session, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer =
        client_call(ACCESS_CLIENT(&session, call->x), "contexts", NULL, err);
    if (!answer)
        return -1;
    json_object *contexts = json_get(answer, "contexts", json_type_array);
    json_object *list = json_new_array();
    for (size_t i = 0; i < MIN(json_length(contexts), CONTROL_CONTEXTS_MAX); i++) {
        json_object *each = json_object_array_get_idx(contexts, i);
        json_append(list,
                    describe_context(json_get_text(each, "id"), json_get_text(each, "language"),
                                     json_get_text(each, "workdir")));
    }
    exchange_reply_json(call->x, 200, list);
    return 0;
}

static int end_interpreter(struct http_call *call, bool remove_context, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (access_by_token(call, INTERPRETER_PORT, &session, err) < 0)
        return -1;
    json_object *request = json_new_object();
    json_set_text(request, "context", call->parameters[0]);
    json_set_flag(request, "remove", remove_context);
    if (client_do(ACCESS_CLIENT(&session, call->x), "reset", request, err) < 0)
        return -1;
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
