/* What makes a task a call of one of the policy's tools. */
#pragma once

#include "vmm/supervisor/sandbox.h"

/* The first thing in a request that would change how a tool runs; NULL if there is none. */
const char *tool_call_override(const struct sandbox_request *request);

/* Turns the request into the tool's command and files, and places the caller's. After a failure
 * the caller's files are still in the request, so that they can be judged. */
MUST_CHECK int tool_call_prepare(struct sandbox *sandbox, struct error *err);
/* Checks the input, and makes stdin that value written afresh. */
MUST_CHECK int tool_call_check_input(struct sandbox *sandbox, struct error *err);
/* After the command has ended: sets the result's output, or fails. */
MUST_CHECK int tool_call_check_output(struct sandbox *sandbox, struct error *err);
/* Takes out of the result all of the guest's text that the policy does not return. */
void tool_call_withhold(struct sandbox *sandbox);
