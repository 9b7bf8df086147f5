/* Gives this guest its resolver, its proxy, its forwarded ports and its certificates. */
#pragma once

#include "vmm/protocol/link.h"

/* Answers FRAME_EGRESS, and then is the relay until the link ends. Returns only on failure, or if
 * the request has no "bundle". */
MUST_CHECK int egress_serve(struct link *link, json_object *request, struct error *err);
