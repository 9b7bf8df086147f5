/* Listing, describing and deleting templates. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/templates/queue.h"
#include "vmm/server/api/e2b/templates/record.h"
#include "vmm/server/api/e2b/templates/routes.h"
#include "vmm/server/api/e2b/templates/uploads.h"

#define PAGE_SIZE_DEFAULT 100
/* A page's token counts microseconds, since query_number() takes fewer digits than a time has. */
#define TOKEN_UNIT (MILLISECOND / 1000)

json_object *templates_open(const struct http_call *call, struct template_store *store,
                            const char *word, struct error *err)
{
    return template_store_open(store, call->tenant, false, err) < 0
               ? NULL
               : template_find(store, word, err);
}

int templates_admit(const struct http_call *call, struct error *err)
{
    if (template_check_grant(call->tenant->policy, err) == 0)
        return 0;
    (void)!template_audit(call->tenant, exchange_peer(call->x), "denied", NULL, NULL,
                          record_new_reason(err->message, NULL), err);
    return -1;
}

static void set_time(json_object *about, const char *key, int64_t time)
{
    json_set_text(about, key, time ? calendar_format(time).text : NULL);
}

/* The members that a template shares with its build. Its times are those of `record`. */
static json_object *describe_common(json_object *build, json_object *record)
{
    const struct vm_size size = spec_vm_size(build);
    json_object *about = json_new_object();

    json_set_text(about, "buildID", json_get_text(build, "id"));
    json_set_int(about, "cpuCount", size.cpus);
    json_set_int(about, "memoryMB", (int64_t)(size.memory / MIB));
    json_set_int(about, "diskSizeMB", (int64_t)(size.disk / MIB));
    json_set_text(about, "envdVersion", ENVD_VERSION);
    set_time(about, "createdAt", spec_number(record, "created"));
    set_time(about, "updatedAt", spec_number(record, "updated"));
    return about;
}

static json_object *describe_build(json_object *template, json_object *build)
{
    json_object *about = describe_common(build, build);

    json_set_text(about, "status", json_get_text(build, "status"));
    json_set(about, "tags", record_tags_of(template, build));
    if (spec_number(build, "finished"))
        set_time(about, "finishedAt", spec_number(build, "finished"));
    return about;
}

/* A template is shown with the build that has the default tag, or else with its latest. */
static json_object *describe(const struct template_store *store, json_object *template)
{
    const char *const names[] = {json_get_text(template, "name"), NULL};
    struct error ignored;
    json_object *usual = record_find_tagged(template, "", &ignored);
    json_object *latest = record_build_at(template, record_build_count(template) - 1);
    json_object *about = describe_common(usual ? usual : latest, template);
    int64_t last_use;

    json_set_text(about, "templateID", json_get_text(template, "id"));
    json_set(about, "names", json_new_text_array(names));
    json_set(about, "aliases", json_new_text_array(names));
    json_set_flag(about, "public", false);
    json_set_flag(about, "isDefault", false);
    json_set(about, "createdBy", NULL);
    json_set_text(about, "buildStatus", json_get_text(latest, "status"));
    json_set_int(about, "buildCount", spec_number(template, "build_count"));
    json_set_int(about, "spawnCount", template_uses(store, template, &last_use));
    set_time(about, "lastSpawnedAt", last_use);
    if (usual)
        json_set(about, "defaultBuild", describe_build(template, usual));
    return about;
}

/* One page of a list that is newest first. The token is the time at which its last item was made.
 */
struct page {
    json_object *items;
    int64_t limit;
    int64_t before;
};

static void page_free(struct page *page)
{
    json_release(&page->items);
}

static int page_begin(struct page *page, const struct exchange *x, struct error *err)
{
    *page = (struct page){json_new_array(), PAGE_SIZE_DEFAULT, INT64_MAX};
    if (query_number(x, "limit", &page->limit, err) < 0 ||
        query_number(x, "nextToken", &page->before, err) < 0)
        return -1;
    return page->limit > 0 ? 0 : fail(err, ERROR_BAD_REQUEST, "'limit' must be at least 1");
}

/* Whether the record belongs on the page. The first that does not fit sets the token. */
static bool page_takes(struct page *page, struct exchange *x, json_object *record)
{
    char token[24];
    const int64_t created = spec_number(record, "created") / TOKEN_UNIT;

    if (created >= page->before)
        return false;
    if (page->limit-- > 0) {
        page->before = created;
        return true;
    }
    snprintf(token, sizeof(token), "%" PRId64, page->before);
    exchange_set_header(x, "X-Next-Token", token);
    page->before = 0;
    return false;
}

