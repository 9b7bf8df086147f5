/* A run's thread: it takes the request through sandbox_advance(), and formats the result. */
#pragma once

#include "vmm/server/api/native/run.h"

struct run_worker;

/* Takes the request and the outputs (see run_start()), and reserves capacity. Writes the sandbox's
 * id to `id`. */
MUST_CHECK struct run_worker *run_worker_new(struct run_request **run_request, int outputs[2],
                                             char *id, struct error *err);
void run_worker_free(struct run_worker **worker);
#define SCOPED_RUN_WORKER SCOPED(run_worker_free)

/* On success the thread has taken the worker, `cancel` and a reference to the run. */
MUST_CHECK int run_worker_start(struct run_worker **worker, struct run *run, int cancel,
                                struct error *err);

/* The worker's thread reports with these. run_finish() takes `result`. */
void run_advance(struct run *run, enum run_state state);
void run_finish(struct run *run, unsigned status, struct buffer *result);
