#include "vmm/sandbox/allow.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/egress/plan.h"
#include "vmm/sandbox/client.h"
#include "vmm/sandbox/egress_plan.h"
#include "vmm/sandbox/spec.h"

/* A supervisor closes its connections a moment before its folder says why. */
#define SETTLE_TIMEOUT (60 * SECOND)
#define SETTLE_INTERVAL_MS 5

/* Takes `details`. */
static int record(const struct sandbox_entry *entry, const struct allow_order *order,
                  const char *event, json_object *details, struct error *err)
{
    SCOPED_AUDIT struct audit log = AUDIT_NONE;
    SCOPED_JSON json_object *owned = details;

    json_set(details, "by", json_copy(order->by));
    if (spec_open_log(entry->spec, &log, err) < 0)
        return -1;
    return spec_record(entry->spec, &log, event, TAKE(owned), err);
}

static void deny(const struct sandbox_entry *entry, const struct allow_order *order,
                 const char *host, bool has_changed, struct error *err)
{
    json_object *details = json_new_object();

    if (has_changed)
        error_set(err, ERROR_DENIED,
                  "the policy's rules for '%.300s' have changed: pause and resume the sandbox to "
                  "use the new ones",
                  host);
    else
        error_set(err, ERROR_DENIED,
                  "no rule in the policy's egress grants '%.300s' to this sandbox", host);
    json_set_text(details, "verdict", "deny");
    json_set_text(details, "rule", "egress");
    json_set_text(details, "reason", err->message);
    json_set_text(details, "policy", json_get_text(spec_part(entry->spec, "policy"), "path"));
    if (record(entry, order, "decision", details, err) == 0)
        error_prefix(err, "denied");
}

static bool is_within(json_object *rules, const char *const *hosts, const char **refused)
{
    SCOPED_JSON json_object *grant = egress_hosts_within(rules, hosts, refused);

    return grant;
}

/* The rules that overlap a grant, without their names, which are only their places in the policy.
 */
static json_object *rules_meeting(json_object *rules, json_object *grant)
{
    json_object *met = json_new_array();

    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *rule = json_object_array_get_idx(rules, i);
        if (!grant_meets_rule(grant, rule))
            continue;
        rule = json_copy(rule);
        json_object_object_del(rule, "name");
        json_append(met, rule);
    }
    return met;
}

/* Whether both lists of rules grant the host, and alike. */
static bool is_granted_alike(json_object *rules, json_object *others, const char *host)
{
    const char *const hosts[] = {host, NULL};
    const char *refused;
    SCOPED_JSON json_object *grant = egress_hosts_within(others, hosts, &refused);
    SCOPED_JSON json_object *first = rules_meeting(rules, grant);
    SCOPED_JSON json_object *second = rules_meeting(others, grant);

    return grant && json_object_equal(first, second);
}

/* The host of each of `rules` that `others` grant alike. */
static json_object *list_hosts(json_object *rules, json_object *others)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *rule = json_object_array_get_idx(rules, i);
        struct endpoint endpoint = {.port = (uint16_t)plan_number(rule, "port")};
        snprintf(endpoint.host, sizeof(endpoint.host), "%s", json_get_text(rule, "host"));
        const struct endpoint_text host = endpoint_format(&endpoint, 0);
        if (is_granted_alike(rules, others, host.text))
            json_append_text(list, host.text);
    }
    return list;
}

/* A rule has only its secret's name. This adds what the name stands for, so that rules differ if
 * that has changed. */
static void add_secret_digests(json_object *rules, json_object *digests)
{
    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *rule = json_object_array_get_idx(rules, i);
        const char *name = json_get_text(rule, "secret");
        if (name)
            json_set_text(rule, "secret_digest",
                          json_get_text(spec_part(digests, "secrets"), name));
    }
}

