/* The tables of one key's runs, and the statements on them. */
#include "vmm/server/api/native/run_store.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/thread.h"
#include "vmm/base/units.h"
#include "vmm/sandbox/spec.h"

/* For each key. */
#define RUNS_MAX 200000
#define WEBHOOKS_MAX 10000
/* Large values are kept in parts, so that none has to be read whole. */
#define PART_SIZE (256 * KIB)
/* Work that is unfinished and has no valid key is removed after this long. Until then it may be
 * that of another server, which is down. */
#define ABANDONED_AFTER (7 * 86400 * SECOND)

/* The values that a run has in `parts`. Its uploads follow the last. */
enum item {
    ITEM_RESULT,
    ITEM_FIELDS,
    ITEM_UPLOADS,
};

/* Times are by the calendar. `webhook` is NULL once there is nothing more to send. A result that is
 * dropped stays in `parts` until then. */
static const char schema[] =
    "CREATE TABLE runs ("
    "  number INTEGER PRIMARY KEY AUTOINCREMENT, id NOT NULL UNIQUE, idempotency_key UNIQUE,"
    "  fingerprint, created, tool, state, server, request, cancelled_by,"
    "  committed, finished, expires, status, size DEFAULT 0, dropped DEFAULT 0,"
    "  webhook, attempts DEFAULT 0, retry_at);"
    "CREATE TABLE parts (run, item, part, data, PRIMARY KEY (run, item, part));"
    "CREATE TABLE totals AS SELECT 0 AS runs, 0 AS bytes;"
    "CREATE INDEX by_expiry ON runs (expires);"
    "CREATE INDEX results ON runs (finished) WHERE NOT dropped;"
    "CREATE INDEX webhooks ON runs (retry_at, size) WHERE webhook NOT NULL;"
    "CREATE TRIGGER added AFTER INSERT ON runs BEGIN UPDATE totals SET runs = runs + 1; END;"
    "CREATE TRIGGER changed AFTER UPDATE OF size, dropped, webhook ON runs BEGIN"
    "  UPDATE totals SET bytes = bytes + new.size * (NOT new.dropped)"
    "                                  - old.size * (NOT old.dropped);"
    "  DELETE FROM parts WHERE run = new.number AND item = 0 AND new.dropped"
    "                          AND new.webhook ISNULL;"
    "END;"
    "CREATE TRIGGER removed AFTER DELETE ON runs BEGIN"
    "  UPDATE totals SET runs = runs - 1, bytes = bytes - old.size * (NOT old.dropped);"
    "  DELETE FROM parts WHERE run = old.number;"
    "END";

#define RECORD "number, id, fingerprint, created, tool, state, committed, status, size, dropped"

#define UNDONE " WHERE server = ? AND (expires ISNULL OR webhook NOT NULL)"

/* Like database_query(). The caller holds the store's mutex. */
#define query(store, err, ...)                                                                     \
    (run_store_database(store, schema, err) ? database_query((store)->database, err, __VA_ARGS__)  \
                                            : NULL)
#define execute(...) database_done(query(__VA_ARGS__))

static json_object *first_row(json_object *rows)
{
    return rows ? json_object_array_get_idx(rows, 0) : NULL;
}

int run_store_begin(struct run_store *store, struct error *err)
{
    pthread_mutex_lock(&store->mutex);
    if (execute(store, err, "BEGIN IMMEDIATE", "") == 0)
        return 0;
    pthread_mutex_unlock(&store->mutex);
    return -1;
}

int run_store_end(struct run_store *store, int status, struct error *err)
{
    struct error ignored;

    if (status < 0 || (status = execute(store, err, "COMMIT", "")) < 0)
        execute(store, &ignored, "ROLLBACK", "");
    pthread_mutex_unlock(&store->mutex);
    return status;
}

