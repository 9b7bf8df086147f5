/* The control plane's routes for pausing, forking and snapshots. */
#include <string.h>

#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/refusal.h"
#include "vmm/server/api/e2b/routes.h"

int copies_pause(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    bool disk_only;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_disk_only(body, "memory", &disk_only, err) < 0)
        return -1;
    const int paused = sandboxes_pause(call, &session, disk_only, err);
    if (paused <= 0)
        return paused < 0 ? -1 : fail(err, ERROR_CONFLICT, "the sandbox is paused already");
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

static void add_outcome(void *outcomes, const struct session *fork, const struct error *failure)
{
    struct error err = *failure;
    json_object *about = fork ? lifecycle_about(fork, &err) : NULL;

    json_append(outcomes,
                about ? json_wrap("sandbox", about)
                      : json_wrap("error", refusal_json(refusal_of(front_status(&err), &err))));
}

int copies_fork(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *outcomes = json_new_array();
    struct saved_order order = {0};
    int64_t count;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_timeout(body, &order.lifetime, err) < 0 ||
        member_number(body, "count", FORKS_MAX, &count, err) < 0)
        return -1;
    if (count == 0 && member_find(body, "count"))
        return fail(err, ERROR_BAD_REQUEST, "'count' must be at least 1");
    if (sandboxes_fork(call, &session, order, (size_t)MAX(count, 1), add_outcome, outcomes, err) <
        0)
        return -1;
    exchange_reply_json(call->x, 201, TAKE(outcomes));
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

/* For a caller that has asked for the memory in so many words. Any other gets what there is. */
static int check_saves_memory(const struct sandbox_entry *entry, struct error *err)
{
    const char *engine = json_get_text(spec_part(entry->spec, "vm"), "engine");

    if (engine && !strcmp(engine, "kvm") && !entry->disk_only)
        return 0;
    return fail(err, ERROR_NOT_SUPPORTED,
                "this sandbox's memory cannot be saved, which needs the kvm engine and no "
                "disk-only pause: ask for its file system alone");
}

/* As in E2B, a name that is taken goes to the new snapshot. Another's id stays a conflict. */
static int keep_under_name(struct session *session, const char *name, bool disk_only,
                           char id[SANDBOX_ID_SIZE], struct error *err)
{
    SCOPED_SESSION struct session old = SESSION_NONE;
    const bool is_found = name && sandboxes_find_snapshot(&old, session->tenant, name, err) == 0;

    if (name && !is_found && err->code != ERROR_NOT_FOUND)
        return -1;
    const bool replaces = is_found && old.entry.name && !strcmp(old.entry.name, name);
    return sandboxes_snapshot(session, name, replaces ? &old : NULL, disk_only, id, err);
}

int copies_keep_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    char id[SANDBOX_ID_SIZE];
    const char *name;
    bool disk_only;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_disk_only(body, "memory", &disk_only, err) < 0 ||
        member_text(body, "name", &name, err) < 0 ||
        (!disk_only && member_find(body, "memory") &&
         check_saves_memory(&session.entry, err) < 0) ||
        keep_under_name(&session, name, disk_only, id, err) < 0)
        return -1;
    exchange_reply_json(call->x, 201, copies_about_snapshot(id, name));
    return 0;
}

int copies_remove_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session snapshot = SESSION_NONE;

    if (sandboxes_find_snapshot(&snapshot, call->tenant, call->parameters[0], err) < 0 ||
        sessions_kill(&snapshot, "removed", NULL, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
