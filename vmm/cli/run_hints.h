/* "Did you mean" for the name of a tool or an image. */
#pragma once

#include "vmm/cli/run_options.h"
#include "vmm/sandbox/result.h"

/* Adds the nearest name to the result's error. It names no image under a policy, whose caller may
 * not be meant to know what else is stored. */
void run_hints_add(const struct run_options *options, struct sandbox_result *result);
