#include "vmm/server/sandboxes.h"

#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/sandbox/allow.h"
#include "vmm/sandbox/keep.h"
#include "vmm/sandbox/settings.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/thaw.h"
#include "vmm/server/node.h"
#include "vmm/server/usage.h"

#define TOKEN_DIGITS 64

int sandboxes_open(struct session *session, const struct tenant *tenant, const char *id,
                   struct error *err)
{
    if (sessions_open(session, id, err) < 0)
        return -1;
    if (session->entry.state == SANDBOX_SNAPSHOT || strcmp(session->tenant->id, tenant->id) != 0)
        return fail_no_sandbox(id, err);
    return 0;
}

int sandboxes_find(struct session *session, const struct tenant *tenant, const char *word,
                   struct error *err)
{
    if (sessions_open_named(session, tenant, word, err) < 0)
        return -1;
    return session->entry.state == SANDBOX_SNAPSHOT ? fail_no_sandbox(word, err) : 0;
}

static bool has_snapshot_name(json_object *index, const void *wanted)
{
    const char *name = json_get_text(index, "snapshot_name");

    return name && !strcmp(name, wanted);
}

int sandboxes_find_snapshot(struct session *snapshot, const struct tenant *tenant, const char *word,
                            struct error *err)
{
    SCOPED_FREE char *full_name = text_format(SNAPSHOT_NAME_FORMAT, tenant->id, word);
    char id[SANDBOX_ID_SIZE];
    const int opened =
        sessions_open(snapshot, sessions_search(has_snapshot_name, full_name, id) ? id : word, err);

    if (opened < 0 && err->code != ERROR_NOT_FOUND)
        return -1;
    if (opened < 0 || snapshot->entry.state != SANDBOX_SNAPSHOT ||
        strcmp(snapshot->tenant->id, tenant->id) != 0)
        return fail(err, ERROR_NOT_FOUND, "the snapshot '%.80s' was not found", word);
    return 0;
}

static int fail_paused(struct error *err)
{
    return fail(err, ERROR_CONFLICT, "the sandbox is paused: resume it or connect to it first");
}

int sandboxes_explain(struct session *session, struct error *err)
{
    if (err->code != ERROR_SESSION_ENDED || store_refresh(&session->entry, err) < 0)
        return -1;
    if (session->entry.state == SANDBOX_PAUSED)
        return fail_paused(err);
    return fail_no_sandbox(session->entry.id, err);
}

static json_object *new_tokens(void)
{
    json_object *tokens = json_new_object();
    char token[NODE_TAG_MAX + TOKEN_DIGITS + 1];

    random_hex(token, TOKEN_DIGITS);
    json_set_text(tokens, "traffic_token", token);
    /* The access token is tagged, since some requests of old SDKs carry nothing else. */
    random_hex(token, TOKEN_DIGITS);
    node_tag(token);
    json_set_text(tokens, "access_token", token);
    return tokens;
}

/* The attempt owns its note, which start_free() releases. `config` is copied. */
static struct session_start new_start(struct tenant *tenant, const char *peer,
                                      const struct sandbox_request *request, json_object *config)
{
    struct session_start start = {tenant, .request = *request};

    start.request.peer = peer;
    start.request.session.wanted = true;
    start.request.session.note = sessions_new_note(tenant);
    json_set(start.request.session.note, "config", json_copy(config));
    json_set(start.request.session.note, "index", new_tokens());
    return start;
}

static void start_free(struct session_start *start)
{
    json_release(&start->request.session.note);
}

int sandboxes_create(const struct http_call *call, const struct sandbox_request *request,
                     json_object *config, struct sha256_digest fingerprint, struct session *session,
                     struct error *err)
{
    SCOPED(start_free)
    struct session_start start = new_start(call->tenant, exchange_peer(call->x), request, config);
    const int gone = exchange_gone(call->x);

