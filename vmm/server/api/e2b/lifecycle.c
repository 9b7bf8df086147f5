/* The control plane: creating, finding and ending sandboxes. */
#include "vmm/server/api/e2b/lifecycle.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"

/* The SDKs enable features by this version. Every feature up to it works here. */
#define ENVD_VERSION "0.6.4"
/* A client that has not been given E2B_SANDBOX_URL sends its data to this domain, which by RFC 6761
 * never resolves. With no domain, the data would go to E2B's own. */
#define DOMAIN "set-e2b-sandbox-url.invalid"
/* A supervisor closes its connections a moment before its folder says why. */
#define SETTLE_TIMEOUT (60 * SECOND)
#define SETTLE_INTERVAL_MS 5
#define SAMPLES_MAX 720

json_object *lifecycle_read(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = exchange_read_json(call->x, err);

    return body && front_renew_key(call, err) == 0 ? TAKE(body) : NULL;
}

int lifecycle_fail(const struct session *session, struct error *err)
{
    return err->code == ERROR_SESSION_ENDED ? fail_no_sandbox(session->entry.id, err) : -1;
}

int lifecycle_find(const struct http_call *call, struct session *session, struct error *err)
{
    if (sessions_open(session, call->parameters[0], err) < 0)
        return -1;
    if (session->entry.state == SANDBOX_SNAPSHOT ||
        strcmp(session->tenant->id, call->tenant->id) != 0)
        return fail_no_sandbox(call->parameters[0], err);
    return 0;
}

static bool has_name(json_object *index, const void *wanted)
{
    const char *name = json_get_text(index, "snapshot_name");

    return name && !strcmp(name, wanted);
}

int lifecycle_find_snapshot(const struct http_call *call, const char *name,
                            struct session *snapshot, struct error *err)
{
    char id[SANDBOX_ID_SIZE];

    if (!name)
        return 0;
    SCOPED_FREE char *full_name = text_format(SNAPSHOT_NAME_FORMAT, call->tenant->id, name);
    if (sessions_open(snapshot, sessions_search(has_name, full_name, id) ? id : name, err) < 0)
        return err->code == ERROR_NOT_FOUND ? 0 : -1;
    return snapshot->entry.state == SANDBOX_SNAPSHOT &&
           !strcmp(snapshot->tenant->id, call->tenant->id);
}

json_object *lifecycle_summary(const struct sandbox_entry *entry, json_object *config)
{
    const struct vm_size size = spec_vm_size(spec_part(entry->spec, "vm"));
    json_object *metadata = json_object_get(spec_part(config, "metadata"));
    json_object *about = json_new_object();

    json_set_text(about, "sandboxID", entry->id);
    json_set_text(about, "templateID", json_get_text(config, "templateID"));
    json_set_text(about, "alias", json_get_text(config, "templateID"));
    json_set_text(about, "clientID", "mayfly");
    json_set_text(about, "envdVersion", ENVD_VERSION);
    json_set_text(about, "state", sandbox_state_name(entry->state));
    json_set_text(about, "startedAt", calendar_format(entry->started).text);
    json_set_text(about, "endAt", calendar_format(entry->expires).text);
    json_set_int(about, "cpuCount", size.cpus);
    json_set_int(about, "memoryMB", (int64_t)(size.memory / MIB));
    json_set_int(about, "diskSizeMB", (int64_t)(size.disk / MIB));
    json_set(about, "metadata", metadata ? metadata : json_new_object());
    return about;
}

json_object *lifecycle_about(const struct session *session, struct error *err)
{
    SCOPED_JSON json_object *config = creation_stored_config(session, err);

    if (!config) {
        lifecycle_fail(session, err);
        return NULL;
    }
    json_object *about = lifecycle_summary(&session->entry, config);
    json_set_text(about, "domain", service.sandbox_domain ? service.sandbox_domain : DOMAIN);
    json_set_text(about, "envdAccessToken", json_get_text(session->index, "access_token"));
    json_set_text(about, "trafficAccessToken", json_get_text(session->index, "traffic_token"));
    return about;
}

static int reply_about(const struct http_call *call, unsigned status, const struct session *session,
                       struct error *err)
{
    json_object *about = lifecycle_about(session, err);

    if (!about)
        return -1;
    exchange_reply_json(call->x, status, about);
    return 0;
}

static int start_and_reply(const struct http_call *call, struct session_start *start, int gone,
                           struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    sessions_launch(start, gone);
    if (sessions_await(start, gone, &session, err) < 0)
        return -1;
    return reply_about(call, 201, &session, err);
}

int lifecycle_create(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_SESSION struct session snapshot = SESSION_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_CREATION struct creation creation = {0};
    size_t size;

    if (!body)
        return -1;
    const int found =
        lifecycle_find_snapshot(call, json_get_text(body, "templateID"), &snapshot, err);
    if (found < 0 || (found && sessions_open_origin(&snapshot, &origin, err) < 0) ||
        creation_read(&creation, call, body, found ? &origin : NULL, err) < 0)
        return -1;
    const char *text = json_format(body, false, &size);
    creation.start.fingerprint = sha256_of(text, size);
    creation.start.idempotency_key = exchange_header(call->x, "Idempotency-Key");
    return start_and_reply(call, &creation.start, exchange_gone(call->x), err);
}

