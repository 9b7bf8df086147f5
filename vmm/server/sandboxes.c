#include "vmm/server/sandboxes.h"

#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/node.h"
#include "vmm/server/usage.h"

#define TOKEN_DIGITS 64
/* A "snapshot_name" is made of its key's id and its own name. */
#define SNAPSHOT_NAME_FORMAT "%s/%s"
/* A supervisor closes its connections a moment before its folder says why. */
#define SETTLE_TIMEOUT (60 * SECOND)
#define SETTLE_INTERVAL_MS 5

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

int sandboxes_explain(struct session *session, struct error *err)
{
    if (err->code != ERROR_SESSION_ENDED || store_refresh(&session->entry, err) < 0)
        return -1;
    if (session->entry.state == SANDBOX_PAUSED)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused: resume it or connect to it first");
    return fail_no_sandbox(session->entry.id, err);
}

/* Variables are left out: they may be secrets, and the note is a file. The supervisor keeps them.
 * The engine, the image and the VM's size are those of the saved VM. */
static json_object *save_settings(const struct sandbox_request *request)
{
    json_object *settings = json_new_object();

    json_set_text(settings, "task", request->task);
    json_set_text(settings, "user", request->user);
    json_set_text(settings, "workdir", request->workdir);
    json_set_int(settings, "timeout", request->timeout);
    json_set_int(settings, "cpu_time", request->cpu_time);
    json_set_flag(settings, "pauses", request->session.pauses);
    json_set_flag(settings, "no_egress", request->requested_egress.none);
    json_set(settings, "allow", json_new_text_array(request->requested_egress.allow));
    json_set(settings, "secrets", json_new_text_array(request->requested_egress.secrets));
    json_set(settings, "labels", json_new_text_array(request->labels));
    return settings;
}

/* NULL for an empty list. */
static const char **load_list(json_object *settings, const char *key)
{
    json_object *list = json_get(settings, key, json_type_array);

    return json_length(list) ? json_text_list(list, 0) : NULL;
}

/* The request borrows strings from `settings`. free_lists() must follow. */
static struct sandbox_request load_settings(const struct http_call *call, json_object *settings,
                                            const struct origin_vm *origin, int64_t lifetime)
{
    struct sandbox_request request = front_request(call->tenant);

    request.task = json_get_text(settings, "task");
    request.user = json_get_text(settings, "user");
    request.workdir = json_get_text(settings, "workdir");
    request.timeout = spec_number(settings, "timeout");
    request.cpu_time = spec_number(settings, "cpu_time");
    request.session.pauses = json_get_flag(settings, "pauses");
    request.requested_egress.none = json_get_flag(settings, "no_egress");
    request.requested_egress.allow = load_list(settings, "allow");
    request.requested_egress.secrets = load_list(settings, "secrets");
    request.labels = load_list(settings, "labels");
    request.session.expires_in = lifetime;
    sandbox_request_start_from(&request, origin);
    return request;
}

static void free_lists(struct sandbox_request *request)
{
    free((void *)request->requested_egress.allow);
    free((void *)request->requested_egress.secrets);
    free((void *)request->labels);
}

/* Takes `settings`, and copies `config`. The note has no index yet. */
static json_object *new_note(const struct tenant *tenant, json_object *settings,
                             json_object *config)
{
    json_object *note = sessions_new_note(tenant);

    json_set(note, "settings", settings);
    json_set(note, "config", json_copy(config));
    return note;
}

/* A folder that is being removed may have lost its note. Never take that for empty settings, which
 * would ask for all the egress that the policy allows. */