    if (node_check_task(request, err) < 0 ||
        front_idempotency_key(call, &start.idempotency_key, err) < 0)
        return -1;
    start.fingerprint = fingerprint;
    sessions_launch(&start, gone);
    if (sessions_await(&start, gone, session, err) < 0)
        return -1;
    /* A sandbox that an earlier call started has that call's tokens. */
    if (!json_object_equal(session->index, spec_part(start.request.session.note, "index")))
        exchange_set_header(call->x, "Idempotent-Replayed", "true");
    return 0;
}

int sandboxes_start_from(struct sandbox_request *request, struct session *snapshot,
                         struct origin_vm *origin, struct error *err)
{
    const struct saved_order order = {request->session.from_disk, .cancel = -1};

    if (saved_open_origin(&snapshot->entry, &order, origin, err) < 0 ||
        settings_start_from(request, origin, err) < 0)
        return -1;
    request->engine = origin->disk_only ? service.engine : request->engine;
    return 0;
}

/* A start from a disk alone can be on any engine, so it takes the server's. */
static struct sandbox_request repeat_request(const struct tenant *tenant,
                                             const struct origin_vm *origin,
                                             struct sandbox_entry *resumes, int64_t lifetime)
{
    struct sandbox_request request = front_request(tenant);

    settings_load(&request, origin, resumes);
    request.engine = origin->disk_only ? service.engine : request.engine;
    request.session.expires_in = lifetime;
    return request;
}

struct resumer {
    struct tenant *tenant;
    const char *peer;
};

/* A resume is completed even if the client leaves. */
static int start_paused(const struct saved_order *order, struct sandbox_entry *paused,
                        struct error *err)
{
    const struct resumer *resumer = order->context;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_SESSION struct session resumed = SESSION_NONE;

    if (store_open_origin(paused, order->disk_only, &origin, err) < 0)
        return -1;
    SCOPED(settings_free)
    struct sandbox_request request =
        repeat_request(resumer->tenant, &origin, paused, order->lifetime);
    if (node_check_task(&request, err) < 0)
        return -1;
    request.peer = resumer->peer;
    if (paused->is_frozen)
        return thaw_admit(&request, err);
    SCOPED(start_free)
    struct session_start start = new_start(resumer->tenant, resumer->peer, &request, NULL);
    sessions_launch(&start, -1);
    return sessions_await(&start, -1, &resumed, err);
}

int sandboxes_wake_for(const char *peer, int cancel, struct session *session, struct error *err)
{
    struct resumer resumer = {session->tenant, peer};
    const struct saved_order order = {.cancel = cancel, .start = start_paused, .context = &resumer};

    return saved_wake(&session->entry, &order, &session->hold, err);
}

int sandboxes_wake(const struct http_call *call, struct session *session, struct error *err)
{
    if (sandboxes_wake_for(exchange_peer(call->x), exchange_gone(call->x), session, err) < 0)
        return sandboxes_explain(session, err);
    return session->entry.state == SANDBOX_PAUSED ? fail_paused(err) : 0;
}

int sandboxes_set_lifetime(const struct http_call *call, struct session *session, int64_t lifetime,
                           struct error *err)
{
    struct error ignored;

    if (sandboxes_wake(call, session, err) < 0)
        return -1;
    json_object *request = json_new_object();
    json_set_int(request, "timeout", lifetime);
    if (client_do(&CLIENT_OF(&session->entry, exchange_gone(call->x)), "extend", request, err) < 0)
        return sandboxes_explain(session, err);
    /* With a short lifetime it may have gone already, which is no failure. */
    if (store_refresh(&session->entry, &ignored) < 0)
        session->entry.expires = calendar_now();
    return 0;
}

int sandboxes_allow(const struct http_call *call, struct session *session, const char *const *hosts,
                    struct error *err)
{
    SCOPED_JSON json_object *by = front_describe_caller(call);
    const struct allow_order order = {hosts, tenant_binding_policy(call->tenant), by};

