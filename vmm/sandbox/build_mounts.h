/* The mounts that a build's command has while it runs: see FRAME_BUILD_MOUNTS. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/* Has the agent make the request's mounts. A secret's file or variable gets its placeholder, and
 * the variables are added to `exec`, the request that will start the command. */
MUST_CHECK int build_mounts_make(const struct sandbox *sandbox, json_object *exec,
                                 struct error *err);
