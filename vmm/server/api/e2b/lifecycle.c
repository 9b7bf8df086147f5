/* The control plane: creating, finding and ending sandboxes. */
#include "vmm/server/api/e2b/lifecycle.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/templates/start.h"
#include "vmm/server/api/e2b/volumes.h"

/* A client that has not been given E2B_SANDBOX_URL sends its data to this domain, which by RFC 6761
 * never resolves. With no domain, the data would go to E2B's own. */
#define DOMAIN "set-e2b-sandbox-url.invalid"
#define SAMPLES_MAX 720

int lifecycle_find(const struct http_call *call, struct session *session, struct error *err)
{
    return sandboxes_open(session, call->tenant, call->parameters[0], err);
}

const char *lifecycle_template(const struct sandbox_entry *entry, json_object *note)
{
    const char *template = json_get_text(spec_part(note, "config"), "templateID");

    return template ? template : json_get_text(entry->spec, "image");
}

json_object *lifecycle_metadata(const struct sandbox_entry *entry, json_object *note)
{
    json_object *metadata = spec_part(spec_part(note, "config"), "metadata");

    return metadata ? metadata : spec_part(spec_part(entry->spec, "context"), "labels");
}

/* The Python SDK needs both members, even as null. */
static void describe_retention(json_object *about, const struct sandbox_entry *entry)
{
    const int64_t lifetime = spec_number(spec_part(entry->spec, "snapshots"), "lifetime");
    const bool expires = entry->state == SANDBOX_PAUSED && entry->expires != NO_DEADLINE;

    json_set(about, "pausedRetentionSeconds",
             lifetime ? json_object_new_int64(lifetime / SECOND) : NULL);
    json_set_text(about, "expiresAt", expires ? calendar_format(entry->expires).text : NULL);
}

/* The hosts that a sandbox is narrowed to, or NULL if it has all that the policy grants. */
static json_object *narrowed_hosts(const struct sandbox_entry *entry)
{
    json_object *settings = spec_part(entry->spec, "settings");
    json_object *asked = json_get(settings, "allow", json_type_array);
    SCOPED_JSON json_object *grant = store_read(entry->folder, STORE_GRANT, &(struct error){0});
    json_object *changed =
        json_get(grant, "allow", json_type_array) ?: json_get(settings, "changed", json_type_array);

    if (changed)
        return json_copy(changed);
    if (json_get_flag(settings, "no_egress"))
        return json_new_array();
    return json_length(asked) ? json_copy(asked) : NULL;
}

/* Shows what is in force, whichever API has changed it. */
static void describe_network(json_object *about, const struct sandbox_entry *entry,
                             json_object *config)
{
    SCOPED_JSON json_object *hosts = narrowed_hosts(entry);
    const char *mask = json_get_text(config, "host_mask");
    json_object *network = json_new_object();

    if (json_length(hosts))
        json_set(network, "allowOut", json_object_get(hosts));
    if (hosts)
        json_set(network, "denyOut", json_new_text_array((const char *const[]){ALL_TRAFFIC, NULL}));
    if (member_find(config, "private_ports"))
        json_set_flag(network, "allowPublicTraffic", !json_get_flag(config, "private_ports"));
    if (mask)
        json_set_text(network, "maskRequestHost", mask);
    json_set(about, "network", network);
    json_set(about, "allowInternetAccess",
             hosts && !json_length(hosts) ? json_object_new_boolean(false) : NULL);
}

json_object *lifecycle_summary(const struct sandbox_entry *entry, json_object *note)
{
    const struct vm_size size = spec_vm_size(spec_part(entry->spec, "vm"));
    json_object *metadata = json_copy(lifecycle_metadata(entry, note));
    json_object *about = json_new_object();

    json_set_text(about, "sandboxID", entry->id);
    json_set_text(about, "templateID", lifecycle_template(entry, note));
    json_set_text(about, "alias", lifecycle_template(entry, note));
    json_set_text(about, "clientID", "mayfly");
    json_set_text(about, "envdVersion", ENVD_VERSION);
    json_set_text(about, "state", sandbox_state_name(entry->state));
    json_set_text(about, "startedAt", calendar_format(entry->started).text);
    json_set_text(about, "endAt", calendar_format(entry->expires).text);
    json_set_int(about, "cpuCount", size.cpus);
    json_set_int(about, "memoryMB", (int64_t)(size.memory / MIB));
    json_set_int(about, "diskSizeMB", (int64_t)(size.disk / MIB));
    json_set(about, "volumeMounts", volumes_describe_mounts(entry->spec));
    json_set(about, "metadata", metadata ? metadata : json_new_object());
    describe_retention(about, entry);
    return about;
}

