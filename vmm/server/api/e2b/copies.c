/* The control plane's routes for pausing, forking and snapshots. */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/refusal.h"
#include "vmm/server/api/e2b/routes.h"

/* As in the SDKs. */
#define FORKS_MAX 20
#define NAME_SIZE_MAX 128

int copies_pause(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_check_memory(body, "memory", err) < 0)
        return -1;
    if (session.entry.state == SANDBOX_RUNNING) {
        if (sessions_pause(&session, err) == 0) {
            exchange_reply(call->x, 204, NULL, NULL, 0);
            return 0;
        }
        /* Another call may have paused it first. */
        if (err->code != ERROR_SESSION_ENDED || store_refresh(&session.entry, err) < 0)
            return -1;
    }
    if (session.entry.state == SANDBOX_PAUSED)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused already");
    (void)fail_ended(err);
    return lifecycle_fail(&session, err);
}

static json_object *await_fork(struct session_start *start, int gone)
{
    SCOPED_SESSION struct session fork = SESSION_NONE;
    struct error err;
    json_object *about =
        sessions_await(start, gone, &fork, &err) < 0 ? NULL : lifecycle_about(&fork, &err);

    return about ? json_wrap("sandbox", about)
                 : json_wrap("error", refusal_json(refusal_of(front_status(&err), &err)));
}

/* The forks start side by side. Returns their outcomes. */
static json_object *start_forks(const struct http_call *call, json_object *config,
                                const struct origin_vm *origin, size_t count)
{
    SCOPED_FREE struct creation *forks = memory_new(count, sizeof(*forks));
    json_object *outcomes = json_new_array();
    const int gone = exchange_gone(call->x);
    struct error err;

    for (struct creation *each = forks; each < forks + count; each++) {
        if (creation_read(each, call, config, origin, &err) == 0)
            sessions_launch(&each->start, gone);
        else
            each->start = (struct session_start){.done = true, .failure = err};
    }
    for (struct creation *each = forks; each < forks + count; each++) {
        json_append(outcomes, await_fork(&each->start, gone));
        creation_free(each);
    }
    return outcomes;
}

int copies_fork(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    int64_t timeout;
    int64_t count;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_timeout(body, &timeout, err) < 0 ||
        member_number(body, "count", FORKS_MAX, &count, err) < 0)
        return -1;
    if (count == 0 && member_find(body, "count"))
        return fail(err, ERROR_BAD_REQUEST, "'count' must be at least 1");
    SCOPED_JSON json_object *config = creation_stored_config(&session, err);
    if (!config || sessions_open_origin(&session, &origin, err) < 0)
        return lifecycle_fail(&session, err);
    json_set_int(config, "timeout", timeout / SECOND);
    exchange_reply_json(call->x, 201, start_forks(call, config, &origin, (size_t)MAX(count, 1)));
    return 0;
}

json_object *copies_about_snapshot(const char *id, const char *name)
{
    json_object *about = json_new_object();
    json_object *names = json_new_array();

    if (name)
        json_append_text(names, name);
    json_set_text(about, "snapshotID", id);
    json_set(about, "names", names);
    return about;
}

int copies_keep_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    char id[SANDBOX_ID_SIZE];
    const char *name;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_check_memory(body, "memory", err) < 0 || member_text(body, "name", &name, err) < 0)
        return -1;
    if (name && (!*name || strlen(name) > NAME_SIZE_MAX))
        return fail(err, ERROR_BAD_REQUEST, "'name' must have 1 to %d bytes", NAME_SIZE_MAX);
    if (session.entry.state == SANDBOX_PAUSED)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused: connect to it first");
    SCOPED_JSON json_object *config = creation_stored_config(&session, err);
    SCOPED_JSON json_object *note = creation_new_note(call->tenant, config);
    if (name) {
        SCOPED_FREE char *full_name = text_format(SNAPSHOT_NAME_FORMAT, call->tenant->id, name);
        json_set(note, "index", json_wrap("snapshot_name", json_object_new_string(full_name)));
    }
    if (!config || sessions_snapshot(&session, name, note, id, err) < 0)
        return lifecycle_fail(&session, err);
    exchange_reply_json(call->x, 201, copies_about_snapshot(id, name));
    return 0;
}

int copies_remove_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session snapshot = SESSION_NONE;
    const int found = lifecycle_find_snapshot(call, call->parameters[0], &snapshot, err);

    if (found == 0)
        return fail(err, ERROR_NOT_FOUND, "the snapshot '%.80s' was not found",
                    call->parameters[0]);
    if (found < 0 || sessions_kill(&snapshot, "removed", err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