static int write_item(struct run_store *store, int64_t number, size_t item, const char *data,
                      size_t size, struct error *err)
{
    for (size_t done = 0; done < size; done += PART_SIZE) {
        if (execute(store, err, "INSERT INTO parts VALUES (?, ?, ?, ?)", "iiib", number,
                    (int64_t)item, (int64_t)(done / PART_SIZE), data + done,
                    (size_t)MIN(size - done, PART_SIZE)) < 0)
            return -1;
    }
    return 0;
}

/* Appends the part that begins at `offset`. Returns 0 if there is none. */
static int read_part(struct run_store *store, int64_t number, size_t item, size_t offset,
                     struct buffer *value, struct error *err)
{
    HOLD(&store->mutex);
    SCOPED_JSON json_object *rows =
        query(store, err, "SELECT data FROM parts WHERE run = ? AND item = ? AND part = ?", "iii",
              number, (int64_t)item, (int64_t)((offset + PART_SIZE - 1) / PART_SIZE));
    json_object *data = json_get(first_row(rows), "data", json_type_string);

    if (data)
        buffer_append(value, json_object_get_string(data),
                      (size_t)json_object_get_string_len(data));
    return rows ? data != NULL : -1;
}

static int read_item(struct run_store *store, int64_t number, size_t item, struct buffer *value,
                     struct error *err)
{
    int found;

    while ((found = read_part(store, number, item, value->size, value, err)) > 0)
        continue;
    return found;
}

int run_store_read_result(struct run_store *store, int64_t number, size_t done, struct buffer *part,
                          struct error *err)
{
    const int found = read_part(store, number, ITEM_RESULT, done, part, err);

    return found == 0 ? fail_result_dropped(err) : MIN(found, 0);
}

static int check_limits(struct run_store *store, bool has_webhook, struct error *err)
{
    SCOPED_JSON json_object *rows =
        query(store, err,
              "SELECT (SELECT runs FROM totals) AS runs, count(*) AS webhooks, sum(size) AS bytes"
              "  FROM runs INDEXED BY webhooks WHERE ? AND webhook NOT NULL",
              "i", (int64_t)has_webhook);

    if (spec_number(first_row(rows), "runs") >= RUNS_MAX)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "this key has %d runs stored: wait for some to expire", RUNS_MAX);
    if (spec_number(first_row(rows), "webhooks") >= WEBHOOKS_MAX ||
        (uint64_t)spec_number(first_row(rows), "bytes") > service.stored_max)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "this key's undelivered webhooks are at the limit of %d, or of %s",
                    WEBHOOKS_MAX, units_format_size(service.stored_max).text);
    return rows ? 0 : -1;
}

int run_store_add(struct run_store *store, struct run_record *record, const char *idempotency_key,
                  const struct run_request *run_request, struct error *err)
{
    SCOPED_JSON json_object *about = run_request_describe(run_request);
    size_t size;
    const char *fields = json_format(run_request->fields, false, &size);

    size_t total = size;

    for (size_t i = 0; i < run_request->form_upload_count; i++)
        total += run_request->uploads[i].content.size + strlen(run_request->uploads[i].path);
    if (check_limits(store, run_request->webhook, err) < 0 ||
        run_stores_check_room(total, false, err) < 0 ||
        execute(store, err,
                "INSERT INTO runs (id, idempotency_key, fingerprint, created, tool, state, server,"
                "  request, webhook) VALUES (?, ?, ?, ?, nullif(?, ''), ?, ?, ?, ?)",
                "tttitiitt", record->id, idempotency_key, record->fingerprint, record->created,
                record->tool, (int64_t)record->state, run_stores_this_server(),
                json_format(about, false, NULL), run_request->webhook) < 0)
        return -1;
    const int64_t number = sqlite3_last_insert_rowid(store->database);
    int status = write_item(store, number, ITEM_FIELDS, fields, size, err);
    for (size_t i = 0; status == 0 && i < run_request->form_upload_count; i++) {
        const struct buffer *content = &run_request->uploads[i].content;
        status = write_item(store, number, ITEM_UPLOADS + i, content->data, content->size, err);
    }
    record->number = number;
    store->due_at = 0;
    return status;
}

