/* How a sandbox ended, as the result of tools/call. */
#pragma once

#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

json_object *mcp_outcome(const struct sandbox_request *request,
                         const struct sandbox_result *result);
/* For a call that has only an error to report, such as one that never reached a sandbox. */
json_object *mcp_outcome_of_error(const struct error *err);
