/* A run's thread: it takes the order through sandbox_run(), and words the result. */
#pragma once

#include "vmm/server/api/native/run.h"

struct work;

/* Takes the order, the outputs (see run_start()) and a ticket, and writes the task's id to `id`. */
MUST_CHECK struct work *work_new(struct order **order, int outputs[2], char *id, struct error *err);
void work_free(struct work **work);
#define SCOPED_WORK SCOPED(work_free)

/* On success the thread has taken the work, `cancel` and a reference to the run. */
MUST_CHECK int work_start(struct work **work, struct run *run, int cancel, struct error *err);

/* How that thread reports. The result is taken. */
void run_advance(struct run *run, enum run_state state);
void run_finish(struct run *run, unsigned status, struct buffer *result);
