#include "vmm/server/api/e2b/saving.h"

#include <string.h>

#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/interpreter.h"
#include "vmm/server/api/e2b/snapshot_store.h"
#include "vmm/server/log.h"

/* A new sandbox with the same config and contexts, and no session yet. */
static struct e2b_sandbox *derive(const struct e2b_sandbox *source, struct tenant *tenant,
                                  const char *peer, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        e2b_sandbox_new(tenant, peer, json_copy(source->config), err);

    if (!sandbox || interpreter_inherit(sandbox->interpreter, source->interpreter, err) < 0)
        return NULL;
    sandbox->template = json_get_text(sandbox->config, "templateID");
    return TAKE(sandbox);
}

struct e2b_sandbox *saving_copy_config(const struct e2b_sandbox *sandbox, struct error *err)
{
    return derive(sandbox, sandbox->tenant, sandbox->peer, err);
}

static void copy_identity(struct e2b_sandbox *sandbox, const struct e2b_sandbox *source)
{
    memcpy(sandbox->id, source->id, sizeof(sandbox->id));
    memcpy(sandbox->result.id, source->id, sizeof(sandbox->id));
    memcpy(sandbox->access_token, source->access_token, sizeof(sandbox->access_token));
    memcpy(sandbox->traffic_token, source->traffic_token, sizeof(sandbox->traffic_token));
    sandbox->serial = source->serial;
}

static int save_to_store(struct e2b_sandbox *running, struct e2b_sandbox *saved, struct error *err)
{
    const bool pauses = saved->kind == E2B_SANDBOX_PAUSED;
    const struct session_saving saving = {pauses ? "pause" : "snapshot", pauses ? NULL : saved->id,
                                          pauses, snapshot_store_add, saved};

    saved->facts = session_facts(running->session);
    SCOPED_SNAPSHOT struct session_snapshot *snapshot =
        session_save(running->session, &saving, err);
    if (!snapshot)
        snapshot_store_remove(saved, "failed");
    return snapshot ? 0 : -1;
}

int saving_pause(struct e2b_sandbox *sandbox, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *paused = saving_copy_config(sandbox, err);

    if (!paused)
        return -1;
    paused->kind = E2B_SANDBOX_PAUSED;
    copy_identity(paused, sandbox);
    if (save_to_store(sandbox, paused, err) < 0)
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
    SCOPED_E2B_SANDBOX struct e2b_sandbox *saved = saving_copy_config(sandbox, err);

    if (!saved)
        return NULL;
    saved->kind = E2B_SANDBOX_SNAPSHOT;
    json_set_text(saved->config, "name", name);
    json_set_text(saved->config, "sandboxID", sandbox->id);
    saved->name = json_get_text(saved->config, "name");
    return save_to_store(sandbox, saved, err) < 0 ? NULL : TAKE(saved);
}

static struct e2b_sandbox *prepare(const struct e2b_sandbox *source,
                                   struct session_snapshot *snapshot, const struct http_call *call,
                                   int64_t timeout, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        derive(source, call->tenant, exchange_peer(call->x), err);

    if (!sandbox)
        return NULL;
    json_set_int(sandbox->config, "timeout", timeout / SECOND);
    return creation_read(sandbox, snapshot, err) < 0 ? NULL : TAKE(sandbox);
}

struct e2b_sandbox *saving_launch_fork(const struct e2b_sandbox *source,
                                       struct session_snapshot *snapshot,
                                       const struct http_call *call, int64_t timeout,
                                       struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = prepare(source, snapshot, call, timeout, err);

    return sandbox && e2b_sandbox_launch(&sandbox, err) == 0 ? TAKE(sandbox) : NULL;
}

/* The resume is completed even if the client leaves, since it ends by removing the snapshot. */
static struct e2b_sandbox *resume(struct e2b_sandbox *paused, const struct http_call *call,
                                  int64_t timeout, struct error *err)
{
    HOLD(&paused->resume_lock);

    if (!snapshot_store_has(paused)) {
        error_set(err, ERROR_NOT_FOUND, "the sandbox '%s' was not found", paused->id);
        return NULL;
    }
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        prepare(paused, paused->snapshot, call, timeout, err);
    if (!sandbox)
        return NULL;
    copy_identity(sandbox, paused);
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
