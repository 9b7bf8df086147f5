/* "Did you mean" for the name of a tool or an image. */
#pragma once

#include "vmm/cli/run_options.h"
#include "vmm/sandbox/result.h"

/* Adds the closest known name to the result's error. Under a policy it suggests no image, because
 * the caller may not be meant to know which images are stored. */
void run_hints_add(const struct run_options *options, struct sandbox_result *result);