/* Returns what STORE_GRANT is to hold. */
static json_object *decide(const struct sandbox_entry *entry, const struct allow_order *order,
                           bool is_saved, struct error *err)
{
    SCOPED_JSON json_object *at_start = json_copy(json_get(entry->spec, "egress", json_type_array));
    SCOPED_JSON json_object *now =
        order->policy ? egress_rules_of_session(order->policy, NULL, NULL) : json_copy(at_start);

    if (order->policy && !is_saved) {
        SCOPED_JSON json_object *digests = egress_plan_digests(order->policy, now);
        add_secret_digests(at_start, spec_part(entry->spec, "egress_digests"));
        add_secret_digests(now, digests);
    }
    SCOPED_JSON json_object *grant = json_new_object();
    json_object *list =
        order->hosts ? json_new_text_array(order->hosts) : list_hosts(at_start, now);
    SCOPED_FREE const char **hosts = json_text_list(list, 0);
    const char *refused;

    json_set(grant, "allow", list);
    if (!hosts) {
        error_set(err, ERROR_HOST_ERROR, "out of memory");
        return NULL;
    }
    if (is_within(now, hosts, &refused))
        json_set(grant, "hosts", egress_hosts_within(at_start, hosts, &refused));
    if (refused) {
        deny(entry, order, refused, false, err);
        return NULL;
    }
    /* A running session applies the rules that it started with, which may have a secret or a method
     * that has since been withdrawn. */
    for (const char **host = hosts; order->policy && !is_saved && *host; host++) {
        if (!is_granted_alike(at_start, now, *host)) {
            deny(entry, order, *host, true, err);
            return NULL;
        }
    }
    return TAKE(grant);
}

/* The names of the secrets that a grant's hosts get. */
static json_object *list_secrets(const struct sandbox_entry *entry, json_object *grant)
{
    SCOPED_JSON json_object *rules = rules_meeting(json_get(entry->spec, "egress", json_type_array),
                                                   json_get(grant, "hosts", json_type_array));
    json_object *names = json_new_array();

    for (size_t i = 0; i < json_length(rules); i++) {
        const char *name = json_get_text(json_object_array_get_idx(rules, i), "secret");
        if (name)
            json_append_text(names, name);
    }
    return names;
}

/* A change is seen through, even if the caller leaves. */
static int ask(const struct sandbox_entry *entry, bool opens, bool only_check, struct error *err)
{
    json_object *request = json_new_object();

    json_set_flag(request, "opens", opens);
    json_set_flag(request, "only_check", only_check);
    return client_do(&CLIENT_OF(entry, -1), "allow", request, err);
}

/* One that is saved has no supervisor to ask, and its resume is admitted afresh. */
static int replace(const struct sandbox_entry *entry, const struct allow_order *order,
                   bool is_saved, struct error *err)
{
    SCOPED_JSON json_object *grant = decide(entry, order, is_saved, err);
    json_object *list = json_get(grant, "allow", json_type_array);
    const bool opens = json_length(list) > 0;

    if (!grant || (opens && !is_saved && ask(entry, opens, true, err) < 0))
        return -1;
    json_object *details = json_new_object();
    json_set(details, "allow", json_copy(list));
    json_set(details, "secrets", list_secrets(entry, grant));
    if (record(entry, order, "allow", details, err) < 0 ||
        store_write_synced(entry->folder, STORE_GRANT, grant, err) < 0 ||
        store_sync(entry->folder, ".", err) < 0)
        return -1;
    return is_saved ? 0 : ask(entry, opens, false, err);
}

int allow_replace(struct sandbox_entry *entry, const struct allow_order *order, struct error *err)
{
    if (!entry->is_session)
        return fail(err, ERROR_CONFLICT, "%s is a run, whose grant cannot change", entry->id);
    if (requested_egress_check(&(struct requested_egress){.allow = order->hosts}, err) < 0)
        return -1;
    /* Changes take turns, so the last one in the audit log is the one in force. */
    SCOPED_FD int turn = openat(entry->folder, STORE_LOCK, O_RDWR | O_CLOEXEC);
    if (turn < 0 || lock_take(turn, LOCK_OF_GRANT) < 0)
        return fail_errno(err, "cannot lock the sandbox's grant");

    /* If the session pauses meanwhile, the next round finds its folder. */
    for (const int64_t deadline = clock_now() + SETTLE_TIMEOUT;;
         poll(NULL, 0, SETTLE_INTERVAL_MS)) {
        const int is_saved = store_lock_saved(entry, -1, err);
        if (is_saved < 0)
            return -1;
        const int status = replace(entry, order, is_saved, err);
        fd_close(&entry->lock);
        if (status == 0 || err->code != ERROR_SESSION_ENDED || clock_now() >= deadline)
            return status;
    }
}
