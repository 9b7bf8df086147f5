/* The control plane: creating, finding and ending sandboxes. */
#include "vmm/server/api/e2b/lifecycle.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/interpreter.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/saving.h"
#include "vmm/server/api/e2b/snapshot_store.h"

/* The SDKs enable features by this version. Every feature up to it works here. */
#define ENVD_VERSION "0.6.4"
/* A client that has not been given E2B_SANDBOX_URL sends its data to this domain, which by RFC 6761
 * never resolves. With no domain, the data would go to E2B's own. */
#define DOMAIN "set-e2b-sandbox-url.invalid"

json_object *lifecycle_read(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = exchange_read_json(call->x, err);

    return body && front_renew_key(call, err) == 0 ? TAKE(body) : NULL;
}

static struct e2b_sandbox *find_running(const struct http_call *call)
{
    struct e2b_sandbox *sandbox = e2b_sandbox_find_id(call->parameters[0]);

    if (sandbox && !e2b_sandbox_is_owned_by(sandbox, call->tenant))
        e2b_sandbox_release(&sandbox);
    return sandbox;
}

struct e2b_sandbox *lifecycle_find(const struct http_call *call, struct error *err)
{
    struct e2b_sandbox *sandbox = find_running(call);

    if (!sandbox)
        sandbox = snapshot_store_find(call->tenant, E2B_SANDBOX_PAUSED, call->parameters[0]);
    /* It may have been resumed between those two look-ups. */
    if (!sandbox)
        sandbox = find_running(call);
    if (!sandbox)
        error_set(err, ERROR_NOT_FOUND, "the sandbox '%.80s' was not found", call->parameters[0]);
    return sandbox;
}

json_object *lifecycle_about(const struct e2b_sandbox *sandbox, bool with_tokens)
{
    const struct session_facts facts = e2b_sandbox_facts(sandbox);
    json_object *metadata = json_copy(json_get(sandbox->config, "metadata", json_type_object));
    json_object *about = json_new_object();

    json_set_text(about, "sandboxID", sandbox->id);
    json_set_text(about, "templateID", sandbox->template);
    json_set_text(about, "alias", sandbox->template);
    json_set_text(about, "clientID", "mayfly");
    json_set_text(about, "envdVersion", ENVD_VERSION);
    json_set_text(about, "state", sandbox->kind == E2B_SANDBOX_RUNNING ? "running" : "paused");
    json_set_text(about, "startedAt", calendar_format(facts.started_at).text);
    json_set_text(about, "endAt", calendar_format(facts.ends_at).text);
    json_set_int(about, "cpuCount", facts.vm_size.cpus);
    json_set_int(about, "memoryMB", (int64_t)(facts.vm_size.memory / MIB));
    json_set_int(about, "diskSizeMB", (int64_t)(facts.vm_size.disk / MIB));
    json_set(about, "metadata", metadata ? metadata : json_new_object());
    if (with_tokens) {
        json_set_text(about, "domain", service.sandbox_domain ? service.sandbox_domain : DOMAIN);
        json_set_text(about, "envdAccessToken", sandbox->access_token);
        json_set_text(about, "trafficAccessToken", sandbox->traffic_token);
    }
    return about;
}

/* Inherits the snapshot's contexts and variables. The new request's variables take precedence. */
static int inherit(struct e2b_sandbox *sandbox, const struct e2b_sandbox *saved, struct error *err)
{
    json_object *earlier = json_get(saved->config, "envVars", json_type_object);
    json_object *own;

    if (member_map(sandbox->config, "envVars", &own, err) < 0)
        return -1;
    json_object *merged = earlier ? json_copy(earlier) : json_new_object();
    if (own) {
        json_object_object_foreach (own, name, value) {
            json_set(merged, name, json_object_get(value));
        }
    }
    json_set(sandbox->config, "envVars", merged);
    return interpreter_inherit(sandbox->interpreter, saved->interpreter, err);
}

int lifecycle_create(struct http_call *call, struct error *err)
{
    const char *key = exchange_header(call->x, "Idempotency-Key");
    json_object *config = lifecycle_read(call, err);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        config ? e2b_sandbox_new(call->tenant, exchange_peer(call->x), config, err) : NULL;
    size_t size;

    if (!sandbox)
        return -1;
    if (key) {
        const char *text = json_format(config, false, &size);
        sandbox->config_hash = sha256_of(text, size);
        sandbox->retry_key = sha256_of(key, strlen(key));
    }
    SCOPED_E2B_SANDBOX struct e2b_sandbox *saved = snapshot_store_find(
        call->tenant, E2B_SANDBOX_SNAPSHOT, json_get_text(config, "templateID"));
    if ((saved && inherit(sandbox, saved, err) < 0) ||
        creation_read(sandbox, saved ? saved->snapshot : NULL, err) < 0 ||
        e2b_sandbox_launch(&sandbox, err) < 0 ||
        e2b_sandbox_await(sandbox, exchange_gone(call->x), err) < 0)
        return -1;
    exchange_reply_json(call->x, 201, lifecycle_about(sandbox, true));
    return 0;
}

