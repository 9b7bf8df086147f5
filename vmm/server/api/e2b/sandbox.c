#include "vmm/server/api/e2b/sandbox.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/random.h"
#include "vmm/server/api/e2b/interpreter.h"
#include "vmm/server/api/e2b/watchers.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"
#include "vmm/sandbox/run.h"

#define CANCEL_CHECK_INTERVAL (100 * MILLISECOND)

/* Every sandbox whose thread runs, oldest first. That thread holds a reference. */
static struct e2b_sandbox *sandboxes;
static bool stopped;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static int64_t next_serial(void)
{
    static int64_t last;
    HOLD(&lock);

    return last = MAX(calendar_now() / 1000, last + 1);
}

struct e2b_sandbox *e2b_sandbox_new(struct tenant *tenant, const char *peer, json_object *config,
                                    struct error *err)
{
    SCOPED_JSON json_object *taken = config;
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = malloc(sizeof(*sandbox));

    if (!sandbox) {
        (void)fail_memory(err);
        return NULL;
    }
    *sandbox = (struct e2b_sandbox){.tenant = tenant_hold(tenant),
                                    .config = TAKE(taken),
                                    .request = front_request(tenant),
                                    .serial = next_serial(),
                                    .resume_lock = PTHREAD_MUTEX_INITIALIZER,
                                    .holders = 1};
    snprintf(sandbox->peer, sizeof(sandbox->peer), "%s", peer);
    sandbox->request.peer = sandbox->peer;
    sandbox_result_init(&sandbox->result);
    node_tag(sandbox->result.id);
    memcpy(sandbox->id, sandbox->result.id, sizeof(sandbox->id));
    random_hex(sandbox->access_token, 2 * E2B_SANDBOX_TOKEN_SIZE);
    random_hex(sandbox->traffic_token, 2 * E2B_SANDBOX_TOKEN_SIZE);
    if (!(sandbox->interpreter = interpreter_new(err)) || !(sandbox->watchers = watchers_new(err)))
        return NULL;
    /* The access token is tagged too, since some requests of old SDKs carry nothing else. */
    node_tag(sandbox->access_token);
    return TAKE(sandbox);
}

void e2b_sandbox_release(struct e2b_sandbox **reference)
{
    struct e2b_sandbox *sandbox = TAKE(*reference);

    if (!sandbox || --sandbox->holders > 0)
        return;
    watchers_free(&sandbox->watchers);
    interpreter_free(&sandbox->interpreter);
    session_free(&sandbox->session);
    sandbox_result_free(&sandbox->result);
    session_snapshot_release(&sandbox->snapshot);
    json_release(&sandbox->config);
    json_release(&sandbox->variables);
    tenant_release(&sandbox->tenant);
    free(sandbox->env);
    free(sandbox->allow);
    free(sandbox);
}

static int await_capacity(void *context, struct error *err)
{
    struct e2b_sandbox *sandbox = context;

    sandbox->reservation =
        capacity_enter(sandbox->tenant, front_request_memory(&sandbox->request), err);
    return sandbox->reservation ? capacity_await(sandbox->reservation, sandbox->request.cancel, err)
                                : -1;
}

static void mark_opened(void *context)
{
    struct e2b_sandbox *sandbox = context;

    HOLD(&lock);
    sandbox->stage = E2B_SANDBOX_OPENED;
    pthread_cond_broadcast(&changed);
}

static void log_end(const struct e2b_sandbox *sandbox)
{
    json_object *details = json_new_object();
    SCOPED_JSON json_object *summary = sandbox_result_summary(&sandbox->result);

    json_set_text(details, "id", sandbox->id);
    json_set_text(details, "key", sandbox->tenant->name);
    json_set_text(details, "status", json_get_text(summary, "status"));
    json_set_text(details, "error", error_code_name(sandbox->result.error.code));
    log_event("session", details);
}

