/* E2B's `denyOut` of some addresses, as a narrower grant. */
#pragma once

#include "vmm/policy/policy.h"

/* Returns the HOST[:PORT] of each of the policy's rules that cannot lead into `ranges`, for the
 * caller to release. With no `policy`, it only checks the ranges. Fails with ERROR_NOT_SUPPORTED if
 * the answer depends on what a name resolves to. */
json_object *denied_ranges_spare(const struct policy *policy, const char *const *ranges,
                                 struct error *err);
