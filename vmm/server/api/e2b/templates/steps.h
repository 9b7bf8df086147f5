/* Turns E2B's steps into the builder's instructions, so that they mean what they do on E2B. */
#pragma once

#include "vmm/image/build/dockerfile.h"
#include "vmm/image/image.h"
#include "vmm/server/tenant.h"

#define TEMPLATE_STEPS_MAX 1000
#define TEMPLATE_COPIES_MAX 256

/* Fails with ERROR_BAD_REQUEST unless `steps`, which may be NULL, are as the SDKs send them. */
MUST_CHECK int steps_check(json_object *steps, struct error *err);
/* One line, for a log. The caller frees it. */
char *steps_describe(json_object *step);
/* The command of a RUN; NULL for any other step. */
const char *steps_command(json_object *step);

/* Set the first two members; the rest starts as zeros. It borrows from the steps and the base. */
struct build_plan {
    const struct tenant *tenant; /* whose uploads it copies */
    bool no_cache;               /* from here on */

    struct dockerfile file;
    unsigned *step_of; /* for each instruction: its step, from 1, or 0 if it prepares the base */
    unsigned step;     /* the one that is being added */

    const char *user; /* as written, so it may hold variables */
    bool has_workdir; /* otherwise steps start in the user's home */
    bool has_home;    /* a step has set HOME */
};
void build_plan_free(struct build_plan *plan);
#define SCOPED_BUILD_PLAN SCOPED(build_plan_free)

/* The builder's caller opens the base, so `name` is only for the audit log. `is_template` says that
 * the base has been prepared already. */
MUST_CHECK int build_plan_begin(struct build_plan *plan, const char *name, const struct image *base,
                                bool is_template, struct error *err);
/* `steps` have passed steps_check(). After a failure, plan->step is the one at fault. */
MUST_CHECK int build_plan_add_steps(struct build_plan *plan, json_object *steps, struct error *err);
/* Adds a step that runs a start command, and succeeds once the ready command does. */
MUST_CHECK int build_plan_add_start(struct build_plan *plan, const char *start, const char *ready,
                                    struct error *err);