static json_object *read_note(const struct session *session, struct error *err)
{
    SCOPED_JSON json_object *note = store_note(&session->entry, err);

    if (note && !spec_part(note, "settings")) {
        (void)fail_no_sandbox(session->entry.id, err);
        return NULL;
    }
    return TAKE(note);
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

/* A sandbox that is to pause at its expiry is refused now if it could not be saved then. */
static int check_request(const struct sandbox_request *request, struct error *err)
{
    const struct policy *policy = request->policy;
    struct engine_choice choice;

    if (node_check_task(request, err) < 0)
        return -1;
    if (!request->session.pauses)
        return 0;
    if (engine_choose(names_find(&policy->engines, "kvm") < 0 ? "qemu" : request->engine, &choice,
                      err) < 0)
        return -1;
    return spec_check_saving(policy, choice.engine, err);
}

/* The attempt owns its note, which start_free() releases. */
static struct session_start new_start(const struct http_call *call,
                                      const struct sandbox_request *request, json_object *config)
{
    struct session_start start = {call->tenant, .request = *request};

    start.request.peer = exchange_peer(call->x);
    start.request.session.wanted = true;
    start.request.session.note = new_note(call->tenant, save_settings(request), config);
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
    SCOPED(start_free) struct session_start start = new_start(call, request, config);
    const int gone = exchange_gone(call->x);

    if (check_request(request, err) < 0 ||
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
                         struct origin_vm *origin, json_object **note, struct error *err)
{
    *note = read_note(snapshot, err);
    if (!*note || sessions_open_origin(snapshot, origin, err) < 0)
        return -1;
    json_object *settings = spec_part(*note, "settings");
    request->user = request->user ? request->user : json_get_text(settings, "user");
    request->workdir = request->workdir ? request->workdir : json_get_text(settings, "workdir");
    sandbox_request_start_from(request, origin);
    return 0;
}

static int extend(const struct http_call *call, struct session *session, int64_t lifetime,
                  bool only_later, struct error *err)
{
    json_object *request = json_new_object();

    json_set_int(request, "timeout", lifetime);
    json_set_flag(request, "only_later", only_later);
    return client_do(&CLIENT_OF(&session->entry, exchange_gone(call->x)), "extend", request, err);
}

int sandboxes_set_lifetime(const struct http_call *call, struct session *session, int64_t lifetime,
                           struct error *err)
{
    struct error ignored;

    if (extend(call, session, lifetime, false, err) < 0)
        return sandboxes_explain(session, err);
    /* With a short lifetime it may have gone already, which is no failure. */
    if (store_refresh(&session->entry, &ignored) < 0)
        session->entry.expires = calendar_now();
    return 0;
}

int sandboxes_pause(struct session *session, struct error *err)
{
    if (session->entry.state == SANDBOX_PAUSED)
        return 0;
    const int64_t size = usage_begin_save(session->tenant, session->entry.id, err);
    if (size < 0)
        return -1;
    const int status = sessions_pause(session, err);
    usage_end_save(session->tenant, size);
    if (status == 0)
        return store_refresh(&session->entry, err) < 0 ? -1 : 1;
    /* Another call may have paused it first. */
    sandboxes_explain(session, err);
    return session->entry.state == SANDBOX_PAUSED ? 0 : -1;
}

/* The session's entry is locked. A resume is completed even if the client leaves. */
static int start_again(const struct http_call *call, struct session *paused, int64_t lifetime,
                       struct error *err)
{
    SCOPED_JSON json_object *note = read_note(paused, err);
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_SESSION struct session resumed = SESSION_NONE;

    if (!note || store_open_origin(&paused->entry, &origin, err) < 0)
        return -1;
    SCOPED(free_lists)
    struct sandbox_request request =
        load_settings(call, spec_part(note, "settings"), &origin, lifetime);
    request.session.resumes = &paused->entry;
    if (check_request(&request, err) < 0)
        return -1;
    SCOPED(start_free) struct session_start start = new_start(call, &request, NULL);
    sessions_launch(&start, -1);
    if (sessions_await(&start, -1, &resumed, err) < 0)
        return -1;
    session_close(paused);
    *paused = resumed;
    resumed = SESSION_NONE;
    return 1;
}

/* If the sandbox is being paused, "extend" waits for that and then fails, and the next round
 * resumes it. */
int sandboxes_resume(const struct http_call *call, struct session *session, int64_t lifetime,
                     struct error *err)
{
    int64_t deadline = NO_DEADLINE;

    do {
        const int paused = store_lock_saved(&session->entry, exchange_gone(call->x), err);
        if (paused != 0)
            return paused < 0 ? -1 : start_again(call, session, lifetime, err);
        if (extend(call, session, lifetime, true, err) == 0)
            return store_refresh(&session->entry, err);
        deadline = MIN(deadline, clock_now() + SETTLE_TIMEOUT);
        poll(NULL, 0, SETTLE_INTERVAL_MS);
    } while (err->code == ERROR_SESSION_ENDED && clock_now() < deadline);
    return sandboxes_explain(session, err);
}

int sandboxes_fork(const struct http_call *call, struct session *session, int64_t lifetime,
                   size_t count, fork_visitor *visit, void *context, struct error *err)
{
    SCOPED_JSON json_object *note = read_note(session, err);
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    const int gone = exchange_gone(call->x);

    if (!note || sessions_open_origin(session, &origin, err) < 0)
        return sandboxes_explain(session, err);
    SCOPED(free_lists)
    struct sandbox_request request =
        load_settings(call, spec_part(note, "settings"), &origin, lifetime);
    if (check_request(&request, err) < 0)
        return -1;
    SCOPED_FREE struct session_start *starts = memory_new(count, sizeof(*starts));
    for (size_t i = 0; i < count; i++) {
        starts[i] = new_start(call, &request, spec_part(note, "config"));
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

int sandboxes_snapshot(struct session *session, const char *name, char id[SANDBOX_ID_SIZE],
                       struct error *err)
{
    if (name && (!*name || strlen(name) > SNAPSHOT_NAME_MAX))
        return fail(err, ERROR_BAD_REQUEST, "'name' must have 1 to %d bytes", SNAPSHOT_NAME_MAX);
    SCOPED_JSON json_object *source = read_note(session, err);
    if (!source)
        return -1;
    SCOPED_JSON json_object *note = new_note(
        session->tenant, json_copy(spec_part(source, "settings")), spec_part(source, "config"));
    if (name) {
        SCOPED_FREE char *full_name = text_format(SNAPSHOT_NAME_FORMAT, session->tenant->id, name);
        json_set(note, "index", json_new_object());
        json_set_text(spec_part(note, "index"), "snapshot_name", full_name);
    }
    return sessions_snapshot(session, name, note, id, err) < 0 ? sandboxes_explain(session, err)
                                                               : 0;
}
