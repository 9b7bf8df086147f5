/* The extra steps of a sandbox that calls one of the policy's tools. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/* The name of the first setting in a request that would change how a tool runs, or NULL. */
const char *tool_call_override(const struct sandbox_request *request);

/* Gives the request the tool's command and files, and maps the caller's files into the inbox. After
 * a failure the caller's files are still in the request, so that the policy can check them. */
MUST_CHECK int tool_call_prepare(struct sandbox *sandbox, struct error *err);
/* Validates the input. stdin becomes the parsed value, serialised again, not the caller's bytes. */
MUST_CHECK int tool_call_check_input(struct sandbox *sandbox, struct error *err);
/* After the command has ended: sets the result's output, or fails. */
MUST_CHECK int tool_call_check_output(struct sandbox *sandbox, struct error *err);
/* Removes from the result all guest-chosen text that the policy does not return to the caller. */
void tool_call_withhold(struct sandbox *sandbox);
