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
    bool oldest_first;
    int64_t started_after;
    int64_t limit;
    int64_t cursor;     /* the serial number of the first to show; 0 for none */
    json_object *found; /* an array of {serial, about} */
};

static void listing_free(struct listing *listing)
{
    json_release(&listing->metadata);
    json_release(&listing->found);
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
    listing->oldest_first = order && !strcmp(order, "asc");
    if (order && !listing->oldest_first && strcmp(order, "desc") != 0)
        return fail(err, ERROR_BAD_REQUEST, "'order' must be asc or desc");
    if (after && !calendar_parse(after, &listing->started_after))
        return fail(err, ERROR_BAD_REQUEST, "'startedAfter' must be a time, as in RFC 3339");
    if (read_states(x, listing, err) < 0 || query_number(x, "limit", &listing->limit, err) < 0 ||
        query_number(x, "nextToken", &listing->cursor, err) < 0)
        return -1;
    if (listing->limit == 0)
        return fail(err, ERROR_BAD_REQUEST, "'limit' must be at least 1");
    return read_metadata_filter(exchange_query(x, "metadata"), listing->metadata, err);
}

static bool matches_filter(const char *wanted, const char *text)
{
    return !wanted || (text && !strcmp(wanted, text));
}

static bool is_listed(const struct listing *listing, const struct sandbox_entry *entry,
                      json_object *note, int64_t serial)
{
    json_object_object_foreach (listing->metadata, key, wanted) {
        if (!matches_filter(json_text(wanted), json_get_text(lifecycle_metadata(entry, note), key)))
            return false;
    }
    if (listing->cursor &&
        (listing->oldest_first ? serial < listing->cursor : serial > listing->cursor))
        return false;
    return listing->states[entry->state] &&
           matches_filter(listing->template, lifecycle_template(entry, note)) &&
           matches_filter(listing->name, entry->name) &&
           matches_filter(listing->source, json_get_text(entry->spec, "source")) &&
           entry->started >= listing->started_after;
}

static void collect(void *context, const struct sandbox_entry *entry, json_object *note)
{
    const struct listing *listing = context;
    const int64_t serial = spec_number(note, "serial");

    if (!is_listed(listing, entry, note, serial))
        return;
    json_object *item = json_wrap("about", entry->state == SANDBOX_SNAPSHOT
                                               ? copies_about_snapshot(entry->id, entry->name)
                                               : lifecycle_summary(entry, note));
    json_set_int(item, "serial", serial);
    json_append(listing->found, item);
}

static int by_age(const void *a, const void *b)
{
    const int64_t first = spec_number(*(json_object *const *)a, "serial");
    const int64_t second = spec_number(*(json_object *const *)b, "serial");

    return (first > second) - (first < second);
}

static json_object *make_page(struct exchange *x, const struct listing *listing)
{
    const size_t count = json_length(listing->found);
    json_object *page = json_new_array();
    char token[24];

    json_object_array_sort(listing->found, by_age);
    for (size_t i = 0; i < count; i++) {
        json_object *item =
            json_object_array_get_idx(listing->found, listing->oldest_first ? i : count - 1 - i);
        if (i == (size_t)listing->limit) {
            snprintf(token, sizeof(token), "%" PRId64, spec_number(item, "serial"));
            exchange_set_header(x, "X-Next-Token", token);
            break;
        }
        json_append(page, json_object_get(spec_part(item, "about")));
    }
    return page;
}

/* `defaults` has the route's states and page size. */
static int list(const struct http_call *call, struct listing defaults, struct error *err)
{
    SCOPED(listing_free) struct listing listing = defaults;

    listing.found = json_new_array();
    if (read_listing(call->x, &listing, err) < 0 ||
        sessions_each(call->tenant, collect, &listing, err) < 0)
        return -1;
    exchange_reply_json(call->x, 200, make_page(call->x, &listing));
    return 0;
}

int listing_sandboxes(struct http_call *call, struct error *err)
{
    return list(call,
                (struct listing){.states = {[SANDBOX_RUNNING] = true, [SANDBOX_PAUSED] = true},
                                 .limit = DEFAULT_PAGE_SIZE},
                err);
}

int listing_running(struct http_call *call, struct error *err)
{
    return list(call, (struct listing){.states[SANDBOX_RUNNING] = true, .limit = INT64_MAX}, err);
}

int listing_snapshots(struct http_call *call, struct error *err)
{
    return list(
        call, (struct listing){.states[SANDBOX_SNAPSHOT] = true, .limit = DEFAULT_PAGE_SIZE}, err);
}
