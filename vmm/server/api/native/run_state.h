/* The state that run.c, which drives runs, shares with run_store.c, which stores them. */
#pragma once

#include <sys/queue.h>

#include "vmm/base/thread.h"
#include "vmm/sandbox/result.h"
#include "vmm/server/api/native/run.h"

/* Guards everything below. */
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

    unsigned holders; /* references, not counting its store's */
    enum run_state state;
    bool committed;
    bool kept;
    bool dropped; /* its result is gone, or will be when nobody holds the run */
    int cancel;   /* -1 once finished */
    TAILQ_HEAD(, watcher) watchers;

    unsigned status;
    struct buffer result;
    int64_t finished_at;

    struct run_store *store; /* NULL once forgotten */
    TAILQ_ENTRY(run) link;   /* in one of the store's lists */
};

/* The caller holds the mutex for all of these. */

/* Finds the run that has this idempotency key, if any. */
struct run *run_store_find_replay(const struct tenant *tenant, const char *idempotency_key);
MUST_CHECK int run_store_add(struct tenant *tenant, struct run *run, struct error *err);
/* Marks the run finished, and stores it if it is kept. Otherwise it is forgotten. */
void run_store_finish(struct run *run);
void run_store_free_idempotency_key(struct run *run);
void run_store_drop_result(struct run *run);
/* Returns a new reference, or fails with ERROR_RESULT_DROPPED. References from before the result
 * was dropped can still read it. */
MUST_CHECK struct run *run_hold(struct run *run, struct error *err);
/* If the run has no references, frees a dropped result, and the run too if it is in no store. */
void run_free_unused(struct run *run);
json_object *run_describe_locked(const struct run *run);
