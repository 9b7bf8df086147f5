/* A run's thread: it takes the order through sandbox_run(), and words the result. */
#pragma once

#include "vmm/server/api/native/run.h"

struct run_worker;

/* Takes the order, the outputs (see run_start()) and a ticket, and writes the task's id to `id`. */
MUST_CHECK struct run_worker *run_worker_new(struct run_request **run_request, int outputs[2],
                                             char *id, struct error *err);
void run_worker_free(struct run_worker **worker);
#define SCOPED_RUN_WORKER SCOPED(run_worker_free)

/* On success the thread has taken the work, `cancel` and a reference to the run. */
MUST_CHECK int run_worker_start(struct run_worker **worker, struct run *run, int cancel,
                                struct error *err);

/* How that thread reports. The result is taken. */
void run_advance(struct run *run, enum run_state state);
void run_finish(struct run *run, unsigned status, struct buffer *result);
