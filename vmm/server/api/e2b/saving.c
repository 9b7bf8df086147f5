#include "vmm/server/api/e2b/saving.h"

#include <string.h>

#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/interpreter.h"
#include "vmm/server/api/e2b/snapshot_store.h"
#include "vmm/server/log.h"

/* A box with the same order and contexts, and as yet no session. */
static struct e2b_sandbox *derive(const struct e2b_sandbox *model, struct tenant *tenant,
                                  const char *peer, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        e2b_sandbox_new(tenant, peer, json_copy(model->order), err);

    if (!sandbox || interpreter_inherit(sandbox->interpreter, model->interpreter, err) < 0)
        return NULL;
    sandbox->template = json_get_text(sandbox->order, "templateID");
    return TAKE(sandbox);
}

struct e2b_sandbox *saving_model(const struct e2b_sandbox *sandbox, struct error *err)
{
    return derive(sandbox, sandbox->tenant, sandbox->peer, err);
}

static void take_identity(struct e2b_sandbox *sandbox, const struct e2b_sandbox *model)
{
    memcpy(sandbox->id, model->id, sizeof(sandbox->id));
    memcpy(sandbox->result.id, model->id, sizeof(sandbox->id));
    memcpy(sandbox->access_token, model->access_token, sizeof(sandbox->access_token));
    memcpy(sandbox->traffic_token, model->traffic_token, sizeof(sandbox->traffic_token));
    sandbox->serial = model->serial;
}

static int deposit(struct e2b_sandbox *running, struct e2b_sandbox *kept, struct error *err)
{
    const bool pauses = kept->kind == E2B_SANDBOX_PAUSED;
    const struct session_saving saving = {pauses ? "pause" : "snapshot", pauses ? NULL : kept->id,
                                          pauses, snapshot_store_add, kept};

    kept->facts = session_facts(running->session);
    SCOPED_SNAPSHOT struct session_snapshot *snapshot =
        session_save(running->session, &saving, err);
    if (!snapshot)
        snapshot_store_remove(kept, "failed");
    return snapshot ? 0 : -1;
}

int saving_pause(struct e2b_sandbox *sandbox, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *paused = saving_model(sandbox, err);

    if (!paused)
        return -1;
    paused->kind = E2B_SANDBOX_PAUSED;
    take_identity(paused, sandbox);
    if (deposit(sandbox, paused, err) < 0)
        return -1;
    e2b_sandbox_kill(sandbox);
    return 0;
}

static void *pause_or_end(void *context)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = context;
    struct error err;

    if (saving_pause(sandbox, &err) < 0) {
        log_failure("pause_failed", &err);
        session_close(sandbox->session, "expired");
    }
    return NULL;
}

void saving_pause_later(void *context)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = e2b_sandbox_hold(context);
    struct error ignored;

    if (thread_start(pause_or_end, sandbox, &ignored) < 0)
        session_close(sandbox->session, "expired");
    else
        sandbox = NULL;
}

struct e2b_sandbox *saving_keep(struct e2b_sandbox *sandbox, const char *name, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *kept = saving_model(sandbox, err);

    if (!kept)
        return NULL;
    kept->kind = E2B_SANDBOX_SNAPSHOT;
    json_set_text(kept->order, "name", name);
    json_set_text(kept->order, "sandboxID", sandbox->id);
    kept->name = json_get_text(kept->order, "name");
    return deposit(sandbox, kept, err) < 0 ? NULL : TAKE(kept);
}

static struct e2b_sandbox *prepare(const struct e2b_sandbox *model,
                                   struct session_snapshot *snapshot, const struct http_call *call,
                                   int64_t timeout, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        derive(model, call->tenant, exchange_peer(call->x), err);

    if (!sandbox)
        return NULL;
    json_set_int(sandbox->order, "timeout", timeout / SECOND);
    return creation_read(sandbox, snapshot, err) < 0 ? NULL : TAKE(sandbox);
}

struct e2b_sandbox *saving_launch_fork(const struct e2b_sandbox *model,
                                       struct session_snapshot *snapshot,
                                       const struct http_call *call, int64_t timeout,
                                       struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = prepare(model, snapshot, call, timeout, err);

    return sandbox && e2b_sandbox_launch(&sandbox, err) == 0 ? TAKE(sandbox) : NULL;
}

/* It is seen through even if the client leaves, since the snapshot is then given up. */
static struct e2b_sandbox *resume(struct e2b_sandbox *paused, const struct http_call *call,
                                  int64_t timeout, struct error *err)
{
    HOLD(&paused->turn);

    if (!snapshot_store_has(paused)) {
        error_set(err, ERROR_NOT_FOUND, "the sandbox '%s' was not found", paused->id);
        return NULL;
    }
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        prepare(paused, paused->snapshot, call, timeout, err);
    if (!sandbox)
        return NULL;
    take_identity(sandbox, paused);
    if (e2b_sandbox_launch(&sandbox, err) < 0 || e2b_sandbox_await(sandbox, -1, err) < 0)
        return NULL;
    snapshot_store_remove(paused, NULL);
    return TAKE(sandbox);
}

int saving_resume(struct e2b_sandbox **sandbox, const struct http_call *call, int64_t timeout,
                  struct error *err)
{
    struct e2b_sandbox *running = resume(*sandbox, call, timeout, err);

    if (!running)
        return -1;
    e2b_sandbox_release(sandbox);
    *sandbox = running;
    return 0;
}