static void *sandbox_main(void *context)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = context;

    sandbox_run(&sandbox->request, &sandbox->result);
    capacity_leave(&sandbox->reservation);
    log_end(sandbox);

    pthread_mutex_lock(&lock);
    struct e2b_sandbox **slot = &sandboxes;
    while (*slot != sandbox)
        slot = &(*slot)->next;
    *slot = sandbox->next;
    sandbox->stage = E2B_SANDBOX_GONE;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

bool e2b_sandbox_is_owned_by(const struct e2b_sandbox *sandbox, const struct tenant *tenant)
{
    return !strcmp(tenant->id, sandbox->tenant->id);
}

struct session_facts e2b_sandbox_facts(const struct e2b_sandbox *sandbox)
{
    return sandbox->kind == E2B_SANDBOX_RUNNING ? session_facts(sandbox->session) : sandbox->facts;
}

struct e2b_sandbox *e2b_sandbox_hold(struct e2b_sandbox *sandbox)
{
    sandbox->holders++;
    return sandbox;
}

/* Registers the sandbox and starts its thread. Returns a reference to it, or to the earlier sandbox
 * of which it is a retry. */
static struct e2b_sandbox *register_and_start(struct e2b_sandbox *sandbox, struct error *err)
{
    HOLD(&lock);
    struct e2b_sandbox **slot = &sandboxes;

    if (stopped) {
        error_set(err, ERROR_DRAINING, "the server is shutting down");
        return NULL;
    }
    for (; *slot; slot = &(*slot)->next) {
        if (!e2b_sandbox_is_owned_by(*slot, sandbox->tenant))
            continue;
        sandbox->request.open_sessions++;
        if (!*sandbox->retry_key.hex || strcmp(sandbox->retry_key.hex, (*slot)->retry_key.hex) != 0)
            continue;
        if (!strcmp(sandbox->config_hash.hex, (*slot)->config_hash.hex))
            return e2b_sandbox_hold(*slot);
        error_set(err, ERROR_CONFLICT, "this Idempotency-Key was used for a different request");
        return NULL;
    }
    sandbox->request.session = sandbox->session;
    sandbox->request.cancel = session_cancel_fd(sandbox->session);
    sandbox->request.before_vm = await_capacity;
    sandbox->request.on_start = mark_opened;
    sandbox->request.context = sandbox;
    if (thread_start(sandbox_main, sandbox, err) < 0)
        return NULL;
    *slot = e2b_sandbox_hold(sandbox);
    return e2b_sandbox_hold(sandbox);
}

static int explain_failure(const struct e2b_sandbox *sandbox, struct error *err)
{
    const struct sandbox_result *result = &sandbox->result;
    json_object *denial = result->denials ? json_object_array_get_idx(result->denials, 0) : NULL;
    const char *rule = json_get_text(denial, "rule");

    if (!result->error.code)
        return fail(err, ERROR_CONFLICT, "the sandbox ended as soon as it had started");
    *err = result->error;
    if (result->status == STATUS_DENIED)
        err->code = rule && !strcmp(rule, "sessions.max") ? ERROR_QUOTA_EXCEEDED : ERROR_DENIED;
    return -1;
}

int e2b_sandbox_launch(struct e2b_sandbox **sandbox, struct error *err)
{
    struct e2b_sandbox *entered = register_and_start(*sandbox, err);

    if (!entered)
        return -1;
    e2b_sandbox_release(sandbox);
    *sandbox = entered;
    return 0;
}

int e2b_sandbox_await(struct e2b_sandbox *sandbox, int cancel, struct error *err)
{
    HOLD(&lock);

    while (sandbox->stage == E2B_SANDBOX_STARTING && fd_wait(cancel, POLLIN, clock_now()) < 0)
        condition_wait(&changed, &lock, clock_now() + CANCEL_CHECK_INTERVAL);
    if (sandbox->stage != E2B_SANDBOX_STARTING)
        return sandbox->stage == E2B_SANDBOX_GONE ? explain_failure(sandbox, err) : 0;
    /* With an idempotency key, a retry can still claim it. */
    if (!*sandbox->retry_key.hex)
        session_close(sandbox->session, "abandoned");
    return fail(err, ERROR_CLIENT_GONE, "the client left before its sandbox had started");
}

