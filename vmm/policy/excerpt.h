/* The part of a policy that still applies once a session is open: which host paths its copies may
 * use, and the sequence rules. It is kept as JSON in the session's spec, so that a later change to
 * the policy's files, or to the links on their paths, changes nothing. */
#pragma once

#include "vmm/policy/policy.h"

json_object *policy_excerpt(const struct policy *policy);

/* A policy with only those parts, its path and its hash, for policy_free(). NULL gives NULL. */
struct policy *policy_from_excerpt(json_object *excerpt);
