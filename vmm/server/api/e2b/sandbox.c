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
#include "vmm/supervisor/supervisor.h"

#define CANCEL_CHECK_INTERVAL (100 * MILLISECOND)

/* Every box whose thread runs, oldest first. That thread holds a reference. */
static struct box *boxes;
static bool stopped;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static int64_t next_serial(void)
{
    static int64_t last;
    HOLD(&lock);

    return last = MAX(calendar_now() / 1000, last + 1);
}

struct box *box_new(struct tenant *tenant, const char *peer, json_object *order, struct error *err)
{
    SCOPED_JSON json_object *taken = order;
    SCOPED_BOX struct box *box = malloc(sizeof(*box));

    if (!box) {
        (void)fail_memory(err);
        return NULL;
    }
    *box = (struct box){.tenant = tenant_hold(tenant),
                        .order = TAKE(taken),
                        .request = front_request(tenant),
                        .serial = next_serial(),
                        .turn = PTHREAD_MUTEX_INITIALIZER,
                        .holders = 1};
    snprintf(box->peer, sizeof(box->peer), "%s", peer);
    box->request.peer = box->peer;
    sandbox_result_init(&box->result);
    node_tag(box->result.id);
    memcpy(box->id, box->result.id, sizeof(box->id));
    random_hex(box->access_token, 2 * BOX_TOKEN_SIZE);
    random_hex(box->traffic_token, 2 * BOX_TOKEN_SIZE);
    if (!(box->interpreter = interpreter_new(err)) || !(box->watchers = watchers_new(err)))
        return NULL;
    /* Some requests of old SDKs carry only this. */
    node_tag(box->access_token);
    return TAKE(box);
}

void box_release(struct box **reference)
{
    struct box *box = TAKE(*reference);

    if (!box || --box->holders > 0)
        return;
    watchers_free(&box->watchers);
    interpreter_free(&box->interpreter);
    session_free(&box->session);
    sandbox_result_free(&box->result);
    session_snapshot_release(&box->snapshot);
    json_release(&box->order);
    json_release(&box->variables);
    tenant_release(&box->tenant);
    free(box->env);
    free(box->allow);
    free(box);
}

static int await_room(void *context, struct error *err)
{
    struct box *box = context;

    box->ticket = capacity_enter(box->tenant, front_request_memory(&box->request), err);
    return box->ticket ? capacity_await(box->ticket, box->request.cancel, err) : -1;
}

static void announce(void *context)
{
    struct box *box = context;

    HOLD(&lock);
    box->stage = BOX_OPENED;
    pthread_cond_broadcast(&changed);
}

static void log_end(const struct box *box)
{
    json_object *details = json_new_object();
    SCOPED_JSON json_object *summary = sandbox_result_summary(&box->result);

    json_set_text(details, "id", box->id);
    json_set_text(details, "key", box->tenant->name);
    json_set_text(details, "status", json_get_text(summary, "status"));
    json_set_text(details, "error", box->result.error.code);
    log_event("session", details);
}

