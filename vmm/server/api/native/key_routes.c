/* The routes for API keys. An admin manages them all, and any other key sees itself. */
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/audit_logs.h"
#include "vmm/server/keys.h"
#include "vmm/server/keys_watch.h"
#include "vmm/server/log.h"

/* Only a key from a file can be an admin, so past this check there is such a file. */
static int check_admin(const struct http_call *call, struct error *err)
{
    return call->tenant->admin
               ? 0
               : fail(err, ERROR_FORBIDDEN, "only a key that was made with --admin manages keys");
}

/* It leaves out the policy, which is a path on the host. */
static json_object *list_self(const struct tenant *tenant)
{
    json_object *keys = json_new_array();
    json_object *key = key_describe(
        &(struct key_settings){tenant->name, .quotas = tenant->quotas,
                               .expires = tenant->expires == INT64_MAX ? 0 : tenant->expires,
                               .approves = tenant->approves});

    json_set_text(key, "id", tenant->id);
    json_append(keys, key);
    return keys;
}

int route_list_keys(struct http_call *call, struct error *err)
{
    json_object *keys = call->tenant->admin ? keys_list(keys_watch_sources()->keys_file, err)
                                            : list_self(call->tenant);

    if (!keys)
        return -1;
    json_object *answer = json_new_object();
    json_set(answer, "keys", keys);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

/*
 * A policy can run programs on the host, and name files to read and write. Even a file that fails
 * to load is quoted in the error. So a caller may name only a policy that the operator has already
 * given to the server, or to a key that is not revoked. No other path is so much as opened.
 */
static int check_policy(struct key_settings *settings, struct error *err)
{
    const struct key_sources *sources = keys_watch_sources();

    if (!settings->policy && !sources->policy_file && !settings->admin && !settings->approves)
        return fail(err, ERROR_BAD_REQUEST,
                    "\"policy\" is missing, and the server has no --policy");
    if (settings->policy && sources->policy_file && !strcmp(settings->policy, sources->policy_file))
        settings->policy = NULL;
    if (!settings->policy)
        return 0;
    SCOPED_JSON json_object *keys = keys_list(sources->keys_file, err);
    for (size_t i = 0; i < json_length(keys); i++) {
        json_object *key = json_object_array_get_idx(keys, i);
        const char *policy = json_get_text(key, "policy");
        if (policy && !strcmp(policy, settings->policy) && !json_get_text(key, "revoked"))
            return 0;
    }
    return !keys ? -1
                 : fail(err, ERROR_FORBIDDEN,
                        "\"policy\" must be one that a key has now, as GET /v1/keys shows it. For "
                        "another, "
                        "run 'mayfly key create --policy' on the host");
}

static int read_settings(json_object *body, struct key_settings *settings, struct error *err)
{
    unsigned running = 0;
    unsigned per_minute = 0;
    int64_t lasts = 0;

    if (body_text(body, "name", &settings->name, err) < 0 ||
        body_text(body, "policy", &settings->policy, err) < 0 ||
        body_flag(body, "admin", &settings->admin, err) < 0 ||
        body_count(body, "max_running", INT32_MAX, &running, err) < 0 ||
        body_count(body, "max_per_minute", INT32_MAX, &per_minute, err) < 0 ||
        body_size(body, "max_memory", &settings->quotas.memory, err) < 0 ||
        body_duration(body, "expires", &lasts, err) < 0)
        return -1;
    settings->quotas.running = running;
    settings->quotas.per_minute = per_minute;
    settings->expires = lasts ? calendar_now() + lasts : 0;
    settings->approves = json_get(body, "approves", json_type_array);
    if (json_object_object_get(body, "approves") != settings->approves)
        return fail(err, ERROR_BAD_REQUEST, "approves: it must be an array of keys' names");
    return check_policy(settings, err);
}

static int record(const struct http_call *call, const char *event, json_object *key,
                  struct error *err)
{
    json_object *details = json_new_object();

    json_set(details, "api_key", json_object_get(key));
    return audit_logs_record(call, event, details, err);
}

/* The server leaves out a key whose policy does not load. */
static int check_loaded(json_object *key, int64_t expires, struct error *err)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(json_get_text(key, "id"));

    if (tenant || (expires && expires <= calendar_now() + MILLISECOND))
        return 0;
    return fail(err, ERROR_CONFLICT,
                "the key's policy does not load now: the server's log says why");
}

int route_create_key(struct http_call *call, struct error *err)
{
    const struct key_sources *sources = keys_watch_sources();
    SCOPED_JSON json_object *body =
        body_read(call,
                  FIELDS("name", "policy", "admin", "max_running", "max_per_minute", "max_memory",
                         "expires", "approves"),
                  err);
    SCOPED_BUFFER struct buffer secret = {0};
    struct key_settings settings = {0};
    struct error ignored;

    if (!body || check_admin(call, err) < 0 || read_settings(body, &settings, err) < 0)
        return -1;
    SCOPED_JSON json_object *key = keys_add(sources->keys_file, &settings, &secret, err);
    if (!key)
        return -1;
    keys_watch_poll(sources);
    if (check_loaded(key, settings.expires, err) < 0 || record(call, "key_created", key, err) < 0) {
        /* Nobody has its secret. This frees its name. */
        json_object_put(keys_revoke(sources->keys_file, settings.name, &ignored));
        return -1;
    }
    json_set_text(key, "key", secret.data);
    exchange_reply_json(call->x, 201, TAKE(key));
    return 0;
}

/* A revocation stands even if it cannot be recorded. */
int route_revoke_key(struct http_call *call, struct error *err)
{
    const struct key_sources *sources = keys_watch_sources();

    if (check_admin(call, err) < 0)
        return -1;
    SCOPED_JSON json_object *key = keys_revoke(sources->keys_file, call->parameters[0], err);
    if (!key)
        return -1;
    keys_watch_poll(sources);
    if (record(call, "key_revoked", key, err) < 0)
        log_failure("audit_failed", err);
    SCOPED_TENANT struct tenant *left = tenants_find(json_get_text(key, "id"));
    if (left)
        return fail(
            err, ERROR_BAD_KEYS,
            "the key is revoked in the file, but works until the server can read that again");
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