json_object *lifecycle_about(const struct session *session, struct error *err)
{
    SCOPED_JSON json_object *note = store_note(&session->entry, err);

    if (!note)
        return NULL;
    json_object *about = lifecycle_summary(&session->entry, note);
    json_object *settings = spec_part(session->entry.spec, "settings");
    json_object *lifecycle = json_new_object();
    json_set_text(lifecycle, "onTimeout", json_get_flag(settings, "pauses") ? "pause" : "kill");
    json_set_flag(lifecycle, "autoResume", json_get_flag(settings, "auto_resume"));
    json_set(about, "lifecycle", lifecycle);
    describe_network(about, &session->entry, spec_part(note, "config"));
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

/* A template is one of the key's snapshots, or one that it has built, or else an image. */
int lifecycle_create(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_CREATION struct creation creation = {0};
    SCOPED_SESSION struct session snapshot = SESSION_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_TEMPLATE_BASE struct template_base built = TEMPLATE_BASE_NONE;
    SCOPED_SESSION struct session session = SESSION_NONE;
    size_t size;

    if (!body || creation_read(&creation, call->tenant, body, err) < 0)
        return -1;
    const char *template = json_get_text(creation.config, "templateID");
    if (sandboxes_find_snapshot(&snapshot, call->tenant, template, err) == 0) {
        creation.request.image = NULL;
        if (sandboxes_start_from(&creation.request, &snapshot, &origin, err) < 0)
            return -1;
    } else if (err->code != ERROR_NOT_FOUND ||
               template_base_open_build(&built, call->tenant, template, true, err) < 0) {
        return -1;
    }
    if (built.is_template)
        template_start_request(&creation, &built);
    const char *text = json_format(body, false, &size);
    if (sandboxes_create(call, &creation.request, creation.config, sha256_of(text, size), &session,
                         err) < 0 ||
        (built.is_template && template_start_commands(call, &session, &built, err) < 0))
        return -1;
    return reply_about(call, 201, &session, err);
}

static int check_same_size(json_object *body, const struct sandbox_entry *entry, struct error *err)
{
    const struct vm_size size = spec_vm_size(spec_part(entry->spec, "vm"));
    struct vm_size asked;

    if (creation_size(body, &asked, err) < 0)
        return -1;
    if ((asked.memory && asked.memory != size.memory) || (asked.cpus && asked.cpus != size.cpus))
        return fail(err, ERROR_NOT_SUPPORTED,
                    "mayfly cannot change a sandbox's size: leave out 'cpuCount' and 'memoryMB'");
    return 0;
}

int lifecycle_connect(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    struct saved_order order = {0};

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_timeout(body, &order.lifetime, err) < 0 ||
        creation_disk_only(body, "memory", &order.disk_only, err) < 0 ||
        check_same_size(body, &session.entry, err) < 0)
        return -1;
    const int resumed = sandboxes_resume(call, &session, order, err);
    return resumed < 0 ? -1 : reply_about(call, resumed ? 201 : 200, &session, err);
}

int lifecycle_set_timeout(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    int64_t timeout;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_timeout(body, &timeout, err) < 0)
        return -1;
    if (!member_find(body, "timeout"))
        return fail(err, ERROR_BAD_REQUEST, "'timeout' is missing");
    if (sandboxes_set_lifetime(call, &session, timeout, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

/* As in E2B, what the body leaves out is no longer restricted, but for the policy. */
int lifecycle_update_network(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_CREATION struct creation update = {.request.policy = call->tenant->policy};
    const struct requested_egress *asked = &update.request.requested_egress;

    if (!body || lifecycle_find(call, &session, err) < 0 ||
        creation_read_update(&update, body, err) < 0)
        return -1;
    const bool is_narrowed = asked->none || (asked->allow && *asked->allow);
    if (sandboxes_allow(call, &session, is_narrowed ? asked->allow : NULL, err) < 0)
        return -1;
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

    if (lifecycle_find(call, &session, err) < 0 || sessions_kill(&session, "killed", NULL, err) < 0)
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
