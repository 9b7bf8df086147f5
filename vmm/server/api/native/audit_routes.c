/*
 * GET /v1/audit: one page of the audit log, oldest first.
 *
 * The log has no index, so a page is found by reading. The cursor is FROM-NEXT, two records'
 * numbers. The page begins at NEXT. To know whose runs are still open there, the filter must have
 * seen the records from FROM on. What it has learnt is saved for the next page, so they are read
 * again only if that is lost, as in a restart. That replay may take several pages, which are empty
 * and have the same cursor. A forged cursor can only hide the caller's own records.
 */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/audit/reader.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/sandbox/audit_filter.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/audit_readers.h"
#include "vmm/server/api/native/audit_redact.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/audit_logs.h"
#include "vmm/server/log.h"

/* A page ends at the first of these limits that it reaches, even if it is still empty. */
#define RECORDS_DEFAULT 100
#define RECORDS_MAX 1000
#define PAGE_SIZE_MAX (1 * MIB)
#define PARSED_MAX (8 * MIB)
#define SEARCH_TIME (500 * MILLISECOND)
#define LINES_BETWEEN_POLLS 4096

struct page {
    struct audit_filter filter;
    bool is_whole; /* the records are shown as they are */
    int64_t limit;
    int gone;      /* readable once the client has left */
    uint64_t from; /* these two are the cursor */
    uint64_t next;
    uint64_t at;   /* the filter has seen the records before this one */
    uint64_t last; /* the number of the last record read */
    int64_t deadline;
    size_t size;
    size_t parsed;
    bool is_full;
    json_object *records;
    json_object *commands; /* for audit_redact() */
};

static void page_free(struct page *page)
{
    audit_filter_end(&page->filter);
    json_release(&page->records);
    json_release(&page->commands);
}

static int read_line(void *context, const struct audit_line *line, struct error *err)
{
    struct page *page = context;
    struct seal seal;

    if (line->number % LINES_BETWEEN_POLLS == 0 && fd_wait(page->gone, POLLIN, clock_now()) == 0)
        return fail(err, ERROR_CLIENT_GONE, "the client has gone");
    if (!line->ended || !seal_parse(line->text, line->size, &seal))
        return 0;
    page->last = seal.sequence;
    if (seal.sequence < page->at)
        return 0;
    page->is_full = json_length(page->records) == (size_t)page->limit ||
                    page->size >= PAGE_SIZE_MAX || page->parsed >= PARSED_MAX ||
                    clock_now() > page->deadline;
    if (page->is_full)
        return -1;
    /* The clock starts at the first record that is not skipped, so that every page makes progress.
     * Only a part of one file is ever skipped. */
    page->deadline = MIN(page->deadline, clock_now() + SEARCH_TIME);
    page->at = seal.sequence + 1;
    SCOPED_JSON json_object *record = audit_filter_may_pass(&page->filter, line->text)
                                          ? json_parse_object(line->text, line->size, err)
                                          : NULL;
    page->parsed += record ? line->size : 0;
    /* Both must see every record, and the filter must see it whole. */
    const bool passes = audit_filter_passes(&page->filter, record);
    const bool is_shown =
        page->is_whole || audit_redact(page->commands, record, page->filter.key_id);
    if (!passes || !is_shown || seal.sequence < page->next)
        return 0;
    page->size += line->size;
    json_append(page->records, TAKE(record));
    return 0;
}

static int read_cursor(const char *text, struct page *page, struct error *err)
{
    static const char digits[] = "0123456789";

    if (!text)
        return 0;
    const char *dash = text + strspn(text, digits);
    const size_t second = *dash == '-' ? strspn(dash + 1, digits) : 0;
    if (dash == text || second == 0 || dash[1 + second])
        return fail(err, ERROR_BAD_REQUEST, "cursor: it must be the \"next\" of an earlier page");
    page->next = strtoull(dash + 1, NULL, 10);
    page->from = MIN(strtoull(text, NULL, 10), page->next);
    return 0;
}

static int read_query(const struct http_call *call, struct page *page, struct error *err)
{
    const struct exchange *x = call->x;

    page->filter = (struct audit_filter){
        .id = exchange_query(x, "id"),
        .task = exchange_query(x, "task"),
        .tool = exchange_query(x, "tool"),
        .event = exchange_query(x, "event"),
        .status = exchange_query(x, "status"),
        .label = exchange_query(x, "label"),
        .key = exchange_query(x, "key"),
        .key_id = call->tenant->admin ? NULL : call->tenant->id,
        .since = exchange_query(x, "since"),
        .until = exchange_query(x, "until"),
    };
    if (query_check(x,
                    FIELDS("id", "task", "tool", "event", "status", "label", "key", "since",
                           "until", "limit", "cursor", "log"),
                    err) < 0 ||
        query_count(x, "limit", RECORDS_MAX, &page->limit, err) < 0 ||
        read_cursor(exchange_query(x, "cursor"), page, err) < 0)
        return -1;
    return audit_filter_begin(&page->filter, err);
}

