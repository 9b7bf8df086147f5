/* Which symbolic links a sandbox may leave on the host. */
#pragma once

#include "vmm/copy/copy_path.h"

struct policy;

struct link_rule {
    const struct policy *policy; /* with none, any link is allowed */
    bool is_tool;
    const struct copy_path *output;
};

/* `path` is within the output. Fails with ERROR_SYMBOLIC_LINK. */
MUST_CHECK int link_rule_check(const struct link_rule *rule, const char *path, struct error *err);
