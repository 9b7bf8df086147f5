/* The one way to run a task. It keeps no state, so threads may each run their own. */
#pragma once

#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

/*
 * Puts the request to its policy and, if need be, to a person. Then starts a VM, copies the inputs
 * in, runs the command, copies the outputs back and destroys the VM. All of it goes into the audit
 * log. `result` comes from sandbox_result_init(). Every failure is a result.
 */
void sandbox_run(const struct sandbox_request *request, struct sandbox_result *result);
