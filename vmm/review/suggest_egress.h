/* Turns the egress that a task used into rules. A guest chose the hosts, methods and paths, so each
 * is written only if a rule would match exactly it. */
#pragma once

#include "vmm/policy/policy.h"
#include "vmm/review/needs.h"

/* Sets "egress" and "secrets" in `document`, and "egress" in each of its "tools". `base` is the
 * policy that the task ran under, or NULL. It has the addresses, CAs and secrets' sources. */
MUST_CHECK int suggest_egress(json_object *document, struct needs *needs, const struct policy *base,
                              struct error *err);
