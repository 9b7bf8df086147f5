/* The lists of sandboxes and of snapshots: a key's own, or for an admin, all in the state folder.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/sandbox_routes.h"

/* Each of these in the query keeps only the items whose member of that name has its value. */
#define FILTERS "name", "state", "kind", "image", "key", "task", "source"

struct listing {
    const struct exchange *x;
    bool of_snapshots;
    struct session_page page;
    json_object *found; /* for an admin: an array of {created, item} */
};

static json_object *describe_if_wanted(void *context, const struct sandbox_entry *entry,
                                       json_object *note)
{
    static const char *const filters[] = {FILTERS};
    const struct listing *listing = context;

    (void)note;
    if ((entry->state == SANDBOX_SNAPSHOT) != listing->of_snapshots ||
        json_get_flag(entry->spec, "for_fork"))
        return NULL;
    SCOPED_JSON json_object *item = sandbox_routes_describe(entry);
    for (size_t i = 0; i < ARRAY_LEN(filters); i++) {
        const char *wanted = exchange_query(listing->x, filters[i]);
        const char *value = json_get_text(item, filters[i]);
        if (wanted && (!value || strcmp(wanted, value) != 0))
            return NULL;
    }
    return TAKE(item);
}

static void collect(void *context, const struct sandbox_entry *entry)
{
    const struct listing *listing = context;
    const int64_t cursor = listing->page.cursor;
    json_object *item =
        cursor && entry->created > cursor ? NULL : describe_if_wanted(context, entry, NULL);

    if (!item)
        return;
    json_object *found = json_new_object();
    json_set_int(found, "created", entry->created);
    json_set(found, "item", item);
    json_append(listing->found, found);
}

static int newest_first(const void *a, const void *b)
{
    const int64_t first = spec_number(*(json_object *const *)a, "created");
    const int64_t second = spec_number(*(json_object *const *)b, "created");

    return (first < second) - (first > second);
}

/* The server's table lacks runs, and what other programs made, so this reads the whole store. Its
 * cursor is a time of creation. */
static json_object *list_store(struct listing *listing, struct error *err)
{
    SCOPED_JSON json_object *found = listing->found = json_new_array();

    if (store_each(collect, listing, NULL, err) < 0)
        return NULL;
    json_object *items = json_new_array();
    json_object_array_sort(found, newest_first);
    for (size_t i = 0; i < json_length(found) && !listing->page.next; i++) {
        json_object *each = json_object_array_get_idx(found, i);
        if (i == (size_t)listing->page.limit)
            listing->page.next = spec_number(each, "created");
        else
            json_append(items, json_object_get(spec_part(each, "item")));
    }
    return items;
}

static int list(const struct http_call *call, bool of_snapshots, struct error *err)
{
    struct listing listing = {call->x, .of_snapshots = of_snapshots};
    struct session_page *page = &listing.page;
    char next[24];

    *page = (struct session_page){call->tenant->id, .limit = INT64_MAX,
                                  .describe = describe_if_wanted, .context = &listing};
    if (query_check(call->x, FIELDS(FILTERS, "limit", "cursor"), err) < 0 ||
        query_count(call->x, "limit", INT64_MAX, &page->limit, err) < 0 ||
        query_count(call->x, "cursor", INT64_MAX, &page->cursor, err) < 0)
        return -1;
    json_object *items = call->tenant->admin ? list_store(&listing, err) : sessions_list(page, err);
    if (!items)
        return -1;
    json_object *answer = json_new_object();
    snprintf(next, sizeof(next), "%" PRId64, page->next);
    json_set(answer, of_snapshots ? "snapshots" : "sandboxes", items);
    json_set_text(answer, "next", page->next ? next : NULL);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

int route_list_sandboxes(struct http_call *call, struct error *err)
{
    return list(call, false, err);
}

int route_list_snapshots(struct http_call *call, struct error *err)
{
    return list(call, true, err);
}
