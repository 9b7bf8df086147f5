#include "vmm/server/database.h"

#include <stdarg.h>
#include <sys/stat.h>

#include "vmm/base/memory.h"

/* How long to wait for another process's transaction. */
#define BUSY_TIMEOUT_MS 30000

/* These are kept in the file. auto_vacuum gives freed space back, and must come first. */
static const char file_settings[] = "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL";
static const char settings[] = "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                               "PRAGMA journal_size_limit = 4194304; PRAGMA cache_size = -256;"
                               "PRAGMA temp_store = MEMORY";

static int fail_database(sqlite3 *database, struct error *err)
{
    return fail(err, sqlite3_errcode(database) == SQLITE_FULL ? ERROR_DISK_FULL : ERROR_HOST_ERROR,
                "cannot use the stored runs in the state folder: %s", sqlite3_errmsg(database));
}

static int execute(sqlite3 *database, const char *script, struct error *err)
{
    return sqlite3_exec(database, script, NULL, NULL, NULL) ? fail_database(database, err) : 0;
}

/* Returns the file's version, which is 0 for a new one. */
static int read_version(sqlite3 *database, int latest, struct error *err)
{
    SCOPED_JSON json_object *rows = database_query(database, err, "PRAGMA user_version", "");
    int64_t found;

    if (!rows)
        return -1;
    if (!json_get_int(json_object_array_get_idx(rows, 0), "user_version", 0, latest, &found))
        return fail(err, ERROR_HOST_ERROR, "a later mayfly wrote this key's stored runs");
    return (int)found;
}

/* The version is read again under the lock, since another process may be creating the file too. */
static int prepare_file(sqlite3 *database, const char *schema, int version, struct error *err)
{
    int found = execute(database, settings, err) < 0 ? -1 : read_version(database, version, err);

    if (found != 0)
        return MIN(found, 0);
    SCOPED_FREE char *script = text_format("%s; PRAGMA user_version = %d", schema, version);
    if (execute(database, file_settings, err) < 0 ||
        execute(database, "BEGIN IMMEDIATE", err) < 0 ||
        (found = read_version(database, version, err)) < 0 ||
        (found == 0 && execute(database, script, err) < 0))
        return -1;
    return execute(database, "COMMIT", err);
}

sqlite3 *database_open(const char *path, const char *schema, int version, struct error *err)
{
    sqlite3 *database = NULL;

    /* Not open(): closing any descriptor of the file would drop this process's locks on it. */
    mknod(path, S_IFREG | 0600, 0);
    if (sqlite3_open_v2(path, &database, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL) ||
        sqlite3_busy_timeout(database, BUSY_TIMEOUT_MS))
        fail_database(database, err);
    else if (prepare_file(database, schema, version, err) == 0)
        return database;
    sqlite3_close(database);
    return NULL;
}

static int bind(sqlite3_stmt *statement, const char *types, va_list *values)
{
    int status = SQLITE_OK;

    for (int at = 1; status == SQLITE_OK && *types; at++, types++) {
        if (*types == 'i') {
            status = sqlite3_bind_int64(statement, at, va_arg(*values, int64_t));
        } else if (*types == 't') {
            status = sqlite3_bind_text(statement, at, va_arg(*values, char *), -1, SQLITE_STATIC);
        } else {
            const void *data = va_arg(*values, void *);
            status =
                sqlite3_bind_blob64(statement, at, data, va_arg(*values, size_t), SQLITE_STATIC);
        }
    }
    return status;
}

static json_object *read_row(sqlite3_stmt *statement)
{
    json_object *row = json_new_object();

    for (int i = 0; i < sqlite3_column_count(statement); i++) {
        const char *name = sqlite3_column_name(statement, i);
        const int type = sqlite3_column_type(statement, i);

        if (type == SQLITE_INTEGER) {
            json_set_int(row, name, sqlite3_column_int64(statement, i));
        } else if (type != SQLITE_NULL) {
            const char *data = sqlite3_column_blob(statement, i);
            json_set(
                row, name,
                json_object_new_string_len(data ? data : "", sqlite3_column_bytes(statement, i)));
        }
    }
    return row;
}

json_object *database_query(sqlite3 *database, struct error *err, const char *sql,
                            const char *types, ...)
{
    json_object *rows = json_new_array();
    sqlite3_stmt *statement = NULL;
    va_list values;

    va_start(values, types);
    int status = sqlite3_prepare_v2(database, sql, -1, &statement, NULL);
    if (status == SQLITE_OK && (status = bind(statement, types, &values)) == SQLITE_OK) {
        while ((status = sqlite3_step(statement)) == SQLITE_ROW)
            json_append(rows, read_row(statement));
    }
    va_end(values);
    if (status != SQLITE_DONE) {
        fail_database(database, err);
        json_release(&rows);
    }
    sqlite3_finalize(statement);
    return rows;
}

int database_done(json_object *rows)
{
    SCOPED_JSON json_object *taken = rows;

    return taken ? (int)json_length(taken) : -1;
}