void e2b_sandbox_kill(struct e2b_sandbox *sandbox)
{
    session_close(sandbox->session, "killed");
    HOLD(&lock);
    while (sandbox->stage != E2B_SANDBOX_GONE)
        pthread_cond_wait(&changed, &lock);
}

/* It takes no session's lock, which may be held while the audit log is slow. */
static bool is_open(const struct e2b_sandbox *sandbox)
{
    return sandbox->stage == E2B_SANDBOX_OPENED && session_is_open(sandbox->session);
}

struct e2b_sandbox *e2b_sandbox_find(bool (*matches)(const struct e2b_sandbox *sandbox,
                                                     const void *wanted),
                                     const void *wanted)
{
    struct e2b_sandbox *found = NULL;

    HOLD(&lock);
    for (struct e2b_sandbox *each = sandboxes; each && !found; each = each->next) {
        if (is_open(each) && matches(each, wanted))
            found = e2b_sandbox_hold(each);
    }
    return found;
}

static bool has_id(const struct e2b_sandbox *sandbox, const void *id)
{
    return !strcmp(sandbox->id, id);
}

struct e2b_sandbox *e2b_sandbox_find_id(const char *id)
{
    return e2b_sandbox_find(has_id, id);
}

static size_t count_sandboxes(const struct e2b_sandbox *first)
{
    size_t count = 0;

    for (; first; first = first->next)
        count++;
    return count;
}

struct e2b_sandbox **e2b_sandbox_gather(struct e2b_sandbox *first, const struct tenant *tenant,
                                        struct error *err)
{
    struct e2b_sandbox **list = calloc(count_sandboxes(first) + 1, sizeof(struct e2b_sandbox *));
    size_t count = 0;

    for (struct e2b_sandbox *each = first; list && each; each = each->next) {
        if (!tenant || (e2b_sandbox_is_owned_by(each, tenant) &&
                        (each->kind != E2B_SANDBOX_RUNNING || is_open(each))))
            list[count++] = e2b_sandbox_hold(each);
    }
    if (!list)
        (void)fail_memory(err);
    return list;
}

struct e2b_sandbox **e2b_sandbox_list(const struct tenant *tenant, struct error *err)
{
    HOLD(&lock);

    return e2b_sandbox_gather(sandboxes, tenant, err);
}

void e2b_sandbox_list_release(struct e2b_sandbox ***list)
{
    for (struct e2b_sandbox **each = *list; each && *each; each++)
        e2b_sandbox_release(each);
    free(TAKE(*list));
}

void e2b_sandboxes_tick(void)
{
    struct error ignored;
    SCOPED(e2b_sandbox_list_release) struct e2b_sandbox **all = e2b_sandbox_list(NULL, &ignored);

    for (struct e2b_sandbox **each = all; each && *each; each++) {
        SCOPED_TENANT struct tenant *now = tenants_find((*each)->tenant->id);
        if (!now || now->policy->sessions_max == 0)
            session_close((*each)->session, "revoked");
    }
}

/* An idle session would outlast any drain, so only their teardown is waited for. */
size_t e2b_sandboxes_busy(void)
{
    HOLD(&lock);
    return stopped ? count_sandboxes(sandboxes) : 0;
}

void e2b_sandboxes_stop(void)
{
    HOLD(&lock);
    stopped = true;
    for (const struct e2b_sandbox *each = sandboxes; each; each = each->next)
        session_close(each->session, "shutdown");
}

void e2b_sandboxes_metrics(struct buffer *page)
{
    pthread_mutex_lock(&lock);
    const size_t count = count_sandboxes(sandboxes);
    pthread_mutex_unlock(&lock);
    metrics_print_gauge(page, "mayfly_sessions", "Sessions that are starting or open.", count);
}
