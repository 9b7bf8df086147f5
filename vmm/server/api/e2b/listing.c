/* The control plane's lists of sandboxes and snapshots. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/snapshot_store.h"

#define DEFAULT_PAGE_SIZE 100

struct listing {
    json_object *metadata;
    const char *template;
    const char *name; /* these two are of snapshots */
    const char *source;
    bool kinds[E2B_SANDBOX_SNAPSHOT + 1];
    bool oldest_first;
    int64_t started_after;
    int64_t limit;
    int64_t cursor; /* the serial number of the first to show; 0 for none */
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
    SCOPED_FREE char *copy = strdup(given ? given : "");

    if (!copy)
        return fail_memory(err);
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
        SCOPED_FREE char *copy = strdup(json_text(json_object_array_get_idx(states, i)));
        if (!copy)
            return fail_memory(err);
        for (char *rest = copy, *state; (state = strsep(&rest, ","));) {
            running |= !strcmp(state, "running");
            paused |= !strcmp(state, "paused");
            if (*state && strcmp(state, "running") != 0 && strcmp(state, "paused") != 0)
                return fail(err, ERROR_BAD_REQUEST, "'state' must be running or paused");
        }
    }
    listing->kinds[E2B_SANDBOX_RUNNING] &= running;
    listing->kinds[E2B_SANDBOX_PAUSED] &= paused;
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

static bool is_listed(const struct listing *listing, const struct e2b_sandbox *sandbox)
{
    json_object *metadata = json_get(sandbox->config, "metadata", json_type_object);

    json_object_object_foreach (listing->metadata, key, wanted) {
        if (!matches_filter(json_text(wanted), json_get_text(metadata, key)))
            return false;
    }
    if (listing->cursor && (listing->oldest_first ? sandbox->serial < listing->cursor
                                                  : sandbox->serial > listing->cursor))
        return false;
    return listing->kinds[sandbox->kind] && matches_filter(listing->template, sandbox->template) &&
           matches_filter(listing->name, sandbox->name) &&
           matches_filter(listing->source, json_get_text(sandbox->config, "sandboxID")) &&
           e2b_sandbox_facts(sandbox).started_at >= listing->started_after;
}

static int by_age(const void *a, const void *b)
{
    const int64_t first = (*(struct e2b_sandbox *const *)a)->serial;
    const int64_t second = (*(struct e2b_sandbox *const *)b)->serial;

    return (first > second) - (first < second);
}

static size_t length_of(struct e2b_sandbox *const *list)
{
    size_t count = 0;

    while (list[count])
        count++;
    return count;
}

static json_object *make_page(struct exchange *x, const struct listing *listing,
                              struct e2b_sandbox *const *all, size_t count)
{
    json_object *page = json_new_array();
    char token[24];

    for (size_t i = 0; i < count; i++) {
        const struct e2b_sandbox *sandbox = all[listing->oldest_first ? i : count - 1 - i];
        if (!is_listed(listing, sandbox))
            continue;
        if (json_object_array_length(page) == (size_t)listing->limit) {
            snprintf(token, sizeof(token), "%" PRId64, sandbox->serial);
            exchange_set_header(x, "X-Next-Token", token);
            break;
        }
        json_append(page, sandbox->kind == E2B_SANDBOX_SNAPSHOT ? copies_about_snapshot(sandbox)
                                                                : lifecycle_about(sandbox, false));
    }
    return page;
}

/* `defaults` has the route's kinds and page size. */
static int list(const struct http_call *call, struct listing defaults, struct error *err)
{
    SCOPED(listing_free) struct listing listing = defaults;
    SCOPED(e2b_sandbox_list_release)
    struct e2b_sandbox **running = e2b_sandbox_list(call->tenant, err);
    SCOPED(e2b_sandbox_list_release)
    struct e2b_sandbox **saved = snapshot_store_list(call->tenant, err);

    if (!running || !saved || read_listing(call->x, &listing, err) < 0)
        return -1;
    const size_t size = sizeof(struct e2b_sandbox *);
    const size_t count = length_of(running) + length_of(saved);
    SCOPED_FREE struct e2b_sandbox **all = calloc(count + 1, size);
    if (!all)
        return fail_memory(err);
    memcpy(mempcpy(all, running, length_of(running) * size), saved, length_of(saved) * size);
    qsort(all, count, size, by_age);
    exchange_reply_json(call->x, 200, make_page(call->x, &listing, all, count));
    return 0;
}

int listing_sandboxes(struct http_call *call, struct error *err)
{
    return list(
        call,
        (struct listing){.kinds = {[E2B_SANDBOX_RUNNING] = true, [E2B_SANDBOX_PAUSED] = true},
                         .limit = DEFAULT_PAGE_SIZE},
        err);
}

int listing_running(struct http_call *call, struct error *err)
{
    return list(call, (struct listing){.kinds[E2B_SANDBOX_RUNNING] = true, .limit = INT64_MAX},
                err);
}

int listing_snapshots(struct http_call *call, struct error *err)
{
    return list(call,
                (struct listing){.kinds[E2B_SANDBOX_SNAPSHOT] = true, .limit = DEFAULT_PAGE_SIZE},
                err);
}