/* The session's entry is locked. A resume is completed even if the client leaves. */
static int resume(const struct http_call *call, struct session *paused, int64_t timeout,
                  struct error *err)
{
    SCOPED_JSON json_object *config = creation_stored_config(paused, err);
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_CREATION struct creation creation = {0};

    if (!config || store_open_origin(&paused->entry, &origin, err) < 0 ||
        creation_read(&creation, call, config, &origin, err) < 0)
        return lifecycle_fail(paused, err);
    creation.start.request.session.expires_in = timeout;
    creation.start.request.session.resumes = &paused->entry;
    return start_and_reply(call, &creation.start, -1, err);
}

static int extend(const struct http_call *call, const struct session *session, int64_t timeout,
                  bool only_later, struct error *err)
{
    json_object *request = json_new_object();

    json_set_int(request, "timeout", timeout);
    json_set_flag(request, "only_later", only_later);
    return client_do(&CLIENT_OF(&session->entry, exchange_gone(call->x)), "extend", request, err);
}

/* If the sandbox is being paused, "extend" waits for that and then fails, and the next round
 * resumes it. */
int lifecycle_connect(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    int64_t deadline = NO_DEADLINE;
    int64_t timeout;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_timeout(body, &timeout, err) < 0)
        return -1;
    do {
        const int paused = store_lock_saved(&session.entry, exchange_gone(call->x), err);
        if (paused < 0 || (paused && creation_check_memory(body, "memory", err) < 0))
            return -1;
        if (paused)
            return resume(call, &session, timeout, err);
        if (extend(call, &session, timeout, true, err) == 0)
            return store_refresh(&session.entry, err) < 0 ? -1
                                                          : reply_about(call, 200, &session, err);
        deadline = MIN(deadline, clock_now() + SETTLE_TIMEOUT);
        poll(NULL, 0, SETTLE_INTERVAL_MS);
    } while (err->code == ERROR_SESSION_ENDED && clock_now() < deadline);
    return lifecycle_fail(&session, err);
}

int lifecycle_set_timeout(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = lifecycle_read(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    int64_t timeout;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_timeout(body, &timeout, err) < 0)
        return -1;
    if (!member_find(body, "timeout"))
        return fail(err, ERROR_BAD_REQUEST, "'timeout' is missing");
    if (session.entry.state == SANDBOX_PAUSED)
        return fail(err, ERROR_CONFLICT, "the sandbox is paused: connect to it first");
    if (extend(call, &session, timeout, false, err) < 0)
        return lifecycle_fail(&session, err);
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int lifecycle_describe(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    return lifecycle_find(call, &session, err) < 0 ? -1 : reply_about(call, 200, &session, err);
}

int lifecycle_kill(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (lifecycle_find(call, &session, err) < 0 || sessions_kill(&session, "killed", err) < 0)
        return -1;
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

static json_object *describe_sample(json_object *sample, struct vm_size vm_size)
{
    const double claimed = json_object_get_double(json_object_object_get(sample, "cpu_percent"));
    const double busy = claimed > 0 ? MIN(claimed, 100) : 0;
    const int64_t time = spec_number(sample, "time");
    json_object *metric = json_new_object();
    char percent[16];

    snprintf(percent, sizeof(percent), "%.2f", busy);
    json_set_text(metric, "timestamp", calendar_format(time).text);
    json_set_int(metric, "timestampUnix", time / SECOND);
    json_set_int(metric, "cpuCount", vm_size.cpus);
    json_set(metric, "cpuUsedPct", json_object_new_double_s(busy, percent));
    json_set_int(metric, "memUsed", spec_number(sample, "memory"));
    json_set_int(metric, "memCache", spec_number(sample, "cache"));
    json_set_int(metric, "memTotal", (int64_t)vm_size.memory);
    json_set_int(metric, "diskUsed", spec_number(sample, "disk"));
    json_set_int(metric, "diskTotal", (int64_t)vm_size.disk);
    return metric;
}

/* A sandbox that is paused has no supervisor, and so no samples. */
int lifecycle_metrics(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    int64_t start = 0;
    int64_t end = INT64_MAX;

    if (lifecycle_find(call, &session, err) < 0 ||
        query_number(call->x, "start", &start, err) < 0 ||
        query_number(call->x, "end", &end, err) < 0)
        return -1;
    SCOPED_JSON json_object *info =
        client_call(&CLIENT_OF(&session.entry, exchange_gone(call->x)), "info", NULL, err);
    if (!info && err->code != ERROR_SESSION_ENDED)
        return -1;
    const struct vm_size vm_size = spec_vm_size(spec_part(session.entry.spec, "vm"));
    json_object *samples = json_get(info, "samples", json_type_array);
    json_object *list = json_new_array();
    for (size_t i = 0; i < MIN(json_length(samples), SAMPLES_MAX); i++) {
        json_object *sample = json_object_array_get_idx(samples, i);
        const int64_t second = spec_number(sample, "time") / SECOND;
        if (second >= start && second <= end)
            json_append(list, describe_sample(sample, vm_size));
    }
    exchange_reply_json(call->x, 200, list);
    return 0;
}
