/* `mayfly policy suggest`: the narrowest policy that would have allowed what a task did.
 *
 * The grants come from the audit log. What the log does not hold comes from the policy that the
 * task ran under: the definitions of tools and secrets, and every restriction. */
#pragma once

#include "vmm/policy/policy.h"
#include "vmm/review/task_log.h"

/* Appends a policy's file to `text`, and its warnings, which that has too, to `warnings`, a line
 * each. Both are safe for a terminal. `given` may be NULL. It stands in for the task's policy if
 * that has changed or gone. */
MUST_CHECK int suggest_policy(const struct task_query *query, const struct policy *given,
                              struct buffer *text, struct buffer *warnings, struct error *err);
