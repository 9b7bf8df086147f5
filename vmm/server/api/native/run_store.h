/*
 * Runs on disk. Each key has a database of its own, runs/KEY-HASH.db in the state folder, so that
 * it can neither find another key's runs nor keep them waiting. Any thread may call these.
 *
 * Servers may share a database. Each run that still needs work names the server that does it, and a
 * server holds a lock for as long as it lives. So a run whose server has gone can be taken over.
 */
#pragma once

#include <pthread.h>

#include "vmm/server/api/native/run.h"
#include "vmm/server/database.h"

/* How many of a key's webhooks are sent at once. */
#define WEBHOOKS_SENDING_MAX 8

/* One key's database. It is never freed. */
struct run_store {
    char name[64]; /* of its file */
    char key_id[sizeof(((struct tenant *)NULL)->id)];

    pthread_mutex_t mutex; /* recursive; guards the rest */
    sqlite3 *database;     /* NULL while it is not in use */
    int64_t used_at;
    _Atomic int64_t due_at; /* the calendar time at which the sweeper has work here */
    atomic_size_t count;    /* of its finished runs, at the last sweep */
    int64_t sending[WEBHOOKS_SENDING_MAX]; /* the numbers of runs whose webhook is on its way */

    struct run_store *next;
};

/* Call once, before the rest. */
MUST_CHECK int run_stores_open(struct error *err);
struct run_store *run_store_of(const struct tenant *tenant);
/* Deletes a key's database, which no process may have open. */
void run_store_delete(const struct tenant *tenant);
/* Adds the files that this process has not seen, and makes those that have changed due. */
void run_stores_scan(void);
/* The head of a list that only grows. */
struct run_store *run_stores_first(void);
/* A reference to its key, or NULL if that is not valid on this server. */
struct tenant *run_store_tenant(const struct run_store *store);

/* The calls between these two are one transaction, which other threads and servers wait for.
 * run_store_end() commits if `status` is 0, and returns the outcome. */
MUST_CHECK int run_store_begin(struct run_store *store, struct error *err);
MUST_CHECK int run_store_end(struct run_store *store, int status, struct error *err);

/* Adds a run with its request, and sets its `number`. Fails with ERROR_QUOTA_EXCEEDED if the key
 * has too many. Only within a transaction. */
MUST_CHECK int run_store_add(struct run_store *store, struct run_record *record,
                             const char *idempotency_key, const struct run_request *run_request,
                             struct error *err);
/* These return 1 with the record, or 0 if there is none. */
MUST_CHECK int run_store_find(struct run_store *store, const char *id, struct run_record *record,
                              struct error *err);
MUST_CHECK int run_store_find_replay(struct run_store *store, const char *idempotency_key,
                                     struct run_record *record, struct error *err);
/* As run_store_find_replay(). If there is no run, it uses up the key so that there will be none:
 * it adds a record with no fingerprint, which is finished and dropped. */
MUST_CHECK int run_store_find_or_close(struct run_store *store, const char *idempotency_key,
                                       struct run_record *record, struct error *err);
/* The runs that have not finished or still have their result, newest first: rows for
 * run_record_read(). */
MUST_CHECK json_object *run_store_list(struct run_store *store, size_t most, struct error *err);
void run_record_read(struct run_record *record, json_object *row);

/* Records a later state. Returns a row that has "cancelled_by" if run_store_cancel() came first. */
MUST_CHECK json_object *run_store_advance(struct run_store *store, int64_t number,
                                          enum run_state state, struct error *err);
/* Notes who cancelled a run, unless it has finished. With `drop`, its result is not kept. */
MUST_CHECK int run_store_cancel(struct run_store *store, int64_t number, json_object *by, bool drop,
                                struct error *err);
/* Replaces a run's request with its result, and queues its webhook. If the record says `dropped`,
 * the result is only for that.
 */
MUST_CHECK int run_store_finish(struct run_store *store, const struct run_record *record,
                                const struct buffer *result, bool frees_idempotency_key,
                                struct error *err);

/* Appends the next part of a result, of which `done` bytes have been read. Fails
 * with ERROR_RESULT_DROPPED if it has gone. */
MUST_CHECK int run_store_read_result(struct run_store *store, int64_t number, size_t done,
                                     struct buffer *part, struct error *err);
/* Builds the request of a run from run_store_sweep() again. */
MUST_CHECK struct run_request *run_store_read_request(struct run_store *store, json_object *row,
                                                      struct tenant *tenant, struct error *err);

/* Expires old runs. If its key is valid here, also takes the work of servers that have gone.
 * Returns this server's runs that have not finished, oldest first: rows that also have
 * "cancelled_by", and "taken" if they have just been taken over. */
MUST_CHECK json_object *run_store_sweep(struct run_store *store, bool has_key, struct error *err);
/* Closes the database if it has not been used for a while. */
void run_store_rest(struct run_store *store);

/* Rows of {number, id, size, finished, webhook, attempts}, for the webhooks that are due. Some may
 * be in `sending`. */
MUST_CHECK json_object *run_store_due_webhooks(struct run_store *store, struct error *err);
/* Records an attempt. `retry_at` is a calendar time, or 0 if that was the last. */
MUST_CHECK int run_store_note_attempt(struct run_store *store, int64_t number, int64_t retry_at,
                                      struct error *err);

/* For run_store.c: the open database, or NULL. The caller holds the mutex. */
MUST_CHECK sqlite3 *run_store_database(struct run_store *store, const char *schema,
                                       struct error *err);
/* Whether a server, named by its number, is running. */
bool run_stores_server_lives(int64_t server);
int64_t run_stores_this_server(void);
/* Fails with ERROR_DISK_FULL unless `size` more bytes would leave room for the audit log. A small
 * result may use that room, since its run has happened. */
MUST_CHECK int run_stores_check_room(size_t size, bool is_result, struct error *err);
