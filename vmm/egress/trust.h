/* The certificates that the broker and the guest trust. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

/* Reads the CA files that the plan's rules need, and stores them in the plan's "trust". */
MUST_CHECK int trust_gather(json_object *plan, struct error *err);

/* Appends the roots of the upstreams to which the guest speaks TLS itself. */
void trust_append_for_guest(json_object *plan, struct buffer *bundle);
