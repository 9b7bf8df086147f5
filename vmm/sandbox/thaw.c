#include "vmm/sandbox/thaw.h"

#include <string.h>

#include "vmm/sandbox/admission.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"

/* Returns the first of `members` that differs, or NULL. */
static const char *find_change(json_object *before, json_object *now, const char *const *members)
{
    for (; *members; members++) {
        if (!json_object_equal(json_object_object_get(before, *members),
                               json_object_object_get(now, *members)))
            return *members;
    }
    return NULL;
}

static const char *find_changed_grant(json_object *before, json_object *now)
{
    static const char *const of_spec[] = {"egress", "secrets", "ports", "jail", "cpu_time", NULL};
    static const char *const of_policy[] = {"sequences", "inputs", "outputs", NULL};
    static const char *const of_plan[] = {"network", "secrets", NULL};

    if (spec_span(now, "timeout") < spec_span(before, "timeout"))
        return "lifetime";
    return find_change(before, now, of_spec)
               ?: find_change(spec_part(before, "egress_digests"), spec_part(now, "egress_digests"), of_plan)
               ?: find_change(spec_part(before, "policy"), spec_part(now, "policy"), of_policy);
}

int thaw_admit(const struct sandbox_request *request, struct error *err)
{
    json_object *spec = request->session.resumes->spec;
    const char *hash = json_get_text(spec_part(spec, "policy"), "sha256");
    SCOPED_RESULT struct sandbox_result result = {0};
    struct error denial;

    if (!request->policy || (hash && !strcmp(hash, request->policy->hash.hex)))
        return 0;
    sandbox_result_init(&result);
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, NULL, &result);
    if (sandbox_advance(sandbox) != SANDBOX_ADMITTED) {
        while (sandbox_advance(sandbox) != SANDBOX_DONE)
            continue;
        *err = result.error;
        return -1;
    }
    const char *changed = find_changed_grant(spec, sandbox->spec);
    if (!changed)
        return 0;
    error_set(&denial, ERROR_DENIED,
              "the policy's %s changed while the sandbox was frozen in place: start from its disk "
              "alone, with --disk-only, or restore the policy",
              changed);
    if (admit_record_denial(sandbox, "sessions", &denial, err) < 0)
        return -1;
    return fail(err, ERROR_DENIED, "denied: %s", denial.message);
}
