/* SQLite, with rows as JSON. Only one thread at a time may use a connection. */
#pragma once

#include <sqlite3.h>

#include "vmm/base/json.h"

/*
 * Opens a database that other processes may share. A commit is on disk when it returns, and what is
 * deleted is overwritten. A new file gets mode 0600 and `schema`. One with another `version` is
 * refused.
 */
MUST_CHECK sqlite3 *database_open(const char *path, const char *schema, int version,
                                  struct error *err);

/*
 * Runs one statement, and returns its rows: an array of objects, by the columns' names. `types` has
 * a letter for each parameter: 'i' for an int64_t, 't' for a string or NULL, and 'b' for a pointer
 * and a size_t. Fails with ERROR_DISK_FULL or ERROR_HOST_ERROR.
 */
MUST_CHECK json_object *database_query(sqlite3 *database, struct error *err, const char *sql,
                                       const char *types, ...);

/* Releases what database_query() returned. Returns the number of rows, or -1 if it had failed. */
int database_done(json_object *rows);
#define database_do(...) database_done(database_query(__VA_ARGS__))
