#include "vmm/copy/link_rule.h"

#include "vmm/base/pathname.h"
#include "vmm/copy/real_path.h"
#include "vmm/policy/policy.h"

int link_rule_check(const struct link_rule *rule, const char *path, struct error *err)
{
    char root[PATH_MAX];
    char host[PATH_MAX];

    /* Whoever read the tool's output through a link would be reading the host's files. */
    if (rule->is_tool)
        return fail(err, ERROR_SYMBOLIC_LINK, "%s is a symbolic link, and a tool returns none",
                    path);
    if (!rule->policy)
        return 0;
    if (!copy_path_real(rule->output, root))
        return fail_errno(err, "cannot tell where %s leads", rule->output->host);
    /* A path that is too long to fold cannot be one of the policy's. */
    if (pathname_fold(root, path, host) && policy_passes_through(rule->policy, host))
        return fail(err, ERROR_SYMBOLIC_LINK, "a link at %s would redirect a path of the policy",
                    host);
    return 0;
}