struct run_request *run_store_read_request(struct run_store *store, json_object *row,
                                           struct tenant *tenant, struct error *err)
{
    const int64_t number = spec_number(row, "number");
    const char *text = json_get_text(row, "request") ?: "";
    SCOPED_JSON json_object *about = json_parse_object(text, strlen(text), err);
    SCOPED_BUFFER struct buffer fields = {0};

    if (!about || read_item(store, number, ITEM_FIELDS, &fields, err) < 0)
        return NULL;
    SCOPED_RUN_REQUEST struct run_request *run_request = run_request_restore(about, &fields, err);
    for (size_t i = 0; run_request && i < run_request->upload_count; i++) {
        if (read_item(store, number, ITEM_UPLOADS + i, &run_request->uploads[i].content, err) < 0)
            return NULL;
    }
    if (!run_request || run_request_complete(run_request, tenant, err) < 0)
        return NULL;
    run_request->request.stored.is_repeat = true;
    return TAKE(run_request);
}

void run_record_read(struct run_record *record, json_object *row)
{
    *record =
        (struct run_record){.number = spec_number(row, "number"),
                            .created = spec_number(row, "created"),
                            .state = (enum run_state)MIN(spec_number(row, "state"), RUN_FINISHED),
                            .committed = spec_number(row, "committed"),
                            .dropped = spec_number(row, "dropped"),
                            .status = (unsigned)spec_number(row, "status"),
                            .size = (size_t)spec_number(row, "size")};
    snprintf(record->id, sizeof(record->id), "%s", json_get_text(row, "id") ?: "");
    snprintf(record->tool, sizeof(record->tool), "%s", json_get_text(row, "tool") ?: "");
    snprintf(record->fingerprint, sizeof(record->fingerprint), "%s",
             json_get_text(row, "fingerprint") ?: "");
}

static int find(struct run_store *store, const char *sql, const char *wanted,
                struct run_record *record, struct error *err)
{
    HOLD(&store->mutex);
    SCOPED_JSON json_object *rows = query(store, err, sql, "t", wanted);

    if (first_row(rows))
        run_record_read(record, first_row(rows));
    return rows ? first_row(rows) != NULL : -1;
}

int run_store_find(struct run_store *store, const char *id, struct run_record *record,
                   struct error *err)
{
    return find(store, "SELECT " RECORD " FROM runs WHERE id = ?", id, record, err);
}

int run_store_find_replay(struct run_store *store, const char *idempotency_key,
                          struct run_record *record, struct error *err)
{
    return find(store, "SELECT " RECORD " FROM runs WHERE idempotency_key = ?", idempotency_key,
                record, err);
}

int run_store_find_or_close(struct run_store *store, const char *idempotency_key,
                            struct run_record *record, struct error *err)
{
    const int64_t now = calendar_now();

    if (run_store_begin(store, err) < 0)
        return -1;
    int found = run_store_find_replay(store, idempotency_key, record, err);
    if (found == 0 &&
        (check_limits(store, false, err) < 0 ||
         execute(
             store, err,
             "INSERT INTO runs (id, idempotency_key, created, state, finished, expires, dropped)"
             "  VALUES (hex(randomblob(16)), ?1, ?2, ?3, ?2, ?4, 1)",
             "tiii", idempotency_key, now, (int64_t)RUN_FINISHED, now + service.retention) < 0))
        found = -1;
    store->due_at = 0;
    return run_store_end(store, MIN(found, 0), err) < 0 ? -1 : found;
}