    return allow_replace(&session->entry, &order, err) < 0 ? sandboxes_explain(session, err) : 0;
}

int sandboxes_pause(const struct http_call *call, struct session *session, bool disk_only,
                    struct error *err)
{
    if (session->entry.is_idle && sandboxes_wake(call, session, err) < 0)
        return -1;
    if (session->entry.state == SANDBOX_PAUSED)
        return sessions_pause(session, disk_only, err);
    const int64_t size = usage_begin_save(session->tenant, session->entry.id, err);
    if (size < 0)
        return -1;
    const int paused = sessions_pause(session, disk_only, err);
    usage_end_save(session->tenant, size);
    return paused < 0 ? sandboxes_explain(session, err) : paused;
}

int sandboxes_resume(const struct http_call *call, struct session *session,
                     struct saved_order order, struct error *err)
{
    struct resumer resumer = {session->tenant, exchange_peer(call->x)};

    order.cancel = exchange_gone(call->x);
    order.start = start_paused;
    order.context = &resumer;
    const int resumed = saved_resume(&session->entry, &order, err);
    return resumed < 0 ? sandboxes_explain(session, err) : resumed;
}

static int open_origin(struct session *session, const struct saved_order *order,
                       struct origin_vm *origin, struct error *err)
{
    const bool saves = session->entry.state == SANDBOX_RUNNING;
    const int64_t size = saves ? usage_begin_save(session->tenant, session->entry.id, err) : 0;

    if (size < 0)
        return -1;
    const int status = saved_open_origin(&session->entry, order, origin, err);
    usage_end_save(session->tenant, size);
    return status;
}

int sandboxes_fork(const struct http_call *call, struct session *session, struct saved_order order,
                   size_t count, fork_visitor *visit, void *context, struct error *err)
{
    SCOPED_JSON json_object *note = store_note(&session->entry, err);
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    const int gone = order.cancel = exchange_gone(call->x);

    if (!note || open_origin(session, &order, &origin, err) < 0)
        return sandboxes_explain(session, err);
    SCOPED(settings_free)
    struct sandbox_request request = repeat_request(call->tenant, &origin, NULL, order.lifetime);
    if (node_check_task(&request, err) < 0)
        return -1;
    SCOPED_FREE struct session_start *starts = memory_new(count, sizeof(*starts));
    for (size_t i = 0; i < count; i++) {
        starts[i] =
            new_start(call->tenant, exchange_peer(call->x), &request, spec_part(note, "config"));
        sessions_launch(&starts[i], gone);
    }
    for (size_t i = 0; i < count; i++) {
        SCOPED_SESSION struct session fork = SESSION_NONE;
        const bool started = sessions_await(&starts[i], gone, &fork, err) == 0;

        visit(context, started ? &fork : NULL, err);
        start_free(&starts[i]);
    }
    return 0;
}

int sandboxes_snapshot(struct session *session, const char *name, struct session *replaced,
                       bool disk_only, char id[SANDBOX_ID_SIZE], struct error *err)
{
    if (name && (!*name || strlen(name) > SNAPSHOT_NAME_MAX))
        return fail(err, ERROR_BAD_REQUEST, "'name' must have 1 to %d bytes", SNAPSHOT_NAME_MAX);
    const int64_t size = usage_begin_save(session->tenant, session->entry.id, err);
    if (size < 0)
        return -1;
    const int status =
        sessions_snapshot(session, name, replaced ? replaced->entry.id : NULL, disk_only, id, err);
    usage_end_save(session->tenant, size);
    if (status < 0)
        return sandboxes_explain(session, err);
    if (replaced && sessions_kill(replaced, "removed", NULL, err) < 0 &&
        err->code != ERROR_NOT_FOUND && err->code != ERROR_SESSION_ENDED)
        return fail_within(err, "the snapshot %s was kept, but %s still has its name too", id,
                           replaced->entry.id);
    return 0;
}