static void *run(void *context)
{
    SCOPED_BOX struct box *box = context;

    sandbox_run(&box->request, &box->result);
    capacity_leave(&box->ticket);
    log_end(box);

    pthread_mutex_lock(&lock);
    struct box **slot = &boxes;
    while (*slot != box)
        slot = &(*slot)->next;
    *slot = box->next;
    box->stage = BOX_GONE;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

bool box_is_owned_by(const struct box *box, const struct tenant *tenant)
{
    return !strcmp(tenant->id, box->tenant->id);
}

struct session_facts box_facts(const struct box *box)
{
    return box->kind == BOX_RUNNING ? session_facts(box->session) : box->facts;
}

struct box *box_hold(struct box *box)
{
    box->holders++;
    return box;
}

/* Returns a reference to `box`, or to the one of which it is a retry. */
static struct box *enter(struct box *box, struct error *err)
{
    HOLD(&lock);
    struct box **slot = &boxes;

    if (stopped) {
        error_set(err, "draining", "the server is shutting down");
        return NULL;
    }
    for (; *slot; slot = &(*slot)->next) {
        if (!box_is_owned_by(*slot, box->tenant))
            continue;
        box->request.open_sessions++;
        if (!*box->retry_key.hex || strcmp(box->retry_key.hex, (*slot)->retry_key.hex) != 0)
            continue;
        if (!strcmp(box->order_hash.hex, (*slot)->order_hash.hex))
            return box_hold(*slot);
        error_set(err, "conflict", "this Idempotency-Key was used for a different request");
        return NULL;
    }
    box->request.session = box->session;
    box->request.cancel = session_cancel_fd(box->session);
    box->request.before_vm = await_room;
    box->request.on_start = announce;
    box->request.context = box;
    if (thread_start(run, box, err) < 0)
        return NULL;
    *slot = box_hold(box);
    return box_hold(box);
}

static int explain_failure(const struct box *box, struct error *err)
{
    const struct sandbox_result *result = &box->result;
    json_object *denial = result->denials ? json_object_array_get_idx(result->denials, 0) : NULL;
    const char *rule = json_get_text(denial, "rule");

    if (!result->error.code)
        return fail(err, "conflict", "the sandbox ended as soon as it had started");
    *err = result->error;
    if (result->status == STATUS_DENIED)
        err->code = rule && !strcmp(rule, "sessions.max") ? "quota_exceeded" : "denied";
    return -1;
}

int box_launch(struct box **box, struct error *err)
{
    struct box *entered = enter(*box, err);

    if (!entered)
        return -1;
    box_release(box);
    *box = entered;
    return 0;
}

int box_await(struct box *box, int cancel, struct error *err)
{
    HOLD(&lock);

    while (box->stage == BOX_STARTING && fd_wait(cancel, POLLIN, clock_now()) < 0)
        condition_wait(&changed, &lock, clock_now() + CANCEL_CHECK_INTERVAL);
    if (box->stage != BOX_STARTING)
        return box->stage == BOX_GONE ? explain_failure(box, err) : 0;
    /* With a key, a retry can still claim it. */
    if (!*box->retry_key.hex)
        session_close(box->session, "abandoned");
    return fail(err, "client_gone", "the client left before its sandbox had started");
}

void box_kill(struct box *box)
{
    session_close(box->session, "killed");
    HOLD(&lock);
    while (box->stage != BOX_GONE)
        pthread_cond_wait(&changed, &lock);
}

/* It takes no session's lock, which may be held while the audit log is slow. */
static bool is_open(const struct box *box)
{
    return box->stage == BOX_OPENED && session_is_open(box->session);
}

struct box *box_find(bool (*matches)(const struct box *box, const void *wanted), const void *wanted)
{
    struct box *found = NULL;

    HOLD(&lock);
    for (struct box *each = boxes; each && !found; each = each->next) {
        if (is_open(each) && matches(each, wanted))
            found = box_hold(each);
    }
    return found;
}

static bool has_id(const struct box *box, const void *id)
{
    return !strcmp(box->id, id);
}

struct box *box_find_id(const char *id)
{
    return box_find(has_id, id);
}

static size_t count_boxes(const struct box *first)
{
    size_t count = 0;

    for (; first; first = first->next)
        count++;
    return count;
}

struct box **box_gather(struct box *first, const struct tenant *tenant, struct error *err)
{
    struct box **list = calloc(count_boxes(first) + 1, sizeof(struct box *));
    size_t count = 0;

    for (struct box *each = first; list && each; each = each->next) {
        if (!tenant ||
            (box_is_owned_by(each, tenant) && (each->kind != BOX_RUNNING || is_open(each))))
            list[count++] = box_hold(each);
    }
    if (!list)
        (void)fail_memory(err);
    return list;
}

struct box **box_list(const struct tenant *tenant, struct error *err)
{
    HOLD(&lock);

    return box_gather(boxes, tenant, err);
}

void box_list_release(struct box ***list)
{
    for (struct box **each = *list; each && *each; each++)
        box_release(each);
    free(TAKE(*list));
}

void boxes_tick(void)
{
    struct error ignored;
    SCOPED(box_list_release) struct box **all = box_list(NULL, &ignored);

    for (struct box **each = all; each && *each; each++) {
        SCOPED_TENANT struct tenant *now = tenants_find((*each)->tenant->id);
        if (!now || now->policy->sessions_max == 0)
            session_close((*each)->session, "revoked");
    }
}

/* An idle session would outlast any drain, so only their teardown is waited for. */
size_t boxes_busy(void)
{
    HOLD(&lock);
    return stopped ? count_boxes(boxes) : 0;
}

void boxes_stop(void)
{
    HOLD(&lock);
    stopped = true;
    for (const struct box *each = boxes; each; each = each->next)
        session_close(each->session, "shutdown");
}

void boxes_metrics(struct buffer *page)
{
    pthread_mutex_lock(&lock);
    const size_t count = count_boxes(boxes);
    pthread_mutex_unlock(&lock);
    metrics_print_gauge(page, "mayfly_sessions", "Sessions that are starting or open.", count);
}
