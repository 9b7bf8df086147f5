/* The task that a policy's MCP servers share when none is named. */
#pragma once

#include "vmm/policy/policy.h"

struct policy_task {
    char id[sizeof("mcp-") + 16];
};

/* The id depends on where the policy is, not on what it says, so that neither a restart nor an edit
 * clears the history. `named` is the path that `policy` was loaded by. */
MUST_CHECK int policy_task_find(const struct policy *policy, const char *named,
                                struct policy_task *task, struct error *err);
