/*
 * GET /v1/audit: one page of the audit log, oldest first.
 *
 * The log has no index, so a page is found by reading. The cursor is FROM-NEXT, two records'
 * numbers. The page begins at NEXT. The records from FROM are read again first, for the filter to
 * learn whose runs are still open there. A forged cursor can only hide the caller's own records.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/audit/reader.h"
#include "vmm/base/json_list.h"
#include "vmm/base/thread.h"
#include "vmm/sandbox/audit_filter.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/audit_redact.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/audit_logs.h"
#include "vmm/server/log.h"

/* A page ends at the first of these limits that it reaches, even if it is still empty. */
#define RECORDS_DEFAULT 100
#define RECORDS_MAX 1000
#define PAGE_SIZE_MAX (1 * MIB)
#define SEARCH_TIME (500 * MILLISECOND)

/* Rate limit (GCRA): a key's reading may take a tenth of one CPU. Each read adds ten times its
 * length, and the key is refused while that is over CREDIT ahead of now. */
#define COST_FACTOR 10
#define CREDIT (10 * SECOND)

struct page {
    struct audit_filter filter;
    bool is_whole; /* the records are shown as they are */
    int64_t limit;
    uint64_t from;
    uint64_t next; /* advances past each record that the page has covered */
    uint64_t last; /* the number of the last record read */
    int64_t deadline;
    size_t size;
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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static json_object *paid_until; /* by key id: a clock_now() time */

/* Charges a key for `span` of reading, which may be negative. With `may_refuse`, a key that is out
 * of credit is not charged, and the time that it must wait is returned. */
static int64_t charge(const char *key_id, int64_t span, bool may_refuse)
{
    HOLD(&lock);
    const int64_t now = clock_now();

    paid_until = paid_until ? paid_until : json_new_object();
    json_object_object_foreach (paid_until, id, time) {
        if (json_object_get_int64(time) < now)
            json_object_object_del(paid_until, id);
    }
    const int64_t until = MAX(spec_number(paid_until, key_id), now);
    if (may_refuse && until - now > CREDIT)
        return until - now - CREDIT;
    json_set_int(paid_until, key_id, until + COST_FACTOR * span);
    return 0;
}

static int read_line(void *context, const struct audit_line *line, struct error *err)
{
    struct page *page = context;
    struct seal seal;

    if (!line->ended || !seal_parse(line->text, line->size, &seal))
        return 0;
    page->last = seal.sequence;
    if (seal.sequence < page->from)
        return 0;
    /* The clock starts at the first new record, so that every page makes progress. */
    const bool is_new = seal.sequence >= page->next;
    if (is_new) {
        page->is_full = json_length(page->records) == (size_t)page->limit ||
                        page->size >= PAGE_SIZE_MAX || clock_now() > page->deadline;
        if (page->is_full)
            return -1;
        page->deadline = MIN(page->deadline, clock_now() + SEARCH_TIME);
        page->next = seal.sequence + 1;
    }
    SCOPED_JSON json_object *record = audit_filter_may_pass(&page->filter, line->text)
                                          ? json_parse_object(line->text, line->size, err)
                                          : NULL;
    if (!page->is_whole)
        audit_redact_learn(page->commands, record);
    if (!audit_filter_passes(&page->filter, record) || !is_new ||
        (!page->is_whole && !audit_redact(page->commands, record, page->filter.key_id)))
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
    return audit_locate(asked ? &(struct audit_settings){.path = asked} : &own, path, err);
}

static int read_log(const char *path, struct page *page, struct error *err)
{
    const uint64_t wanted = page->next;
    const bool is_missing = access(path, F_OK) < 0 && errno == ENOENT;

    if (!is_missing && audit_read_from(path, page->from, read_line, page, err) < 0 &&
        !page->is_full) {
        if (page->is_whole)
            return -1;
        log_failure("audit_read_failed", err);
        return fail(err, ERROR_AUDIT_ERROR,
                    "the audit log cannot be read now: the server's log says why");
    }
    if (wanted > page->last + 1)
        return fail(err, ERROR_CONFLICT,
                    "the log ends before this cursor, so it was reset: leave the cursor out");
    return 0;
}

/* A page's usual time is charged first, which also bounds how many a key can read at once. */
static int read_within_share(const struct http_call *call, const char *path, struct page *page,
                             struct error *err)
{
    const int64_t began = clock_now();
    const int64_t wait = charge(call->tenant->id, SEARCH_TIME, true);

    if (wait > 0)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "a key may spend 1/%d of the time reading the audit log: try again in %" PRId64
                    " s",
                    COST_FACTOR, wait / SECOND + 1);
    const int status = read_log(path, page, err);
    charge(call->tenant->id, clock_now() - began - SEARCH_TIME, false);
    return status;
}

int route_read_audit(struct http_call *call, struct error *err)
{
    const bool is_admin = call->tenant->admin;
    SCOPED(page_free)
    struct page page = {.is_whole = is_admin,
                        .limit = RECORDS_DEFAULT,
                        .deadline = NO_DEADLINE,
                        .records = json_new_array(),
                        .commands = json_new_object()};
    SCOPED_JSON json_object *logs = is_admin ? audit_logs_list() : NULL;
    char path[PATH_MAX];
    char cursor[48];

    if (read_query(call, &page, err) < 0 || choose_log(call, logs, path, err) < 0 ||
        (is_admin ? read_log(path, &page, err) : read_within_share(call, path, &page, err)) < 0)
        return -1;
    snprintf(cursor, sizeof(cursor), "%" PRIu64 "-%" PRIu64,
             audit_filter_needs_from(&page.filter, page.next), page.next);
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
