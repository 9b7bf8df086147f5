/* A template's tags, each of which points at a finished build. */
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/queue.h"
#include "vmm/server/api/e2b/templates/record.h"
#include "vmm/server/api/e2b/templates/routes.h"

static int add_tag(json_object *tags, const char *word, struct error *err)
{
    SCOPED_FREE const char **earlier = json_text_list(tags, 0);

    if (!word)
        return fail(err, ERROR_BAD_REQUEST, "'tags' must be a list of strings");
    const char *colon = strchr(word, ':');
    const char *given = colon && colon > word ? colon + 1 : word;
    SCOPED_FREE char *tag = record_fold_name(given, strlen(given));
    if (record_check_name(tag, "tag", err) < 0)
        return -1;
    if (!text_list_has(earlier, tag))
        json_append_text(tags, tag);
    return 0;
}

json_object *tags_read(json_object *body, const char *first, struct error *err)
{
    SCOPED_JSON json_object *tags = json_new_array();
    json_object *given;

    if (member_of_type(body, "tags", json_type_array, &given, err) < 0 ||
        (first && add_tag(tags, first, err) < 0))
        return NULL;
    if (json_length(given) > TEMPLATE_TAGS_MAX) {
        error_set(err, ERROR_BAD_REQUEST, "a template has at most %d tags", TEMPLATE_TAGS_MAX);
        return NULL;
    }
    for (size_t i = 0; i < json_length(given); i++) {
        if (add_tag(tags, json_text(json_object_array_get_idx(given, i)), err) < 0)
            return NULL;
    }
    return TAKE(tags);
}

int tags_list(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);

    if (!template)
        return -1;
    json_object *list = json_new_array();
    json_object_object_foreach (spec_part(template, "tags"), name, tag) {
        json_object *about = json_new_object();

        json_set_text(about, "tag", name);
        json_set_text(about, "buildID", json_get_text(tag, "build"));
        json_set_text(about, "createdAt", calendar_format(spec_number(tag, "created")).text);
        json_append(list, about);
    }
    exchange_reply_json(call->x, 200, list);
    return 0;
}

/* A request to change tags, with its template locked. */
struct tag_change {
    struct template_store store;
    json_object *body;
    json_object *tags;
    const char *word;
    json_object *template;
};

static void change_free(struct tag_change *change)
{
    template_store_close(&change->store);
    json_release(&change->template);
    json_release(&change->tags);
    json_release(&change->body);
}

/* `key` is the member that names the template. */
static int change_begin(struct tag_change *change, struct http_call *call, const char *key,
                        struct error *err)
{
    if (!(change->body = front_read_json(call, err)) ||
        member_text(change->body, key, &change->word, err) < 0 ||
        !(change->tags = tags_read(change->body, NULL, err)))
        return -1;
    if (!change->word || json_length(change->tags) == 0)
        return fail(err, ERROR_BAD_REQUEST, "'%s' and at least one of 'tags' are needed", key);
    change->template = templates_open(call, &change->store, change->word, err);
    return change->template ? 0 : -1;
}

static int change_commit(struct tag_change *change, const struct http_call *call,
                         const char *action, const char *build, struct error *err)
{
    if (template_audit(call->tenant, exchange_peer(call->x), action, change->template, build,
                       json_wrap("tags", json_copy(change->tags)), err) < 0 ||
        template_save(&change->store, change->template, err) < 0)
        return -1;
    template_store_close(&change->store);
    queue_collect(call->tenant);
    return 0;
}

int tags_assign(struct http_call *call, struct error *err)
{
    SCOPED(change_free) struct tag_change change = {.store = TEMPLATE_STORE_NONE};

    if (change_begin(&change, call, "target", err) < 0 || templates_admit(call, err) < 0)
        return -1;
    json_object *build = record_find_tagged(change.template, change.word, err);
    if (!build || record_check_tag_count(change.template, change.tags, err) < 0)
        return -1;
    record_set_tags(change.template, build, change.tags);
    if (change_commit(&change, call, "tag", json_get_text(build, "id"), err) < 0)
        return -1;
    json_object *about = json_wrap("tags", json_copy(change.tags));
    json_set_text(about, "buildID", json_get_text(build, "id"));
    exchange_reply_json(call->x, 201, about);
    return 0;
}

int tags_remove(struct http_call *call, struct error *err)
{
    SCOPED(change_free) struct tag_change change = {.store = TEMPLATE_STORE_NONE};

    if (change_begin(&change, call, "name", err) < 0)
        return -1;
    for (size_t i = 0; i < json_length(change.tags); i++)
        json_object_object_del(spec_part(change.template, "tags"),
                               json_text(json_object_array_get_idx(change.tags, i)));
    if (change_commit(&change, call, "untag", NULL, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}
