/*
 * A run is a run request that was accepted. It belongs to one key, and has a thread that follows
 * its sandbox. It is also stored on disk if it is asynchronous, has an idempotency key, or awaits
 * approval. Each step is then on disk before any client hears of it, and a later server carries on
 * with a run that had not started. One that had started is never started again.
 */
#pragma once

#include "vmm/server/api/native/run_request.h"

/* A run goes through these in order. It skips RUN_AWAITING_APPROVAL unless it needs approval. They
 * are stored, so their values are fixed. */
enum run_state {
    RUN_ACCEPTED,
    RUN_AWAITING_APPROVAL,
    RUN_QUEUED, /* allowed, and waiting for memory or its VM */
    RUN_RUNNING,
    RUN_FINISHED,
};
#define RUN_IN(state) (1U << (state))

struct run_record {
    char id[SANDBOX_ID_SIZE];
    int64_t number; /* in its store; 0 if it is not stored */
    char fingerprint[2 * SHA256_SIZE + 1];
    char tool[129];  /* or empty */
    int64_t created; /* calendar time */
    enum run_state state;
    bool committed;  /* see run_commit() */
    bool dropped;    /* its result was deleted, or made way for later ones */
    unsigned status; /* of a finished run: the HTTP status, and the size of the result */
    size_t size;
};

#define fail_result_dropped(err)                                                                   \
    fail(err, ERROR_RESULT_DROPPED,                                                                \
         "the run has finished, but its result was deleted, or made way for later ones")

struct run;

/*
 * Takes the request and starts it. If this API key has used `idempotency_key` for the same request,
 * returns the earlier run instead and sets *replayed. If it was for another request, fails with
 * ERROR_CONFLICT. `outputs`, if not NULL, are sockets for stdout and stderr, which are taken too.
 */
MUST_CHECK struct run *run_start(struct run_request **run_request, const char *idempotency_key,
                                 int outputs[2], bool *replayed, struct error *err);
/* Finds one of this key's runs, or for an admin any. Fails with ERROR_NOT_FOUND or
 * ERROR_RESULT_DROPPED. */
MUST_CHECK struct run *run_find(struct tenant *tenant, const char *id, struct error *err);
/* A reference to the key of a run that this server is working on; otherwise NULL. */
struct tenant *run_find_owner(const char *id);
void run_release(struct run **run);
#define SCOPED_RUN SCOPED(run_release)

/* The run as it is now. */
struct run_record run_read(struct run *run);
/* Waits until the state is one of `states`, `gone` is readable, or the deadline. It also returns
 * once the run is left for the next server. Returns the state. */
enum run_state run_wait(struct run *run, unsigned states, int gone, int64_t deadline);
/* Commits to the run, unless it has been refused already. The server also commits to it once the
 * policy allows it or asks for approval. Returns whether it is committed. */
bool run_commit(struct run *run);
/* {"id", "state", "url", "created", "tool"}, with a URL that the client of `x` can use. */
json_object *run_describe(const struct run_record *record, const struct exchange *x);
/* Appends the next part of a finished run's result, of which `done` bytes have been read. The
 * result is a JSON document and a newline. */
MUST_CHECK int run_read_result(struct run *run, size_t done, struct buffer *part,
                               struct error *err);
/* Adds the latest output of a run that has not finished, as output_tail_describe() does. */
void run_describe_output(struct run *run, json_object *object);

/* From now on the run is not cancelled if its client goes. */
void run_keep(struct run *run);
/* Cancels it on behalf of this call's client. With `drop` its result is dropped too, though its
 * idempotency key stays taken. */
MUST_CHECK int run_cancel(struct run *run, const struct http_call *call, bool drop,
                          struct error *err);
/* For a run whose client has gone: cancels it, unless it is kept. */
void run_abandon(struct run *run, const struct http_call *call);

/* This key's unfinished runs and then its stored ones, newest first, as by run_describe(). An admin
 * also gets every other key's unfinished runs, each with its "key". */
MUST_CHECK json_object *runs_list(const struct http_call *call, size_t most, struct error *err);

/* Carries on with the runs that an earlier server left. Call it before serving. */
MUST_CHECK int runs_begin(struct error *err);
/* Leaves the stored runs that have not started for the next server, unless --on-stop is kill. */
void runs_drain(void);
/* For the front's hooks. */
void runs_tick(void);
size_t runs_busy(void);
void runs_stop(void);
size_t runs_stored(void);
