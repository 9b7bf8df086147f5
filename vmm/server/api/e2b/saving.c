#include "vmm/server/api/e2b/saving.h"

#include <string.h>

#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/interpreter.h"
#include "vmm/server/api/e2b/snapshot_store.h"
#include "vmm/server/log.h"

/* A box with the same order and contexts, and as yet no session. */
static struct box *derive(const struct box *model, struct tenant *tenant, const char *peer,
                          struct error *err)
{
    SCOPED_BOX struct box *box = box_new(tenant, peer, json_copy(model->order), err);

    if (!box || interpreter_inherit(box->interpreter, model->interpreter, err) < 0)
        return NULL;
    box->template = json_get_text(box->order, "templateID");
    return TAKE(box);
}

struct box *saving_model(const struct box *box, struct error *err)
{
    return derive(box, box->tenant, box->peer, err);
}

static void take_identity(struct box *box, const struct box *model)
{
    memcpy(box->id, model->id, sizeof(box->id));
    memcpy(box->result.id, model->id, sizeof(box->id));
    memcpy(box->access_token, model->access_token, sizeof(box->access_token));
    memcpy(box->traffic_token, model->traffic_token, sizeof(box->traffic_token));
    box->serial = model->serial;
}

static int deposit(struct box *running, struct box *kept, struct error *err)
{
    const bool pauses = kept->kind == BOX_PAUSED;
    const struct session_saving saving = {pauses ? "pause" : "snapshot", pauses ? NULL : kept->id,
                                          pauses, vault_add, kept};

    kept->facts = session_facts(running->session);
    SCOPED_SNAPSHOT struct session_snapshot *snapshot =
        session_save(running->session, &saving, err);
    if (!snapshot)
        vault_remove(kept, "failed");
    return snapshot ? 0 : -1;
}

int saving_pause(struct box *box, struct error *err)
{
    SCOPED_BOX struct box *paused = saving_model(box, err);

    if (!paused)
        return -1;
    paused->kind = BOX_PAUSED;
    take_identity(paused, box);
    if (deposit(box, paused, err) < 0)
        return -1;
    box_kill(box);
    return 0;
}

static void *pause_or_end(void *context)
{
    SCOPED_BOX struct box *box = context;
    struct error err;

    if (saving_pause(box, &err) < 0) {
        log_failure("pause_failed", &err);
        session_close(box->session, "expired");
    }
    return NULL;
}

void saving_pause_later(void *context)
{
    SCOPED_BOX struct box *box = box_hold(context);
    struct error ignored;

    if (thread_start(pause_or_end, box, &ignored) < 0)
        session_close(box->session, "expired");
    else
        box = NULL;
}

struct box *saving_keep(struct box *box, const char *name, struct error *err)
{
    SCOPED_BOX struct box *kept = saving_model(box, err);

    if (!kept)
        return NULL;
    kept->kind = BOX_SNAPSHOT;
    json_set_text(kept->order, "name", name);
    json_set_text(kept->order, "sandboxID", box->id);
    kept->name = json_get_text(kept->order, "name");
    return deposit(box, kept, err) < 0 ? NULL : TAKE(kept);
}

static struct box *prepare(const struct box *model, struct session_snapshot *snapshot,
                           const struct http_call *call, int64_t timeout, struct error *err)
{
    SCOPED_BOX struct box *box = derive(model, call->tenant, exchange_peer(call->x), err);

    if (!box)
        return NULL;
    json_set_int(box->order, "timeout", timeout / SECOND);
    return creation_read(box, snapshot, err) < 0 ? NULL : TAKE(box);
}

struct box *saving_launch_fork(const struct box *model, struct session_snapshot *snapshot,
                               const struct http_call *call, int64_t timeout, struct error *err)
{
    SCOPED_BOX struct box *box = prepare(model, snapshot, call, timeout, err);

    return box && box_launch(&box, err) == 0 ? TAKE(box) : NULL;
}

/* It is seen through even if the client leaves, since the snapshot is then given up. */
static struct box *resume(struct box *paused, const struct http_call *call, int64_t timeout,
                          struct error *err)
{
    HOLD(&paused->turn);

    if (!vault_has(paused)) {
        error_set(err, "not_found", "the sandbox '%s' was not found", paused->id);
        return NULL;
    }
    SCOPED_BOX struct box *box = prepare(paused, paused->snapshot, call, timeout, err);
    if (!box)
        return NULL;
    take_identity(box, paused);
    if (box_launch(&box, err) < 0 || box_await(box, -1, err) < 0)
        return NULL;
    vault_remove(paused, NULL);
    return TAKE(box);
}

int saving_resume(struct box **box, const struct http_call *call, int64_t timeout,
                  struct error *err)
{
    struct box *running = resume(*box, call, timeout, err);

    if (!running)
        return -1;
    box_release(box);
    *box = running;
    return 0;
}