json_object *run_store_list(struct run_store *store, size_t most, struct error *err)
{
    HOLD(&store->mutex);

    return query(store, err,
                 "SELECT * FROM (SELECT " RECORD " FROM runs WHERE expires ISNULL"
                 "  ORDER BY number DESC LIMIT ?1) UNION ALL SELECT * FROM (SELECT " RECORD
                 "  FROM runs WHERE NOT dropped AND finished NOT NULL"
                 "  ORDER BY finished DESC LIMIT ?1)",
                 "i", (int64_t)most);
}

/* The conditions make sure that a run starts once, whatever the servers believe. */
json_object *run_store_advance(struct run_store *store, int64_t number, enum run_state state,
                               struct error *err)
{
    HOLD(&store->mutex);
    SCOPED_JSON json_object *rows =
        query(store, err,
              "UPDATE runs SET state = ? WHERE number = ? AND server = ? AND state < ?"
              "  RETURNING cancelled_by",
              "iiii", (int64_t)state, number, run_stores_this_server(), (int64_t)RUN_RUNNING);

    if (rows && !first_row(rows))
        error_set(err, ERROR_CONFLICT, "the run has started already");
    return json_object_get(first_row(rows));
}

int run_store_cancel(struct run_store *store, int64_t number, json_object *by, bool drop,
                     struct error *err)
{
    HOLD(&store->mutex);

    store->due_at = 0;
    return execute(store, err,
                   "UPDATE runs SET cancelled_by = coalesce(cancelled_by, ?),"
                   "  dropped = dropped OR ? WHERE number = ?",
                   "tii", json_format(by, false, NULL), (int64_t)drop, number);
}

/* The newest result stays, however large it is. */
static int drop_oldest(struct run_store *store, int64_t newest, struct error *err)
{
    int dropped;

    while ((dropped = execute(store, err,
                              "UPDATE runs SET dropped = 1 WHERE (SELECT bytes FROM totals) > ?"
                              "  AND number = (SELECT number FROM runs WHERE NOT dropped"
                              "    AND finished NOT NULL AND number != ? ORDER BY finished LIMIT 1)"
                              "  RETURNING 1",
                              "ii", (int64_t)service.stored_max, newest)) > 0)
        continue;
    return dropped;
}

static int finish(struct run_store *store, const struct run_record *record,
                  const struct buffer *result, bool frees_idempotency_key, struct error *err)
{
    const int64_t now = calendar_now();
    SCOPED_JSON json_object *rows = query(
        store, err,
        "UPDATE runs SET state = ?, status = ?, size = ?, committed = ?4, finished = ?5,"
        "  retry_at = ?5, expires = ?6, dropped = dropped OR ?7,"
        "  webhook = iif(?4, webhook, NULL), request = NULL,"
        "  idempotency_key = iif(?8, NULL, idempotency_key)"
        "  WHERE number = ?9 AND finished ISNULL RETURNING NOT dropped OR webhook NOT NULL AS kept",
        "iiiiiiiii", (int64_t)RUN_FINISHED, (int64_t)record->status, (int64_t)record->size,
        (int64_t)record->committed, now, now + service.retention, (int64_t)record->dropped,
        (int64_t)frees_idempotency_key, record->number);

    if (!first_row(rows))
        return rows ? 0 : -1;
    if (execute(store, err, "DELETE FROM parts WHERE run = ?", "i", record->number) < 0 ||
        drop_oldest(store, record->number, err) < 0)
        return -1;
    if (!spec_number(first_row(rows), "kept"))
        return 0;
    if (run_stores_check_room(result->size, true, err) < 0)
        return -1;
    return write_item(store, record->number, ITEM_RESULT, result->data, result->size, err);
}

int run_store_finish(struct run_store *store, const struct run_record *record,
                     const struct buffer *result, bool frees_idempotency_key, struct error *err)
{
    if (run_store_begin(store, err) < 0)
        return -1;
    store->due_at = 0;
    return run_store_end(store, finish(store, record, result, frees_idempotency_key, err), err);
}

