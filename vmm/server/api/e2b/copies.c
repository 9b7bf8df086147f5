/* The control plane's routes for pausing, forking and snapshots. */
#include <string.h>

#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/refusal.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/saving.h"
#include "vmm/server/api/e2b/snapshot_store.h"

/* As in the SDKs. */
#define FORKS_MAX 20
#define NAME_SIZE_MAX 128

/* The control plane reports a sandbox that has just ended as not found. */
static int map_ended_to_not_found(struct error *err)
{
    return err->code != ERROR_SESSION_ENDED
               ? -1
               : fail(err, ERROR_NOT_FOUND, "the sandbox was not found");
}

int copies_pause(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = body ? lifecycle_find(call, err) : NULL;

    if (!sandbox || creation_check_memory(body, "memory", err) < 0)
        return -1;
    if (sandbox->kind == E2B_SANDBOX_RUNNING && saving_pause(sandbox, err) == 0) {
        exchange_reply(call->x, 204, NULL, NULL, 0);
        return 0;
    }
    SCOPED_E2B_SANDBOX struct e2b_sandbox *paused =
        snapshot_store_find(call->tenant, E2B_SANDBOX_PAUSED, sandbox->id);
    if (paused || sandbox->kind == E2B_SANDBOX_PAUSED)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused already");
    return map_ended_to_not_found(err);
}

static struct session_snapshot *snapshot_for_forks(const struct e2b_sandbox *sandbox,
                                                   struct error *err)
{
    if (sandbox->kind == E2B_SANDBOX_PAUSED)
        return session_snapshot_hold(sandbox->snapshot);
    return session_save(sandbox->session, &(struct session_saving){.purpose = "fork"}, err);
}

static json_object *describe_failure(const struct error *err)
{
    return json_wrap("error", refusal_json(refusal_of(front_status(err), err)));
}

int copies_fork(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = body ? lifecycle_find(call, err) : NULL;
    struct e2b_sandbox *forks[FORKS_MAX];
    struct error failures[FORKS_MAX];
    int64_t timeout;
    int64_t count;

    if (!sandbox || creation_timeout(body, &timeout, err) < 0 ||
        member_number(body, "count", FORKS_MAX, &count, err) < 0)
        return -1;
    if (count == 0 && member_find(body, "count"))
        return fail(err, ERROR_BAD_REQUEST, "'count' must be at least 1");
    SCOPED_E2B_SANDBOX struct e2b_sandbox *source = saving_copy_config(sandbox, err);
    SCOPED_SNAPSHOT struct session_snapshot *snapshot =
        source ? snapshot_for_forks(sandbox, err) : NULL;
    if (!snapshot)
        return map_ended_to_not_found(err);
    count = MAX(count, 1);
    for (int64_t i = 0; i < count; i++)
        forks[i] = saving_launch_fork(source, snapshot, call, timeout, &failures[i]);
    json_object *outcomes = json_new_array();
    for (int64_t i = 0; i < count; i++) {
        const bool runs =
            forks[i] && e2b_sandbox_await(forks[i], exchange_gone(call->x), &failures[i]) == 0;
        json_append(outcomes, runs ? json_wrap("sandbox", lifecycle_about(forks[i], true))
                                   : describe_failure(&failures[i]));
        e2b_sandbox_release(&forks[i]);
    }
    exchange_reply_json(call->x, 201, outcomes);
    return 0;
}

json_object *copies_about_snapshot(const struct e2b_sandbox *sandbox)
{
    json_object *about = json_new_object();
    json_object *names = json_new_array();

    if (sandbox->name)
        json_append_text(names, sandbox->name);
    json_set_text(about, "snapshotID", sandbox->id);
    json_set(about, "names", names);
    return about;
}

int copies_keep_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = body ? lifecycle_find(call, err) : NULL;
    const char *name;

    if (!sandbox || creation_check_memory(body, "memory", err) < 0 ||
        member_text(body, "name", &name, err) < 0)
        return -1;
    if (name && (!*name || strlen(name) > NAME_SIZE_MAX))
        return fail(err, ERROR_BAD_REQUEST, "'name' must have 1 to %d bytes", NAME_SIZE_MAX);
    if (sandbox->kind == E2B_SANDBOX_PAUSED)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused: connect to it first");
    SCOPED_E2B_SANDBOX struct e2b_sandbox *kept = saving_keep(sandbox, name, err);
    if (!kept)
        return map_ended_to_not_found(err);
    exchange_reply_json(call->x, 201, copies_about_snapshot(kept));
    return 0;
}

int copies_remove_snapshot(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        snapshot_store_find(call->tenant, E2B_SANDBOX_SNAPSHOT, call->parameters[0]);

    if (!sandbox || !snapshot_store_remove(sandbox, "removed"))
        return fail(err, ERROR_NOT_FOUND, "the snapshot '%.80s' was not found",
                    call->parameters[0]);
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
