/* Turns what a policy grants one sandbox into the plan that its broker and gateway follow. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/* Sets *plan (see vmm/egress/plan.h), or leaves it NULL if the sandbox can never have egress. */
MUST_CHECK int egress_plan_make(const struct sandbox *sandbox, json_object **plan,
                                struct error *err);

/* The member of a plan's "sources" that says where a secret comes from. */
json_object *egress_plan_source(const struct secret *secret);
