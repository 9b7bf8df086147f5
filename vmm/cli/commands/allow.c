/* mayfly allow: replaces the hosts that a sandbox may reach. */
#include "vmm/sandbox/allow.h"

#include <limits.h>

#include "vmm/cli/command.h"
#include "vmm/cli/resume.h"
#include "vmm/sandbox/spec.h"

static int allow(char **operands, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    const char *const *hosts = (const char *const *)operands + 1;

    if (resume_find(&entry, operands[0], err) < 0)
        return -1;
    /* The network can be closed even if the policy's file is broken or gone. */
    const char *path = *hosts ? json_get_text(spec_part(entry.spec, "policy"), "path") : NULL;
    SCOPED_POLICY struct policy *policy = path ? policy_load(path, err) : NULL;
    if (path && !policy)
        return -1;
    return allow_replace(&entry, &(struct allow_order){hosts, policy, resume_options.order.by},
                         err);
}

const struct command command_allow = {
    .name = "allow",
    .summary = "replace the hosts that a sandbox may reach",
    .usage = "[options] SANDBOX [HOST[:PORT]...]",
    .description =
        "Grants the sandbox these hosts and no others, within its policy, and ends the\n"
        "connections that are no longer allowed. With no host, it closes the network. With no\n"
        "policy, HOST[:PORT]=ADDRESS says where a host is. A resume or a fork keeps the grant.\n",
    .examples = "# Let a sandbox install Python packages\n"
                "mayfly allow work pypi.org files.pythonhosted.org\n"
                "# Then close its network\n"
                "mayfly allow work\n",
    .options = resume_policy_option,
    .operands_min = 1,
    .operands_max = INT_MAX,
    .needs = "a SANDBOX",
    .run = allow,
};
