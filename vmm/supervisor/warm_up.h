/* An image's warm-up: a command and Python imports that run once, before its template is saved. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/engine/engine.h"

/* All zeros means no warm-up. */
struct warm_up {
    struct vm_warm_up work; /* its key is the whole plan, as JSON */
    bool has_interpreter;   /* clones of the template find Python running */
};

/* Sets spec->warm_up from `plan`, the "warm_up" of spec_vm(), unless that is NULL. The plan gains a
 * member, and must last until vm_start() has returned. */
MUST_CHECK int warm_up_prepare(struct warm_up *warm_up, json_object *plan, struct vm_spec *spec,
                               struct error *err);
