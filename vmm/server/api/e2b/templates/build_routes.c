/* Requesting, starting, following and cancelling a build. */
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/base.h"
#include "vmm/server/api/e2b/templates/build_log.h"
#include "vmm/server/api/e2b/templates/queue.h"
#include "vmm/server/api/e2b/templates/record.h"
#include "vmm/server/api/e2b/templates/routes.h"
#include "vmm/server/api/e2b/templates/steps.h"

#define LOG_PAGE_MAX 100
/* Every read of the template's record reads these too. */
#define START_COMMAND_MAX (16 * KIB)

/* Sets the build's `member` from the body's `key`, which counts in `unit`s. */
static int read_limit(const struct policy *policy, json_object *body, const char *key,
                      uint64_t unit, enum limit limit, json_object *build, struct error *err)
{
    const uint64_t usual = policy_default(policy, NULL, limit);
    const uint64_t ceiling = policy_ceiling(policy, NULL, limit);
    const char *name = limit_kinds[limit].name;
    int64_t number;

    if (member_number(body, key, INT32_MAX, &number, err) < 0)
        return -1;
    const uint64_t asked = (uint64_t)number * unit;
    if (asked > ceiling)
        return fail(err, ERROR_DENIED, "denied: '%s' asks for %s, and the policy's limits.%s is %s",
                    key, limit_format(limit, asked).text, name, limit_format(limit, ceiling).text);
    json_set_int(build, name, (int64_t)(limit == LIMIT_OF_DISK ? MAX(asked, usual) : asked ?: usual));
    return 0;
}

static int read_size(const struct policy *policy, json_object *body, json_object *build,
                     struct error *err)
{
    if (member_find(body, "maxCpuCount") || member_find(body, "maxMemoryMB"))
        return fail(
            err, ERROR_NOT_SUPPORTED,
            "a sandbox cannot grow while it runs: leave out 'maxCpuCount' and 'maxMemoryMB'");
    if (read_limit(policy, body, "cpuCount", 1, LIMIT_OF_CPUS, build, err) < 0 ||
        read_limit(policy, body, "memoryMB", MIB, LIMIT_OF_MEMORY, build, err) < 0)
        return -1;
    return read_limit(policy, body, "minFreeDiskMb", MIB, LIMIT_OF_DISK, build, err);
}

static json_object *describe_request(json_object *template, json_object *build)
{
    const char *const names[] = {json_get_text(template, "name"), NULL};
    json_object *about = json_new_object();

    json_set_text(about, "templateID", json_get_text(template, "id"));
    json_set_text(about, "buildID", json_get_text(build, "id"));
    json_set_flag(about, "public", false);
    json_set(about, "names", json_new_text_array(names));
    json_set(about, "aliases", json_new_text_array(names));
    json_set(about, "tags", json_copy(json_get(build, "tags", json_type_array)));
    return about;
}

int builds_request(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    const char *word;

    if (!body || templates_admit(call, err) < 0 ||
        member_text(body, member_find(body, "name") ? "name" : "alias", &word, err) < 0)
        return -1;
    word = word ? word : "";
    SCOPED_FREE char *name = record_fold_name(word, strcspn(word, ":"));
    SCOPED_JSON json_object *tags = tags_read(body, strchr(word, ':') ? word : NULL, err);
    if (!tags || record_check_name(name, "name", err) < 0 ||
        template_store_open(&store, call->tenant, true, err) < 0)
        return -1;
    if (json_length(tags) == 0)
        json_append_text(tags, TEMPLATE_DEFAULT_TAG);
    SCOPED_JSON json_object *template = template_find_or_add(&store, name, err);
    if (!template || record_check_tag_count(template, tags, err) < 0)
        return -1;
    json_object *build = record_add_build(template, tags);
    if (read_size(call->tenant->policy, body, build, err) < 0 ||
        template_audit(call->tenant, exchange_peer(call->x), "requested", template,
                       json_get_text(build, "id"), json_wrap("tags", json_copy(tags)), err) < 0 ||
        template_save(&store, template, err) < 0)
        return -1;
    exchange_reply_json(call->x, 202, describe_request(template, build));
    return 0;
}

