/* A registry client that skips its confinement, or with "fetch_files" only Landlock. */
#include "tests/weakened/attempts.h"
#include "vmm/image/fetch/registry.h"
#include "vmm/jail/networked.h"

WRAP(int, jail_confine_networked, const struct file_rules *rules,
     const struct seccomp_filter *filter, struct error *err)
{
    if (is_weak("fetch_unconfined"))
        return 0;
    return __real_jail_confine_networked(is_weak("fetch_files") ? &FILE_RULES_NONE : rules, filter,
                                         err);
}

WRAP(int, registry_fetch, struct registry *registry, const char *file, int sink, struct error *err)
{
    if (!is_weak("attempts"))
        return __real_registry_fetch(registry, file, sink, err);
    attempt_system_calls();
    return fail(err, ERROR_REGISTRY_ERROR, "the attempts are over");
}
