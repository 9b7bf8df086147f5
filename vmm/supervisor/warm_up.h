/* An image's warm-up: a command and Python imports that run once, before its template is saved. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/engine/engine.h"
#include "vmm/image/image.h"

/* The process number of the interpreter that is already running when a session opens, if the image
 * has warm imports. */
#define WARM_INTERPRETER_PROCESS (UINT32_C(1) << 31)

/* All zeros means no warm-up. */
struct warm_up {
    /* `work.key` is the whole plan as JSON, so a copy of `work` and its key needs nothing else. */
    struct vm_warm_up work;
    json_object *plan;
    bool has_interpreter;
};

/* Sets spec->warm_up, which then borrows from `warm_up`, if the engine has templates and the image
 * asks for anything. Only a session's template keeps an interpreter. */
MUST_CHECK int warm_up_plan(struct warm_up *warm_up, const struct engine *engine,
                            const struct image *image, bool for_session, struct vm_spec *spec,
                            struct error *err);
void warm_up_free(struct warm_up *warm_up);

/* The command that starts guest-agent/interpreter.py, and the environment variable that passes it
 * the source. */
extern const char *const interpreter_argv[];
MUST_CHECK int interpreter_source_variable(struct buffer *variable, struct error *err);