int templates_list(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED(page_free) struct page page;

    if (page_begin(&page, call->x, err) < 0 ||
        template_store_open(&store, call->tenant, false, err) < 0)
        return -1;
    SCOPED_JSON json_object *all = template_list(&store, err);
    if (!all)
        return -1;
    for (size_t i = 0; i < json_length(all); i++) {
        if (page_takes(&page, call->x, json_object_array_get_idx(all, i)))
            json_append(page.items, describe(&store, json_object_array_get_idx(all, i)));
    }
    exchange_reply_json(call->x, 200, TAKE(page.items));
    return 0;
}

int templates_describe(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);

    if (!template)
        return -1;
    json_object *about = describe(&store, template);
    json_object *builds = json_new_array();
    for (size_t i = record_build_count(template); i-- > 0;)
        json_append(builds, describe_build(template, record_build_at(template, i)));
    json_set(about, "builds", builds);
    exchange_reply_json(call->x, 200, about);
    return 0;
}

/* `filter` has commas between its words. */
static bool has_word(const char *filter, const char *word)
{
    SCOPED_FREE char *all = text_format(",%s,", filter);
    SCOPED_FREE char *wanted = text_format(",%s,", word);

    return strcasestr(all, wanted);
}

static bool passes_filters(const struct exchange *x, json_object *template, json_object *build)
{
    const char *statuses = exchange_query(x, "statuses");
    const char *filter = exchange_query(x, "tags");
    SCOPED_JSON json_object *tags = record_tags_of(template, build);
    bool has_tag = !filter;

    for (size_t i = 0; filter && i < json_length(tags); i++)
        has_tag |= has_word(filter, json_text(json_object_array_get_idx(tags, i)));
    return has_tag && (!statuses || has_word(statuses, json_get_text(build, "status")));
}

int templates_list_builds(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);
    SCOPED(page_free) struct page page = {0};

    if (!template || page_begin(&page, call->x, err) < 0)
        return -1;
    for (size_t i = record_build_count(template); i-- > 0;) {
        json_object *build = record_build_at(template, i);

        if (passes_filters(call->x, template, build) && page_takes(&page, call->x, build))
            json_append(page.items, describe_build(template, build));
    }
    exchange_reply_json(call->x, 200, TAKE(page.items));
    return 0;
}

/* Returns the id of whatever Sandbox.create() would find under `word`, for the caller to free. So a
 * template whose builds have all failed does not exist, and a client that asks will build again. */
static char *find_alias(const struct http_call *call, const char *word, struct error *err)
{
    const struct policy *policy = call->tenant->policy;
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_SESSION struct session snapshot = SESSION_NONE;

    if (sandboxes_find_snapshot(&snapshot, call->tenant, word, err) == 0)
        return text_copy(snapshot.entry.id);
    SCOPED_JSON json_object *template = templates_open(call, &store, word, err);
    if (!template && err->code != ERROR_NOT_FOUND)
        return NULL;
    if (template &&
        (record_find_tagged(template, word, err) ||
         (!strchr(word, ':') && json_object_object_length(spec_part(template, "tags")))))
        return text_copy(json_get_text(template, "id"));
    return creation_has_image(policy, creation_image(policy, word)) ? text_copy(word) : NULL;
}

int templates_find_alias(struct http_call *call, struct error *err)
{
    SCOPED_FREE char *id = find_alias(call, call->parameters[0], err);

    if (!id)
        return -1;
    json_object *about = json_new_object();
    json_set_text(about, "templateID", id);
    json_set_flag(about, "public", false);
    exchange_reply_json(call->x, 200, about);
    return 0;
}

static int remove_template(const struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);

    if (!template)
        return -1;
    if (strchr(call->parameters[0], ':'))
        return fail(err, ERROR_BAD_REQUEST, "this would delete every tag: leave the tag out");
    for (size_t i = 0; i < record_build_count(template); i++) {
        if (queue_cancel(call, template, record_build_at(template, i), "the template was deleted",
                         err) < 0)
            return -1;
    }
    if (template_audit(call->tenant, exchange_peer(call->x), "delete", template, NULL, NULL, err) <
            0 ||
        template_remove(&store, template, err) < 0)
        return -1;
    SCOPED_JSON json_object *left = template_list(&store, err);
    if (left && json_length(left) == 0)
        uploads_clear(call->tenant);
    return 0;
}

/* E2B's snapshots are templates too, and have the same route. */
int templates_remove(struct http_call *call, struct error *err)
{
    if (copies_remove_snapshot(call, err) == 0)
        return 0;
    if (err->code != ERROR_NOT_FOUND || remove_template(call, err) < 0)
        return -1;
    queue_collect(call->tenant);
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
