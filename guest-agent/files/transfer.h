/* Files in and out. These block, so they run in a child of the agent. */
#pragma once

#include "guest-agent/process/groups.h"
#include "vmm/protocol/link.h"

/* Serves a PUT, GET or LAYER request. `changes` is the root file system's upper folder. */
MUST_CHECK int transfer_serve(struct link *link, const struct frame *request,
                              const struct groups *groups, int changes);

/* Sends what has changed in the root file system, as an OCI layer. Each path in the array `omit`
 * (absolute, without links) stays as the image has it, with all that is below it. */
MUST_CHECK int layer_send(struct link *link, int changes, json_object *omit, struct error *err);
