/* What run.c, which performs runs, shares with shelf.c, which holds them. */
#pragma once

#include <sys/queue.h>

#include "vmm/base/thread.h"
#include "vmm/sandbox/result.h"
#include "vmm/server/api/native/run.h"

/* It guards all that is below. */
extern pthread_mutex_t runs_mutex;

struct watcher {
    TAILQ_ENTRY(watcher) link;
    unsigned states;
    int wake;
};

struct run {
    char id[SANDBOX_ID_SIZE];
    char *idempotency_key; /* may be NULL */
    struct sha256_digest fingerprint;
    char *tool;
    int64_t created; /* calendar time */

    unsigned holders; /* not counting its shelf */
    enum run_state state;
    bool promised;
    bool kept;
    bool dropped; /* its result is gone, or will be when nobody holds the run */
    int cancel;   /* -1 once finished */
    TAILQ_HEAD(, watcher) watchers;

    unsigned status;
    struct buffer result;
    int64_t finished_at;

    struct run_store *store; /* NULL once forgotten */
    TAILQ_ENTRY(run) link;   /* in one of the shelf's lists */
};

/* The caller holds the mutex for all of these. */

/* Finds the run that has this idempotency key, if any. */
struct run *run_store_find_replay(const struct tenant *tenant, const char *idempotency_key);
MUST_CHECK int run_store_add(struct tenant *tenant, struct run *run, struct error *err);
/* Marks the run finished, and stores it if it is kept. Otherwise it is forgotten. */
void run_store_finish(struct run *run);
void run_store_free_idempotency_key(struct run *run);
void run_store_drop_result(struct run *run);
/* A new reference. Those who had one before its result was dropped can still read that. */
MUST_CHECK struct run *run_hold(struct run *run, struct error *err);
/* Frees whatever of the run nobody can reach any more. */
void run_tidy(struct run *run);
json_object *run_describe_locked(const struct run *run);
