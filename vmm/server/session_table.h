/*
 * What the files behind sessions.h share: the server's table of sessions and snapshots. It caches
 * the store, and says which running sessions this server follows.
 *
 * Servers may share a state folder, so each one claims the entries that it answers for. A claim is
 * a lock, which a server loses when it exits. Only an entry that nobody has claimed is taken over.
 */
#pragma once

#include <sys/queue.h>

#include "vmm/base/thread.h"
#include "vmm/server/capacity.h"
#include "vmm/server/sessions.h"

enum session_stage {
    SESSION_IDLE, /* it is not followed: it is saved, or another server's */
    SESSION_STARTING,
    SESSION_RUNNING,
};

/* Only session_thread.c changes or removes a record that is not idle, but for `end_reason`. */
struct session_record {
    char id[SANDBOX_ID_SIZE]; /* first, so that a record can be compared as a string */
    char key_id[sizeof(((struct tenant *)NULL)->id)];
    char *name; /* of a sandbox; may be NULL */
    int64_t serial;
    json_object *index;
    int64_t expires; /* of one that is saved; a calendar time */
    bool went_idle;  /* it is saved only for that reason, so it counts as open */
    bool claimed;
    bool may_be_saved; /* as its key's policy was at the last tick */

    enum session_stage stage;
    uint64_t generation;    /* how many times it has been followed */
    int cancel;             /* an eventfd, while it is starting */
    const char *end_reason; /* once it is being ended */
    bool resumes;           /* while it is starting: it was paused */
    TAILQ_ENTRY(session_record) link;
};

struct session_table {
    pthread_mutex_t lock; /* guards the table, its records, and the outcome of each session_start */
    pthread_cond_t changed;
    TAILQ_HEAD(session_records, session_record) records; /* oldest first */
    void *by_id;                                         /* a tree of them, for tfind() */
    bool stopped;                                        /* it starts no more sessions */
    bool ending_all;                                     /* for --on-stop kill */
};
extern struct session_table session_table;
#define EACH_SESSION_RECORD(each)                                                                  \
    for (struct session_record * (each) = TAILQ_FIRST(&session_table.records); (each);             \
         (each) = TAILQ_NEXT(each, link))

MUST_CHECK int session_table_open(const struct key_sources *keys, const char *listen,
                                  struct error *err);
void session_claim(const char *id);
void session_unclaim(const char *id);
bool session_is_claimed_elsewhere(const char *id);

/* Returns a reference to the entry's owner, and caches the entry. NULL if it is not for this
 * server. */
struct tenant *session_table_learn(const struct sandbox_entry *entry);

/* Whether the entry was made under this server's node and source of keys, by a key that has since
 * been revoked, replaced or has expired. */
bool session_has_lost_its_key(const struct sandbox_entry *entry);

/* Whether the entry is an open session or a snapshot of this tenant's, on this node. */
bool session_belongs_to(const struct sandbox_entry *entry, const struct tenant *tenant);
/* Whether the entry is a private server's snapshot. It outlasts that server, and is every private
 * server's. */
bool session_is_private_snapshot(const struct sandbox_entry *entry);

bool session_table_has(const char *id);
/* An array of the ids of one key's records (or with NULL, of all) that are at that stage. */
json_object *session_table_ids(enum session_stage stage, const char *key_id);

/* The caller holds the table's lock for the rest. */

struct session_record *session_table_find(const char *id);
/* Copies `name`, which may be NULL, and what it needs of the note. */
struct session_record *session_table_add(const char *id, const char *key_id, const char *name,
                                         json_object *note);
void session_table_remove(struct session_record *record);

/* Gives an idle record a thread, and claims it. The thread carries out `start`, or if that is NULL,
 * follows a session that is running already and takes `reservation`. A failure removes the record.
 */
MUST_CHECK int session_thread_start(struct session_record *record, struct tenant *tenant,
                                    struct session_start *start, struct reservation **reservation,
                                    struct error *err);
/* Begins to end the session, unless the record is idle. The first reason counts. */
void session_thread_cancel(struct session_record *record, const char *reason);
