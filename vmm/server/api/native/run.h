/*
 * A run is a run request that was accepted. It belongs to one key, and has a thread that follows
 * its sandbox. Runs are held in memory only, so a restart replays nothing.
 */
#pragma once

#include "vmm/server/api/native/run_request.h"

/* A run goes through these in order. It skips RUN_AWAITING_APPROVAL unless it needs approval, and
 * may queue again after it. */
enum run_state {
    RUN_ACCEPTED,
    RUN_AWAITING_APPROVAL,
    RUN_QUEUED, /* allowed, and waiting for memory or its VM */
    RUN_RUNNING,
    RUN_FINISHED,
};
#define RUN_IN(state) (1U << (state))

struct run;

/*
 * Takes the request and starts it. If this API key has used `idempotency_key` for the same request,
 * returns the earlier run instead and sets *replayed. If it was for another request, fails with
 * ERROR_CONFLICT. `outputs`, if not NULL, are sockets for stdout and stderr, which are taken too.
 */
MUST_CHECK struct run *run_start(struct run_request **run_request, const char *idempotency_key,
                                 int outputs[2], bool *replayed, struct error *err);
/* Finds one of this key's runs. Fails with ERROR_NOT_FOUND or ERROR_RESULT_DROPPED. */
MUST_CHECK struct run *run_find(const struct tenant *tenant, const char *id, struct error *err);
/* A run whose approval this key may answer; otherwise NULL. */
struct run *run_find_to_approve(const struct tenant *approver, const char *id);
void run_release(struct run **run);
#define SCOPED_RUN SCOPED(run_release)

/* Waits until the state is one of `states`, `gone` is readable, or the deadline. Returns the
 * state. */
enum run_state run_wait(struct run *run, unsigned states, int gone, int64_t deadline);
/* Whether the server has committed to the run, rather than refused it outright: the policy allowed
 * it or asked for approval, or run_commit() came first. */
bool run_is_committed(struct run *run);
/* Commits to the run, unless it has been refused already. Returns whether it is committed. */
bool run_commit(struct run *run);
/* {"id", "state", "url", "created", "tool"}, for the caller to release. */
json_object *run_describe(struct run *run);

/* Of a finished run: the result document, with a newline, and the HTTP status that goes with it.
 * It lasts as long as the reference. */
MUST_CHECK const struct buffer *run_result(struct run *run, unsigned *status);

/* Stores the run for later requests. False if it has ended and been forgotten already. */
bool run_keep(struct run *run);
void run_cancel(struct run *run);
/* For a run whose client has gone: cancels it, unless it is to be stored. */
void run_abandon(struct run *run);
/* Cancels it and drops its result. Its idempotency key stays taken. */
void run_delete(struct run *run);

/* This key's runs, newest first, as by run_describe(). */
json_object *runs_list(const struct tenant *tenant, size_t most);

/* For the front's hooks. */
void runs_tick(void);
size_t runs_busy(void);
void runs_stop(void);
size_t runs_stored(void);