static int check_command(json_object *order, const char *key, struct error *err)
{
    const char *command;

    if (member_text(order, key, &command, err) < 0)
        return -1;
    if (command && strlen(command) > START_COMMAND_MAX)
        return fail(err, ERROR_TOO_LARGE, "'%s' is over the limit of 16K", key);
    return 0;
}

static int check_order(json_object *order, struct error *err)
{
    json_object *steps;
    bool force;

    if (template_base_check(order, err) < 0 || member_flag(order, "force", &force, err) < 0 ||
        check_command(order, "startCmd", err) < 0 || check_command(order, "readyCmd", err) < 0 ||
        member_of_type(order, "steps", json_type_array, &steps, err) < 0)
        return -1;
    return steps_check(steps, err);
}

static bool gets_all_tags_of(json_object *build, json_object *other)
{
    SCOPED_FREE const char **own = json_text_list(json_get(build, "tags", json_type_array), 0);
    json_object *others = json_get(other, "tags", json_type_array);

    for (size_t i = 0; i < json_length(others); i++) {
        if (!text_list_has(own, json_text(json_object_array_get_idx(others, i))))
            return false;
    }
    return true;
}

/* Someone who gives up on a build and starts it again should not have to wait for the first. */
static int cancel_replaced(const struct http_call *call, json_object *template, json_object *build,
                           struct error *err)
{
    for (size_t i = 0; i < record_build_count(template); i++) {
        json_object *other = record_build_at(template, i);

        if (record_has_status(other, BUILD_STATUS_BUILDING) && gets_all_tags_of(build, other) &&
            queue_cancel(call, template, other, "a newer build of the same tags has replaced it",
                         err) < 0)
            return -1;
    }
    return 0;
}

int builds_start(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *order = front_read_json(call, err);
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;

    if (!order || templates_admit(call, err) < 0 || check_order(order, err) < 0)
        return -1;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);
    json_object *build = template ? record_find_build(template, call->parameters[1], err) : NULL;
    if (!build)
        return -1;
    if (!record_has_status(build, BUILD_STATUS_WAITING))
        return fail(err, ERROR_CONFLICT, "the build has been started or cancelled already");
    if (record_check_tag_count(template, json_get(build, "tags", json_type_array), err) < 0 ||
        cancel_replaced(call, template, build, err) < 0 ||
        queue_start(call, &store, template, build, order, err) < 0)
        return -1;
    exchange_reply(call->x, 202, NULL, NULL, 0);
    return 0;
}

/* The log is read after the record, so a build that has ended has all of its entries. */
int builds_status(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);
    json_object *build = template ? record_find_build(template, call->parameters[1], err) : NULL;
    int64_t offset = 0;
    int64_t limit = LOG_PAGE_MAX;

    template_store_close(&store);
    if (!build || query_number(call->x, "logsOffset", &offset, err) < 0 ||
        query_number(call->x, "limit", &limit, err) < 0)
        return -1;
    json_object *entries = build_log_read(call->tenant, json_get_text(build, "id"), offset,
                                          MIN(limit, LOG_PAGE_MAX), err);
    if (!entries)
        return -1;
    json_object *about = json_wrap("logEntries", entries);
    json_object *lines = json_new_array();
    for (size_t i = 0; i < json_length(entries); i++)
        json_append_text(lines, json_get_text(json_object_array_get_idx(entries, i), "message"));
    json_set(about, "logs", lines);
    json_set_text(about, "templateID", json_get_text(template, "id"));
    json_set_text(about, "buildID", json_get_text(build, "id"));
    json_set_text(about, "status", json_get_text(build, "status"));
    if (spec_part(build, "reason"))
        json_set(about, "reason", json_copy(spec_part(build, "reason")));
    exchange_reply_json(call->x, 200, about);
    return 0;
}

/* This route is not E2B's. */
int builds_cancel(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);
    json_object *build = template ? record_find_build(template, call->parameters[1], err) : NULL;

    if (build && record_has_status(build, BUILD_STATUS_READY))
        return fail(err, ERROR_CONFLICT, "the build has finished: remove its tags to free it");
    if (!build || queue_cancel(call, template, build, "the build was cancelled", err) < 0 ||
        template_save(&store, template, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
