/* What one task may reach: the policy's egress rules, narrowed by its tool's and by its caller. */
#pragma once

#include "vmm/egress/host.h"
#include "vmm/policy/policy.h"

#define REACH_WISHES_MAX 1000

/* What a caller asks for. Each list ends with NULL, and may be NULL. */
struct reach_wishes {
    const char *const *allow;   /* HOST[:PORT] */
    const char *const *secrets; /* NAME@HOST[:PORT] */
    bool none; /* with no wishes, it wants nothing rather than all that it may have */
};

struct reach_wish {
    char secret[128]; /* empty for none */
    struct endpoint endpoint;
};

/* Fails with "bad_usage". An error about a secret quotes nothing, in case it was given a value. */
MUST_CHECK int reach_wish_parse(const char *text, bool has_secret, struct reach_wish *wish,
                                struct error *err);
MUST_CHECK int reach_wishes_check(const struct reach_wishes *wishes, struct error *err);

/* The task's rules, as vmm/egress/plan.h has them, for the caller to release. With no policy they
 * are the wishes. NULL if a wish is not granted, which *refused then names. `tool` may be NULL. */
json_object *reach_rules(const struct policy *policy, const struct tool *tool,
                         const struct reach_wishes *wishes, const char **refused);

/* Whether a tool's rule lies within one of the policy's. */
bool reach_is_within(const struct egress_rule *own, const struct egress_rule *wide);
