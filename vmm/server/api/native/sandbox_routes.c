/* The routes that make, change and end one sandbox or snapshot. */
#include "vmm/server/api/native/sandbox_routes.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/run_request.h"

int sandbox_routes_find(const struct http_call *call, struct session *session, struct error *err)
{
    return sandboxes_find(session, call->tenant, call->parameters[0], err);
}

json_object *sandbox_routes_describe(const struct sandbox_entry *entry)
{
    json_object *about = store_describe(entry);
    json_object *vm = spec_part(entry->spec, "vm");
    json_object *labels = spec_part(spec_part(entry->spec, "context"), "labels");
    const struct vm_size size = spec_vm_size(vm);

    json_set_text(about, "engine", json_get_text(vm, "engine"));
    json_set_int(about, "memory", (int64_t)size.memory);
    json_set_int(about, "disk", (int64_t)size.disk);
    json_set_int(about, "cpus", size.cpus);
    json_set_text(about, "workdir", json_get_text(entry->spec, "workdir"));
    json_set(about, "labels", labels ? json_copy(labels) : json_new_object());
    if (entry->state == SANDBOX_SNAPSHOT)
        json_set_text(about, "source", json_get_text(entry->spec, "source"));
    return about;
}

static int reply_with(const struct http_call *call, unsigned status, const struct session *session)
{
    exchange_reply_json(call->x, status, sandbox_routes_describe(&session->entry));
    return 0;
}

int sandbox_routes_find_to_manage(const struct http_call *call, bool is_snapshot,
                                  struct session *session, struct error *err)
{
    const char *word = call->parameters[0];

    if ((is_snapshot ? sandboxes_find_snapshot : sandboxes_find)(session, call->tenant, word,
                                                                 err) == 0)
        return 0;
    if (!call->tenant->admin || err->code != ERROR_NOT_FOUND)
        return -1;
    const struct error not_found = *err;
    session_close(session);
    if (store_open(&session->entry, word, err) < 0)
        return -1;
    *err = not_found;
    return (session->entry.state == SANDBOX_SNAPSHOT) == is_snapshot ? 0 : -1;
}

/* The usual error, with the `denials` that a run's result would have. */
static int reply_denied(const struct http_call *call, json_object *denials, const struct error *err)
{
    json_object *answer = json_new_object();

    json_set_flag(answer, "ok", false);
    json_set(answer, "error", control_error_json(err));
    json_set(answer, "denials", json_object_get(denials));
    front_set_status_headers(call->x, front_status(err));
    exchange_reply_json(call->x, front_status(err), answer);
    return 0;
}

int route_create_sandbox(struct http_call *call, struct error *err)
{
    SCOPED_RUN_REQUEST struct run_request *asked =
        run_request_read(call, REQUEST_SANDBOX, NULL, err);
    SCOPED_SESSION struct session snapshot = SESSION_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (!asked)
        return -1;
    struct sandbox_request request = asked->request;
    if (asked->from && (sandboxes_find_snapshot(&snapshot, call->tenant, asked->from, err) < 0 ||
                        sandboxes_start_from(&request, &snapshot, &origin, err) < 0))
        return -1;
    if (sandboxes_create(call, &request, NULL, asked->fingerprint, &session, err) < 0)
        return json_length(session.denials) > 0 ? reply_denied(call, session.denials, err) : -1;
    return reply_with(call, 201, &session);
}

int route_get_sandbox(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    return sandbox_routes_find_to_manage(call, false, &session, err) < 0
               ? -1
               : reply_with(call, 200, &session);
}

int route_get_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session snapshot = SESSION_NONE;

    return sandbox_routes_find_to_manage(call, true, &snapshot, err) < 0
               ? -1
               : reply_with(call, 200, &snapshot);
}

