/* The only entry point for running a sandbox. It has no global state, so any thread may call it. */
#pragma once

#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

/*
 * Checks the request against its policy, and waits for approval if that is required. Then starts a
 * VM, copies the inputs in, runs the command, copies the outputs back and destroys the VM. All of
 * it goes into the audit log. `result` comes from sandbox_result_init(). Every failure is reported
 * in `result`.
 */
void sandbox_run(const struct sandbox_request *request, struct sandbox_result *result);
