/* What an image asks to have done once, before its template is saved. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/engine/engine.h"
#include "vmm/image/image.h"

/* The number of the interpreter that a session finds running, if its image has warm imports. */
#define WARM_INTERPRETER_PROCESS (UINT32_C(1) << 31)

/* All zeros is none. */
struct warm_up {
    struct vm_warm_up work; /* its key is the whole plan, so a copy of that is a copy of it */
    json_object *plan;
    bool has_interpreter;
};

/* Sets spec->warm_up, which then borrows from `warm_up`, if the engine has templates and the image
 * asks for anything. Only a session's template keeps an interpreter. */
MUST_CHECK int warm_up_plan(struct warm_up *warm_up, const struct engine *engine,
                            const struct image *image, bool for_session, struct vm_spec *spec,
                            struct error *err);
void warm_up_free(struct warm_up *warm_up);

/* The interpreter, guest-agent/interpreter.py, is this command with this variable. */
extern const char *const interpreter_argv[];
MUST_CHECK int interpreter_source_variable(struct buffer *variable, struct error *err);
