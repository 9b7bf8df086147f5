/* How a command ended, as the result of tools/call. */
#pragma once

#include "vmm/mcp/arguments.h"
#include "vmm/sandbox/result.h"

/* `sandbox` is the id of the lasting sandbox that it ran in, and `note` is news of that. Both may
 * be NULL. */
json_object *mcp_outcome(const struct mcp_arguments *parsed, const struct sandbox_result *result,
                         const char *sandbox, const char *note);

/* For an outcome that has no result: tells programs where to look in the audit log. */
void mcp_outcome_name_sandbox(json_object *outcome, const char *id);