/* Leaves in `taken` the ids of the runs that are now this server's. */
static int take_over(struct run_store *store, bool has_key, json_object *taken, struct error *err)
{
    SCOPED_JSON json_object *servers =
        query(store, err,
              "SELECT server FROM runs WHERE expires ISNULL"
              "  UNION SELECT server FROM runs WHERE webhook NOT NULL",
              "");

    for (size_t i = 0; i < json_length(servers); i++) {
        const int64_t server = spec_number(json_object_array_get_idx(servers, i), "server");
        if (run_stores_server_lives(server))
            continue;
        SCOPED_JSON json_object *rows =
            has_key ? query(store, err, "UPDATE runs SET server = ?" UNDONE " RETURNING id", "ii",
                            run_stores_this_server(), server)
                    : query(store, err, "DELETE FROM runs" UNDONE " AND created < ?", "ii", server,
                            calendar_now() - ABANDONED_AFTER);
        if (!rows)
            return -1;
        for (size_t j = 0; j < json_length(rows); j++)
            json_set_flag(taken, json_get_text(json_object_array_get_idx(rows, j), "id") ?: "",
                          true);
    }
    return servers ? 0 : -1;
}

/* While there is unfinished work, the next sweep is due at once. */
static int plan_next_sweep(struct run_store *store, bool has_key, struct error *err)
{
    SCOPED_JSON json_object *rows =
        query(store, err,
              "SELECT runs, (SELECT count(*) FROM runs WHERE expires ISNULL) AS unfinished,"
              "  (SELECT min(expires) FROM runs) AS expires,"
              "  EXISTS (SELECT 1 FROM runs WHERE webhook NOT NULL) AS webhooks FROM totals",
              "");
    json_object *totals = first_row(rows);

    if (!rows)
        return -1;
    store->count = (size_t)(spec_number(totals, "runs") - spec_number(totals, "unfinished"));
    store->due_at = spec_span(totals, "expires");
    if (spec_number(totals, "unfinished") || spec_number(totals, "webhooks"))
        store->due_at = has_key ? 0 : calendar_now() + 60 * SECOND;
    return 0;
}

json_object *run_store_sweep(struct run_store *store, bool has_key, struct error *err)
{
    SCOPED_JSON json_object *taken = json_new_object();
    const int64_t now = calendar_now();
    HOLD(&store->mutex);

    if (execute(store, err, "DELETE FROM runs WHERE expires <= ? AND webhook ISNULL", "i", now) <
            0 ||
        take_over(store, has_key, taken, err) < 0 || plan_next_sweep(store, has_key, err) < 0)
        return NULL;
    json_object *rows = query(store, err,
                              "SELECT " RECORD ", request, cancelled_by"
                              "  FROM runs WHERE expires ISNULL AND server = ? ORDER BY number",
                              "i", run_stores_this_server());
    for (size_t i = 0; i < json_length(rows); i++) {
        json_object *row = json_object_array_get_idx(rows, i);
        json_set_flag(row, "taken", json_get_flag(taken, json_get_text(row, "id") ?: ""));
    }
    return rows;
}

json_object *run_store_due_webhooks(struct run_store *store, struct error *err)
{
    HOLD(&store->mutex);

    return query(
        store, err,
        "SELECT number, id, size, finished, webhook, attempts FROM runs"
        "  WHERE webhook NOT NULL AND retry_at <= ? AND server = ? ORDER BY retry_at LIMIT ?",
        "iii", calendar_now(), run_stores_this_server(), (int64_t)(2 * WEBHOOKS_SENDING_MAX));
}

int run_store_note_attempt(struct run_store *store, int64_t number, int64_t retry_at,
                           struct error *err)
{
    HOLD(&store->mutex);

    return execute(store, err,
                   "UPDATE runs SET attempts = attempts + 1, retry_at = ?1,"
                   "  webhook = iif(?1, webhook, NULL) WHERE number = ?2",
                   "ii", retry_at, number);
}