/* The caller's own log, or for an admin any of `logs`. */
static int choose_log(const struct http_call *call, json_object *logs, char path[PATH_MAX],
                      struct error *err)
{
    const struct audit_settings own = audit_logs_settings(call->tenant);
    SCOPED_FREE const char **known = json_text_list(logs, 0);
    const char *asked = exchange_query(call->x, "log");

    if (asked && !text_list_has(known, asked))
        return fail(err, ERROR_FORBIDDEN,
                    "log: only an admin may choose one, and only from \"logs\"");
    const struct audit_settings chosen = {.path = asked};
    return audit_locate(asked ? &chosen : &own, path, err);
}

/* Names a search at its cursor, by all that decides what the filter learns. */
static struct sha256_digest name_search(const struct page *page, const char *path)
{
    const struct audit_filter *filter = &page->filter;
    const char *const parts[] = {path,         filter->id,    filter->task,
                                 filter->tool, filter->label, filter->key};
    SCOPED_BUFFER struct buffer text = {0};

    buffer_printf(&text, "%" PRIu64 "-%" PRIu64, page->from, page->next);
    for (size_t i = 0; i < ARRAY_LEN(parts); i++)
        buffer_printf(&text, " %s", parts[i] ? sha256_of(parts[i], strlen(parts[i])).hex : "-");
    return sha256_of(text.data, text.size);
}

static void restore_search(struct page *page, const char *key_id, const char *path)
{
    SCOPED_JSON json_object *state = audit_readers_take(key_id, name_search(page, path).hex);

    page->at = state ? (uint64_t)spec_number(state, "at") : page->from;
    if (!state)
        return;
    json_release(&page->filter.runs);
    json_release(&page->commands);
    page->filter.runs = json_object_get(spec_part(state, "runs"));
    page->commands = json_object_get(spec_part(state, "commands"));
}

/* Also advances the cursor, unless the page has ended within a replay. */
static void save_search(struct page *page, const char *key_id, const char *path)
{
    const uint64_t first_open = audit_filter_keep_open(&page->filter, page->at);
    json_object *state = json_new_object();

    if (page->at >= page->next) {
        page->from = first_open;
        page->next = page->at;
    }
    json_set_int(state, "at", (int64_t)page->at);
    json_set(state, "runs", TAKE(page->filter.runs));
    json_set(state, "commands", TAKE(page->commands));
    audit_readers_save(key_id, name_search(page, path).hex, state);
}

static int read_log(const char *path, struct page *page, struct error *err)
{
    const bool is_missing = access(path, F_OK) < 0 && errno == ENOENT;

    if (!is_missing && audit_read_from(path, page->at, read_line, page, err) < 0) {
        if (page->is_full)
            return 0;
        if (page->is_whole || err->code == ERROR_CLIENT_GONE)
            return -1;
        log_failure("audit_read_failed", err);
        return fail(err, ERROR_AUDIT_ERROR,
                    "the audit log cannot be read now: the server's log says why");
    }
    if (page->next > page->last + 1)
        return fail(err, ERROR_CONFLICT,
                    "the log ends before this cursor, so it was reset: leave the cursor out");
    return 0;
}

static int search(const struct http_call *call, const char *path, struct page *page,
                  struct error *err)
{
    restore_search(page, call->tenant->id, path);
    if (read_log(path, page, err) < 0)
        return -1;
    save_search(page, call->tenant->id, path);
    return 0;
}

/* A page's usual time is charged first, which also bounds how many a key can read at once. */
static int search_within_share(const struct http_call *call, const char *path, struct page *page,
                               struct error *err)
{
    const int64_t began = clock_now();
    const int64_t wait = audit_readers_charge(call->tenant->id, SEARCH_TIME);

    if (wait > 0)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "a key may spend 1/%d of the time reading the audit log: try again in %" PRId64
                    " s",
                    AUDIT_SHARE, wait / SECOND + 1);
    const int status = search(call, path, page, err);
    audit_readers_adjust(call->tenant->id, clock_now() - began - SEARCH_TIME);
    return status;
}

int route_read_audit(struct http_call *call, struct error *err)
{
    const bool is_admin = call->tenant->admin;
    SCOPED(page_free)
    struct page page = {.is_whole = is_admin,
                        .limit = RECORDS_DEFAULT,
                        .gone = exchange_gone(call->x),
                        .deadline = NO_DEADLINE,
                        .records = json_new_array(),
                        .commands = json_new_object()};
    SCOPED_JSON json_object *logs = is_admin ? audit_logs_list() : NULL;
    char path[PATH_MAX];
    char cursor[48];

    if (read_query(call, &page, err) < 0 || choose_log(call, logs, path, err) < 0)
        return -1;
    if ((is_admin ? search : search_within_share)(call, path, &page, err) < 0)
        return -1;
    snprintf(cursor, sizeof(cursor), "%" PRIu64 "-%" PRIu64, page.from, page.next);
    json_object *answer = json_new_object();
    json_set(answer, "records", TAKE(page.records));
    json_set_flag(answer, "more", page.is_full);
    json_set_text(answer, "next", cursor);
    if (is_admin) {
        json_set_text(answer, "log", path);
        json_set(answer, "logs", TAKE(logs));
    }
    exchange_reply_json(call->x, 200, answer);
    return 0;
}