static int set_timeout(const struct e2b_sandbox *sandbox, int64_t timeout, bool only_later,
                       struct error *err)
{
    if (sandbox->kind != E2B_SANDBOX_RUNNING)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused: connect to it first");
    if (session_set_timeout(sandbox->session, timeout, only_later, err) < 0)
        return fail(err, ERROR_NOT_FOUND, "the sandbox '%s' was not found", sandbox->id);
    return 0;
}

int lifecycle_connect(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = body ? lifecycle_find(call, err) : NULL;
    int64_t timeout;

    if (!sandbox || creation_timeout(body, &timeout, err) < 0)
        return -1;
    if (sandbox->kind == E2B_SANDBOX_PAUSED) {
        if (creation_check_memory(body, "memory", err) == 0 &&
            saving_resume(&sandbox, call, timeout, err) == 0) {
            exchange_reply_json(call->x, 201, lifecycle_about(sandbox, true));
            return 0;
        }
        /* Another call may have resumed it first. */
        e2b_sandbox_release(&sandbox);
        if (err->code != ERROR_NOT_FOUND || !(sandbox = lifecycle_find(call, err)))
            return -1;
    }
    if (set_timeout(sandbox, timeout, true, err) < 0)
        return -1;
    exchange_reply_json(call->x, 200, lifecycle_about(sandbox, true));
    return 0;
}

int lifecycle_set_timeout(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = body ? lifecycle_find(call, err) : NULL;
    int64_t timeout;

    if (!sandbox || creation_timeout(body, &timeout, err) < 0)
        return -1;
    if (!member_find(body, "timeout"))
        return fail(err, ERROR_BAD_REQUEST, "'timeout' is missing");
    if (set_timeout(sandbox, timeout, false, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int lifecycle_describe(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = lifecycle_find(call, err);

    if (!sandbox)
        return -1;
    exchange_reply_json(call->x, 200, lifecycle_about(sandbox, true));
    return 0;
}

int lifecycle_kill(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = lifecycle_find(call, err);

    if (!sandbox)
        return -1;
    /* It may be paused or resumed meanwhile, and is then found again as another struct. */
    for (struct error gone; sandbox; sandbox = lifecycle_find(call, &gone)) {
        if (sandbox->kind == E2B_SANDBOX_RUNNING) {
            e2b_sandbox_kill(sandbox);
        } else {
            HOLD(&sandbox->resume_lock);
            snapshot_store_remove(sandbox, "killed");
        }
        e2b_sandbox_release(&sandbox);
    }
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int query_number(const struct exchange *x, const char *name, int64_t *number, struct error *err)
{
    const char *text = exchange_query(x, name);

    if (text && !digits_parse(text, INT64_MAX, number))
        return fail(err, ERROR_BAD_REQUEST, "'%s' must be a whole number", name);
    return 0;
}

static json_object *describe_sample(const struct session_sample *sample, struct vm_size vm_size)
{
    json_object *metric = json_new_object();
    char percent[16];

    snprintf(percent, sizeof(percent), "%.2f", sample->cpu_percent);
    json_set_text(metric, "timestamp", calendar_format(sample->time).text);
    json_set_int(metric, "timestampUnix", sample->time / SECOND);
    json_set_int(metric, "cpuCount", vm_size.cpus);
    json_set(metric, "cpuUsedPct", json_object_new_double_s(sample->cpu_percent, percent));
    json_set_int(metric, "memUsed", (int64_t)sample->usage.memory);
    json_set_int(metric, "memCache", (int64_t)sample->usage.cache);
    json_set_int(metric, "memTotal", (int64_t)vm_size.memory);
    json_set_int(metric, "diskUsed", (int64_t)sample->usage.disk);
    json_set_int(metric, "diskTotal", (int64_t)vm_size.disk);
    return metric;
}

int lifecycle_metrics(struct http_call *call, struct error *err)
{
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox = lifecycle_find(call, err);
    struct session_sample samples[SESSION_SAMPLES_MAX];
    int64_t start = 0;
    int64_t end = INT64_MAX;

    if (!sandbox || query_number(call->x, "start", &start, err) < 0 ||
        query_number(call->x, "end", &end, err) < 0)
        return -1;
    const struct vm_size vm_size = e2b_sandbox_facts(sandbox).vm_size;
    const size_t count = sandbox->session ? session_samples(sandbox->session, samples) : 0;
    json_object *list = json_new_array();
    for (size_t i = 0; i < count; i++) {
        if (samples[i].time / SECOND >= start && samples[i].time / SECOND <= end)
            json_append(list, describe_sample(&samples[i], vm_size));
    }
    exchange_reply_json(call->x, 200, list);
    return 0;
}
