#include "vmm/server/priming.h"

#include <string.h>

#include "vmm/image/image.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"
#include "vmm/server/pool.h"

/* Primes the pool with the VM that a request with default settings would get. This is only a guess:
 * the pool hands out a VM only if it matches what the policy decides for the request. */
static void prime(const struct policy *policy, const struct tool *tool, bool for_session)
{
    const bool automatic = !strcmp(service.engine, "auto");
    const char *engine = automatic ? "kvm" : service.engine;
    const char *name = !tool         ? policy_usual_image(policy)
                       : tool->image ? tool->image
                                     : IMAGE_DEFAULT;
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct sandbox_request request = SANDBOX_REQUEST_INIT;
    struct engine_choice choice;
    struct error ignored;

    if (automatic && policy->engines.count > 0 && names_find(&policy->engines, engine) < 0)
        engine = policy->engines.items[0];
    if (names_find(&policy->engines, engine) < 0 || engine_choose(engine, &choice, &ignored) < 0 ||
        policy_find_image(policy, name) < 0 || image_open(&image, name, &ignored) < 0)
        return;
    request.policy = policy;
    request.session.wanted = for_session;
    request.allow_weak_jail = service.allow_weak_jail;
    request.vm_size = (struct vm_size){policy_default(policy, tool, LIMIT_OF_MEMORY),
                                       policy_default(policy, tool, LIMIT_OF_DISK),
                                       (unsigned)policy_default(policy, tool, LIMIT_OF_CPUS)};
    SCOPED_JSON json_object *vm = spec_vm(&request, choice.engine, &image);
    pool_prime(service.pool, vm, &image);
}

void priming_refresh(void)
{
    if (!service.pool)
        return;
    pool_unprime(service.pool);
    for (size_t i = 0;; i++) {
        SCOPED_TENANT struct tenant *tenant = tenants_at_policy(i);
        if (!tenant)
            return;
        const struct policy *policy = tenant->policy;
        if (policy->sessions_max > 0)
            prime(policy, NULL, true);
        if (policy->commands.count > 0)
            prime(policy, NULL, false);
        else if (policy->tools && policy->sessions_max == 0)
            prime(policy, policy->tools, false);
    }
}
