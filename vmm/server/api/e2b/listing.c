/* The control plane's lists of sandboxes and snapshots. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"

#define DEFAULT_PAGE_SIZE 100

struct listing {
    json_object *metadata;
    const char *template;
    const char *name; /* these two are of snapshots */
    const char *source;
    bool states[SANDBOX_SNAPSHOT + 1];
    int64_t started_after;
    struct session_page page;
};

static void listing_free(struct listing *listing)
{
    json_release(&listing->metadata);
}

/* Undoes one round of a query's encoding, in place. NULL if `text` is, or would hold a NUL. */
static char *unescape(char *text)
{
    char *out = text;

    if (!text || strstr(text, "%00"))
        return NULL;
    for (const char *in = text; *in; in++) {
        if (*in == '%' && isxdigit((unsigned char)in[1]) && isxdigit((unsigned char)in[2])) {
            *out++ = (char)strtol((char[]){in[1], in[2], '\0'}, NULL, 16);
            in += 2;
        } else {
            *out++ = (char)(*in == '+' ? ' ' : *in);
        }
    }
    *out = '\0';
    return text;
}

/* The filter is itself a query string, whose keys and values the SDKs have encoded once more. */
static int read_metadata_filter(const char *given, json_object *filter, struct error *err)
{
    SCOPED_FREE char *copy = text_copy(given ? given : "");

    for (char *rest = copy, *pair; (pair = strsep(&rest, "&"));) {
        char *key = strsep(&pair, "=");
        if (!pair && !*key)
            continue;
        if (!unescape(unescape(key)) || !unescape(unescape(pair)))
            return fail(err, ERROR_BAD_REQUEST,
                        "'metadata' must be written as KEY=VALUE&KEY=VALUE, with no NUL");
        json_set_text(filter, key, pair);
    }
    return 0;
}

/* 'state' may be repeated, and each may be a list with commas. */
static int read_states(const struct exchange *x, struct listing *listing, struct error *err)
{
    json_object *states = json_get(exchange_queries(x), "state", json_type_array);
    bool running = !states;
    bool paused = !states;

    for (size_t i = 0; i < json_length(states); i++) {
        SCOPED_FREE char *copy = text_copy(json_text(json_object_array_get_idx(states, i)));
        for (char *rest = copy, *state; (state = strsep(&rest, ","));) {
            running |= !strcmp(state, "running");
            paused |= !strcmp(state, "paused");
            if (*state && strcmp(state, "running") != 0 && strcmp(state, "paused") != 0)
                return fail(err, ERROR_BAD_REQUEST, "'state' must be running or paused");
        }
    }
    listing->states[SANDBOX_RUNNING] &= running;
    listing->states[SANDBOX_PAUSED] &= paused;
    return 0;
}

static int read_listing(const struct exchange *x, struct listing *listing, struct error *err)
{
    const char *order = exchange_query(x, "order");
    const char *after = exchange_query(x, "startedAfter");

    listing->metadata = json_new_object();
    listing->template = exchange_query(x, "template");
    listing->name = exchange_query(x, "name");
    listing->source = exchange_query(x, "sandboxID");
    listing->page.oldest_first = order && !strcmp(order, "asc");
    if (order && !listing->page.oldest_first && strcmp(order, "desc") != 0)
        return fail(err, ERROR_BAD_REQUEST, "'order' must be asc or desc");
    if (after && !calendar_parse(after, &listing->started_after))
        return fail(err, ERROR_BAD_REQUEST, "'startedAfter' must be a time, as in RFC 3339");
    if (read_states(x, listing, err) < 0 ||
        query_number(x, "limit", &listing->page.limit, err) < 0 ||
        query_number(x, "nextToken", &listing->page.cursor, err) < 0)
        return -1;
    if (listing->page.limit == 0)
        return fail(err, ERROR_BAD_REQUEST, "'limit' must be at least 1");
    return read_metadata_filter(exchange_query(x, "metadata"), listing->metadata, err);
}

static bool matches_filter(const char *wanted, const char *text)
{
    return !wanted || (text && !strcmp(wanted, text));
}

static bool is_listed(const struct listing *listing, const struct sandbox_entry *entry,
                      json_object *note)
{
    json_object_object_foreach (listing->metadata, key, wanted) {
        if (!matches_filter(json_text(wanted), json_get_text(lifecycle_metadata(entry, note), key)))
            return false;
    }
    return listing->states[entry->state] &&
           matches_filter(listing->template, lifecycle_template(entry, note)) &&
           (matches_filter(listing->name, entry->name) ||
            matches_filter(listing->name, entry->id)) &&
           matches_filter(listing->source, json_get_text(entry->spec, "source")) &&
           entry->started >= listing->started_after;
}

static json_object *describe(void *listing, const struct sandbox_entry *entry, json_object *note)
{
    if (!is_listed(listing, entry, note))
        return NULL;
    return entry->state == SANDBOX_SNAPSHOT ? copies_about_snapshot(entry->id, entry->name)
                                            : lifecycle_summary(entry, note);
}

/* `defaults` has the route's states and page size. */
static int list(const struct http_call *call, struct listing defaults, struct error *err)
{
    SCOPED(listing_free) struct listing listing = defaults;
    char token[24];

    listing.page.key_id = call->tenant->id;
    listing.page.describe = describe;
    listing.page.context = &listing;
    json_object *items =
        read_listing(call->x, &listing, err) < 0 ? NULL : sessions_list(&listing.page, err);
    if (!items)
        return -1;
    snprintf(token, sizeof(token), "%" PRId64, listing.page.next);
    if (listing.page.next)
        exchange_set_header(call->x, "X-Next-Token", token);
    exchange_reply_json(call->x, 200, items);
    return 0;
}

int listing_sandboxes(struct http_call *call, struct error *err)
{
    return list(call,
                (struct listing){.states = {[SANDBOX_RUNNING] = true, [SANDBOX_PAUSED] = true},
                                 .page.limit = DEFAULT_PAGE_SIZE},
                err);
}

int listing_running(struct http_call *call, struct error *err)
{
    return list(call, (struct listing){.states[SANDBOX_RUNNING] = true, .page.limit = INT64_MAX},
                err);
}

int listing_snapshots(struct http_call *call, struct error *err)
{
    return list(call,
                (struct listing){.states[SANDBOX_SNAPSHOT] = true, .page.limit = DEFAULT_PAGE_SIZE},
                err);
}
