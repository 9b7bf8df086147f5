/* A run's thread: it takes the request through sandbox_advance(), and formats the result. */
#pragma once

#include "vmm/server/api/native/run.h"

struct run_worker;

/* Takes the request and the outputs (see run_start()), and reserves capacity. */
MUST_CHECK struct run_worker *run_worker_new(struct run *run, struct run_request **run_request,
                                             int outputs[2], struct error *err);
void run_worker_free(struct run_worker **worker);
#define SCOPED_RUN_WORKER SCOPED(run_worker_free)
/* Takes the worker, whose run must be live. If there is no thread for it, the run fails. */
void run_worker_start(struct run_worker **worker);

/* Hears of each stage that sandbox_advance() reaches. */
struct run_observer {
    void (*notify)(void *context, enum sandbox_stage stage, const struct sandbox_result *result);
    void *context;
};
/*
 * Carries out a request on this thread, for a caller that has built it and wants the whole result.
 * It is a run like any other while it lasts, under the id that `result` has, and it is not stored.
 * The request's `cancel` must be an eventfd, which is also signalled to cancel the run.
 */
void run_here(struct tenant *tenant, const struct sandbox_request *request,
              struct sandbox_result *result, struct run_observer observer);

/* Ends a run that has no worker with an error. */
void run_fail(struct run *run, const struct error *err, bool may_have_run);
