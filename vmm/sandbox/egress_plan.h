/* Turns what a policy grants one sandbox into the plan that its broker and gateway follow. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/* Sets *plan (see vmm/egress/plan.h), or leaves it NULL if the sandbox can never have egress. */
MUST_CHECK int egress_plan_make(struct sandbox *sandbox, json_object **plan, struct error *err);

/* {network, secrets: {NAME}}: hashes of what a plan with these `rules` takes from those parts of
 * the policy. A proxy's address or a command may hold a credential, so they are not stored whole.
 * NULL if there are no rules. */
json_object *egress_plan_digests(const struct policy *policy, json_object *rules);

/* The member of a plan's "sources" that says where a secret comes from. */
json_object *egress_plan_source(const struct secret *secret);