static int end(const struct http_call *call, bool is_snapshot, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *by = front_describe_caller(call);

    if (sandbox_routes_find_to_manage(call, is_snapshot, &session, err) < 0 ||
        sessions_kill(&session, is_snapshot ? "removed" : "killed", by, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int route_kill_sandbox(struct http_call *call, struct error *err)
{
    return end(call, false, err);
}

int route_delete_snapshot(struct http_call *call, struct error *err)
{
    return end(call, true, err);
}

/* Reads a body that may have only `fields`, and then opens the sandbox. */
static json_object *read_and_find(struct http_call *call, const char *const *fields,
                                  struct session *session, struct error *err)
{
    SCOPED_JSON json_object *body = body_read(call, fields, err);

    return body && sandbox_routes_find(call, session, err) == 0 ? TAKE(body) : NULL;
}

/* Without "lifetime", it is the one that the sandbox last started with. */
static int read_order(json_object *body, const struct session *session, struct saved_order *order,
                      struct error *err)
{
    *order = (struct saved_order){.lifetime = saved_lifetime(&session->entry)};
    return body_duration(body, "lifetime", &order->lifetime, err) < 0
               ? -1
               : body_flag(body, "disk_only", &order->disk_only, err);
}

int route_set_lifetime(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body = read_and_find(call, FIELDS("lifetime"), &session, err);
    struct saved_order order;

    if (!body || read_order(body, &session, &order, err) < 0 ||
        sandboxes_set_lifetime(call, &session, order.lifetime, err) < 0)
        return -1;
    return reply_with(call, 200, &session);
}

int route_allow_hosts(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body = read_and_find(call, FIELDS("allow"), &session, err);
    json_object *list = json_get(body, "allow", json_type_array);
    SCOPED_FREE const char **hosts = list ? json_text_list(list, 0) : NULL;

    if (!body)
        return -1;
    if (!hosts)
        return fail(err, ERROR_BAD_REQUEST,
                    "\"allow\" must be a list of HOST[:PORT], or [] for no network");
    return sandboxes_allow(call, &session, hosts, err) < 0 ? -1 : reply_with(call, 200, &session);
}

int route_pause(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body = read_and_find(call, FIELDS("disk_only"), &session, err);
    struct saved_order order;

    if (!body || read_order(body, &session, &order, err) < 0 ||
        sandboxes_pause(call, &session, order.disk_only, err) < 0)
        return -1;
    return reply_with(call, 200, &session);
}

int route_resume(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body =
        read_and_find(call, FIELDS("lifetime", "disk_only"), &session, err);
    struct saved_order order;

    if (!body || read_order(body, &session, &order, err) < 0 ||
        sandboxes_resume(call, &session, order, err) < 0)
        return -1;
    return reply_with(call, 200, &session);
}

struct forks {
    json_object *started;
    json_object *errors;
    struct error last_failure;
};

static void add_fork(void *context, const struct session *fork, const struct error *failure)
{
    struct forks *forks = context;

    if (fork) {
        json_append(forks->started, sandbox_routes_describe(&fork->entry));
        return;
    }
    json_append(forks->errors, control_error_json(failure));
    forks->last_failure = *failure;
}

int route_fork(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *body =
        read_and_find(call, FIELDS("count", "lifetime", "disk_only"), &session, err);
    SCOPED_JSON json_object *answer = json_new_object();
    struct forks forks = {json_new_array(), .errors = json_new_array()};
    unsigned count = 1;
    struct saved_order order;

    json_set(answer, "sandboxes", forks.started);
    json_set(answer, "errors", forks.errors);
    if (!body || read_order(body, &session, &order, err) < 0 ||
        body_count(body, "count", FORKS_MAX, &count, err) < 0 ||
        sandboxes_fork(call, &session, order, count, add_fork, &forks, err) < 0)
        return -1;
    *err = forks.last_failure;
    if (json_length(forks.started) == 0)
        return -1;
    exchange_reply_json(call->x, 201, TAKE(answer));
    return 0;
}

int route_create_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_SESSION struct session snapshot = SESSION_NONE;
    SCOPED_JSON json_object *body = read_and_find(call, FIELDS("name", "disk_only"), &session, err);
    const char *name = NULL;
    bool disk_only = false;
    char id[SANDBOX_ID_SIZE];

    if (!body || body_text(body, "name", &name, err) < 0 ||
        body_flag(body, "disk_only", &disk_only, err) < 0 ||
        sandboxes_snapshot(&session, name, NULL, disk_only, id, err) < 0 ||
        sessions_open(&snapshot, id, err) < 0)
        return -1;
    return reply_with(call, 201, &snapshot);
}
