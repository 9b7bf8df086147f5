/* What the files behind run.h share: the runs that this process holds in memory. */
#pragma once

#include <sys/queue.h>

#include "vmm/base/thread.h"
#include "vmm/server/api/native/run_store.h"

/* Guards every run, and the table of live ones. A thread that holds it must not use a store. */
extern pthread_mutex_t runs_mutex;

struct watcher {
    TAILQ_ENTRY(watcher) link;
    unsigned states;
    int wake;
};

/* A live run has a worker in this process. Any other is one client's view of a stored run. */
struct run {
    struct run_record record;
    struct tenant *tenant;
    struct run_store *store; /* NULL if it is not stored */
    unsigned holders;

    bool is_live;
    bool kept;  /* see run_keep() */
    bool began; /* it may have started, so it can no longer be left for the next server */
    bool stored_as_running;
    bool suspended; /* it has been left for the next server */
    bool closing;   /* its result is being stored, and `committed` no longer changes */
    int cancel;     /* an eventfd, while it is live */
    json_object *_Atomic cancelled_by;
    struct output_tail tail;
    struct buffer result; /* if it finished in this process */
    TAILQ_HEAD(, watcher) watchers;
    TAILQ_ENTRY(run) link;
};

/* Whether the server is stopping, and leaves its stored work for the next one. */
bool runs_are_suspended(void);

/* Returns one reference to a run that is not live. */
struct run *run_new(const struct run_record *record, struct tenant *tenant,
                    struct run_store *store);
/* Puts a run in the table, which then has a reference of its own. */
MUST_CHECK int run_make_live(struct run *run, struct error *err);
/* Takes it out again, and wakes its watchers. */
void run_retire(struct run *run);
/* A reference, or NULL. */
struct run *run_find_live(const char *id);
/* Tells a run's worker to end it. `by` is borrowed, and is NULL if no caller asked for that. */
void run_interrupt(struct run *run, json_object *by);
/* Does that if a row of its store says that it was cancelled, perhaps through another server. */
void run_interrupt_if_cancelled(struct run *run, json_object *row);

/* A run's worker reports with the rest. */

/* Puts a stored run's state on disk. */
MUST_CHECK int run_store_state(struct run *run, enum run_state state, struct error *err);
void run_advance(struct run *run, enum run_state state);
/* Returns true if the run is left for the next server, and the worker must stop. Otherwise, with
 * `begins`, the run will not be left from now on. */
bool run_suspend(struct run *run, bool begins);
/* Stores the result, which it takes, and then publishes it. */
void run_finish(struct run *run, unsigned status, struct buffer *result,
                bool frees_idempotency_key);
