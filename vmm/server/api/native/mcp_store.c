#include "vmm/server/api/native/mcp_store.h"

#include <stdio.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/thread.h"
#include "vmm/server/database.h"

/* Beside the stored runs, in a folder that the confined server may write. */
#define FILE_NAME "runs/mcp.sqlite"
#define VERSION 1
#define UNUSED_MAX (30 * 86400 * SECOND)
/* Most requests then only read. */
#define USE_PRECISION (60 * SECOND)
#define OF_ONE " WHERE owner = ?1 AND id = ?2"

static const char schema[] =
    "CREATE TABLE conversations (owner TEXT, id TEXT, version TEXT, sandbox TEXT, used INTEGER,"
    " PRIMARY KEY (owner, id)) WITHOUT ROWID;"
    "CREATE INDEX by_owner ON conversations (owner, used);"
    "CREATE INDEX by_use ON conversations (used)";

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static sqlite3 *database;

/* All keys share the database, so no commit waits for the disk. A power cut may then lose the last
 * ones, and it ends their sandboxes too. */
static int open_database(struct error *err)
{
    char state[PATH_MAX];

    if (database)
        return 0;
    if (paths_state(state, err) < 0)
        return -1;
    SCOPED_FREE char *path = text_format("%s/" FILE_NAME, state);
    database = database_open(path, schema, VERSION, err);
    return database ? database_do(database, err, "PRAGMA synchronous = NORMAL", "") : -1;
}

/* A key's id would not do, since every key from MAYFLY_API_KEY has the same one. */
static const char *owner_of(const struct tenant *tenant)
{
    return tenant->volume_owner;
}

int mcp_store_add(const struct tenant *tenant, const char *id, const char *version,
                  struct error *err)
{
    HOLD(&mutex);
    const int64_t now = calendar_now();

    if (open_database(err) < 0 ||
        database_do(database, err, "INSERT OR IGNORE INTO conversations VALUES (?, ?, ?, '', ?)",
                    "ttti", owner_of(tenant), id, version, now) < 0 ||
        database_do(database, err, "DELETE FROM conversations WHERE used < ?", "i",
                    now - UNUSED_MAX) < 0)
        return -1;
    return database_do(database, err,
                       "DELETE FROM conversations WHERE owner = ?1 AND used <= (SELECT used FROM "
                       "conversations WHERE owner = ?1 ORDER BY used DESC LIMIT 1 OFFSET ?2)",
                       "ti", owner_of(tenant), (int64_t)MCP_CONVERSATIONS_MAX);
}

/* `rows` is NULL after a failure. */
static int read_row(json_object *rows, struct mcp_conversation *conversation, struct error *err)
{
    if (!rows)
        return -1;
    if (json_length(rows) == 0)
        return fail(err, ERROR_NOT_FOUND,
                    "this key has no such MCP session: it may have ended, so initialize another");
    json_object *row = json_object_array_get_idx(rows, 0);
    snprintf(conversation->version, sizeof(conversation->version), "%s",
             json_get_text(row, "version") ?: "");
    snprintf(conversation->sandbox, sizeof(conversation->sandbox), "%s",
             json_get_text(row, "sandbox") ?: "");
    return 0;
}

int mcp_store_find(const struct tenant *tenant, const char *id, struct mcp_conversation *found,
                   struct error *err)
{
    HOLD(&mutex);
    const int64_t now = calendar_now();
    struct error ignored;

    if (open_database(err) < 0)
        return -1;
    database_do(database, &ignored, "UPDATE conversations SET used = ?3" OF_ONE " AND used < ?4",
                "ttii", owner_of(tenant), id, now, now - USE_PRECISION);
    SCOPED_JSON json_object *rows = database_query(
        database, err, "SELECT * FROM conversations" OF_ONE, "tt", owner_of(tenant), id);
    return read_row(rows, found, err);
}

int mcp_store_set_sandbox(const struct tenant *tenant, const char *id, const char *sandbox,
                          struct error *err)
{
    HOLD(&mutex);

    if (open_database(err) < 0)
        return -1;
    SCOPED_JSON json_object *rows =
        database_query(database, err, "UPDATE conversations SET sandbox = ?3" OF_ONE " RETURNING *",
                       "ttt", owner_of(tenant), id, sandbox);
    return read_row(rows, &(struct mcp_conversation){0}, err);
}

int mcp_store_remove(const struct tenant *tenant, const char *id, struct mcp_conversation *removed,
                     struct error *err)
{
    HOLD(&mutex);

    if (open_database(err) < 0)
        return -1;
    SCOPED_JSON json_object *rows =
        database_query(database, err, "DELETE FROM conversations" OF_ONE " RETURNING *", "tt",
                       owner_of(tenant), id);
    return read_row(rows, removed, err);
}
