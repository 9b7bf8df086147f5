/* The routes that read and write one file in a sandbox, as raw bytes. */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/sandbox_routes.h"
#include "vmm/server/file_transfer.h"

/* The path and the user have the same defaults as in the sandbox's commands. The agent's own are a
 * login's, which is what E2B's clients expect. */
static int open_file(const struct http_call *call, const char *operation, struct session *session,
                     struct file_call *file, struct error *err)
{
    const char *path = exchange_query(call->x, "path");
    const char *user = exchange_query(call->x, "user");
    const char *executable = exchange_query(call->x, "executable");
    json_object *arguments = NULL;

    if (query_check(call->x,
                    FIELDS("path", "user", strcmp(operation, "write") ? NULL : "executable"),
                    err) < 0)
        return -1;
    if (executable && strcasecmp(executable, "true") != 0 && strcasecmp(executable, "false") != 0)
        return fail(err, ERROR_BAD_REQUEST, "executable must be true or false");
    if (!path || !*path || path[strlen(path) - 1] == '/')
        return fail(err, ERROR_BAD_REQUEST, "name a file in the query, as in ?path=data/a.txt");
    if (sandbox_routes_find(call, session, err) < 0 || sandboxes_wake(call, session, err) < 0)
        return -1;
    json_object *spec = session->entry.spec;
    SCOPED_FREE char *absolute =
        *path == '/' ? text_copy(path) : text_format("%s/%s", json_get_text(spec, "workdir"), path);
    user = user && *user ? user : json_get_text(spec, "user");
    if (executable)
        json_set_flag(arguments = json_new_object(), "executable", !strcasecmp(executable, "true"));
    return file_call_open(file, &CLIENT_OF(&session->entry, exchange_gone(call->x)), operation,
                          absolute, user ? user : "0", arguments, err);
}

int route_read_file(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;

    if (open_file(call, "read", &session, &file, err) < 0 ||
        file_transfer_send(call->x, &file, exchange_query(call->x, "path"), err) < 0)
        return sandboxes_explain(&session, err);
    return 0;
}

int route_write_file(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    struct file_entry written;

    if (open_file(call, "write", &session, &file, err) < 0)
        return sandboxes_explain(&session, err);
    file_transfer_allow_body(call->x, &session.entry);
    if (file_transfer_receive(call->x, NULL, &file, &written, err) < 0)
        return sandboxes_explain(&session, err);
    json_object *answer = json_new_object();
    json_set_text(answer, "path", written.path);
    json_set_int(answer, "size", written.size);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}
