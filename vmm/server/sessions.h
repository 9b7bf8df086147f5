/*
 * The sessions of this server's keys, for any front. The store (vmm/sandbox/store.h) says what
 * exists, and each session's supervisor runs it. This adds what only a server has: keys, capacity
 * and the pool. A session outlives its server, and the next one takes it over.
 *
 * A session's note (see sessions_new_note()) may have an "index": a small object of strings, which
 * is cached in memory for sessions_search().
 */
#pragma once

#include "vmm/sandbox/saved.h"
#include "vmm/server/tenant.h"

/* A session that is running or paused, or a snapshot, as one request sees it. */
struct session {
    struct sandbox_entry entry;
    struct tenant *tenant; /* its owner */
    json_object *index;
    bool is_stream;       /* see sessions_mark_stream() */
    struct link hold;     /* while this is open, the session does not go idle */
    json_object *denials; /* as in a result, if sessions_await() failed on the policy's denial */
};
#define SESSION_NONE ((struct session){.entry = SANDBOX_ENTRY_NONE, .hold.fd = -1})
void session_close(struct session *session);
#define SCOPED_SESSION SCOPED(session_close)

#define fail_no_sandbox(id, err) fail(err, ERROR_NOT_FOUND, "the sandbox '%.80s' was not found", id)

/* Reads one folder. `id` may be any text. Fails with ERROR_NOT_FOUND unless the session belongs to
 * this server's node and to a key that is valid now. */
MUST_CHECK int sessions_open(struct session *session, const char *id, struct error *err);
/* The same for one of a key's sandboxes or snapshots, by its id, or else by a sandbox's name. */
MUST_CHECK int sessions_open_named(struct session *session, const struct tenant *tenant,
                                   const char *word, struct error *err);
/* Finds a session by its index, without reading the store. `matches` is called under a lock. */
bool sessions_search(bool (*matches)(json_object *index, const void *wanted), const void *wanted,
                     char id[SANDBOX_ID_SIZE]);

/* One page of a list of sessions and snapshots, in the order of their creation. */
struct session_page {
    const char *key_id; /* NULL for every key's */
    bool oldest_first;
    int64_t cursor; /* 0, or the `next` of an earlier page */
    int64_t limit;
    /* Returns the item for an entry, or NULL to leave it out. The note is borrowed. */
    json_object *(*describe)(void *context, const struct sandbox_entry *entry, json_object *note);
    void *context;
    int64_t next; /* set by sessions_list(); 0 on the last page */
};
/* Returns an array of the items. It reads folders only until the page is full. */
MUST_CHECK json_object *sessions_list(struct session_page *page, struct error *err);

/* Says that the request which opened `session` is a stream from a command that goes on without it.
 * A server that leaves its sessions running does not wait for such a request before it exits. */
void sessions_mark_stream(struct session *session);
size_t sessions_stream_count(void);

/* Whether this server has started or taken over the session, and not yet seen it pause or end. */
bool sessions_is_running(const char *id);

/* Every note must begin as this, which names the key and the server, and has the "serial" number
 * that orders lists. */
json_object *sessions_new_note(const struct tenant *tenant);

/* One attempt to start or resume a session. All that it points to is borrowed until
 * sessions_await() returns. */
struct session_start {
    struct tenant *tenant;
    struct sandbox_request request; /* from front_request(), with `session` filled in */
    /* May be NULL. If the key has a session that was started with the same idempotency key,
     * the attempt yields that one, or fails with ERROR_CONFLICT if the fingerprints differ. */
    const char *idempotency_key;
    struct sha256_digest fingerprint;

    char id[SANDBOX_ID_SIZE]; /* the rest is set by sessions_launch() */
    bool done;
    struct error failure;
    json_object *denials; /* sessions_await() takes these */
};

/* Begins the attempt on a thread of its own. sessions_await() must follow, and reports any error.
 * `gone` (or -1) becomes readable when the client has left. */
void sessions_launch(struct session_start *start, int gone);
/* Waits for the attempt, and opens its session. If the client leaves, a session that no retry could
 * claim is abandoned. */
MUST_CHECK int sessions_await(struct session_start *start, int gone, struct session *session,
                              struct error *err);

/* When these two return, the session no longer counts against any quota of running ones. `by` is
 * as for client_kill(). */
MUST_CHECK int sessions_kill(struct session *session, const char *reason, json_object *by,
                             struct error *err);
/* Returns as saved_pause() does. A session that is frozen in place still counts. */
MUST_CHECK int sessions_pause(struct session *session, bool disk_only, struct error *err);
/* Keeps a copy of a session as a new snapshot. `name` and `replaces` (saved.h) may be NULL. */
MUST_CHECK int sessions_snapshot(struct session *session, const char *name, const char *replaces,
                                 bool disk_only, char id[SANDBOX_ID_SIZE], struct error *err);

/* For the main thread. None of these waits for a supervisor. */

/* Takes over the sessions that an earlier server left, and soon ends those whose keys have gone
 * since. Call it before serving. */
MUST_CHECK int sessions_begin(const struct key_sources *keys, const char *listen,
                              struct error *err);
/* Each second: ends the sessions and snapshots that their keys may no longer have. */
void sessions_tick(void);
/* Does to this server's sessions and snapshots what --on-stop says. sessions_busy() is then above
 * zero until that is done. */
void sessions_stop(void);
size_t sessions_busy(void);
/* How many are starting or running. */
size_t sessions_count(void);
