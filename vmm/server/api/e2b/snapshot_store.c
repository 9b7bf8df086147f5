#include "vmm/server/api/e2b/snapshot_store.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/server/log.h"

/* A linked list, which holds a reference to each sandbox. */
static struct e2b_sandbox *snapshot_store;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_called(const struct e2b_sandbox *sandbox, const char *name)
{
    return name && (!strcmp(sandbox->id, name) || (sandbox->name && !strcmp(sandbox->name, name)));
}

static int check_limits(const struct e2b_sandbox *sandbox, uint64_t size, struct error *err)
{
    const struct snapshot_limits *limits = &sandbox->tenant->policy->snapshots;
    uint64_t count = 1;

    for (const struct e2b_sandbox *each = snapshot_store; each; each = each->next) {
        if (!e2b_sandbox_is_owned_by(each, sandbox->tenant))
            continue;
        if (is_called(each, sandbox->name))
            return fail(err, ERROR_CONFLICT, "there is a snapshot named '%s' already",
                        sandbox->name);
        count++;
        size += session_snapshot_size(each->snapshot);
    }
    if (count > limits->max)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the policy's sessions.snapshots.max of %" PRIu64 " are kept already",
                    limits->max);
    if (size > limits->max_size)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "this would take more than the policy's sessions.snapshots.max_size of %s",
                    units_format_size(limits->max_size).text);
    return 0;
}

int snapshot_store_add(void *context, struct session_snapshot *snapshot, struct error *err)
{
    struct e2b_sandbox *sandbox = context;
    HOLD(&lock);

    if (check_limits(sandbox, session_snapshot_size(snapshot), err) < 0)
        return -1;
    sandbox->snapshot = session_snapshot_hold(snapshot);
    sandbox->facts.ends_at = calendar_now() + (int64_t)sandbox->tenant->policy->snapshots.lifetime;
    sandbox->next = snapshot_store;
    snapshot_store = e2b_sandbox_hold(sandbox);
    return 0;
}

/* Call under the lock. The slot holds NULL if the sandbox is not in the store. */
static struct e2b_sandbox **slot_of(const struct e2b_sandbox *sandbox)
{
    struct e2b_sandbox **slot = &snapshot_store;

    while (*slot && *slot != sandbox)
        slot = &(*slot)->next;
    return slot;
}

bool snapshot_store_has(const struct e2b_sandbox *sandbox)
{
    HOLD(&lock);

    return *slot_of(sandbox);
}

bool snapshot_store_remove(struct e2b_sandbox *sandbox, const char *reason)
{
    struct error err;

    pthread_mutex_lock(&lock);
    struct e2b_sandbox **slot = slot_of(sandbox);
    SCOPED_E2B_SANDBOX struct e2b_sandbox *taken = *slot;
    if (taken)
        *slot = taken->next;
    pthread_mutex_unlock(&lock);
    if (taken && reason && session_record_discard(&sandbox->request, sandbox->id, reason, &err) < 0)
        log_failure("audit_failed", &err);
    return taken;
}

struct e2b_sandbox *snapshot_store_find(const struct tenant *tenant, enum e2b_sandbox_kind kind,
                                        const char *name)
{
    HOLD(&lock);

    for (struct e2b_sandbox *each = snapshot_store; each; each = each->next) {
        if (each->kind == kind && e2b_sandbox_is_owned_by(each, tenant) && is_called(each, name))
            return e2b_sandbox_hold(each);
    }
    return NULL;
}

struct e2b_sandbox **snapshot_store_list(const struct tenant *tenant, struct error *err)
{
    HOLD(&lock);

    return e2b_sandbox_gather(snapshot_store, tenant, err);
}

void snapshot_store_sweep(bool all)
{
    struct error ignored;
    SCOPED(e2b_sandbox_list_release)
    struct e2b_sandbox **kept = snapshot_store_list(NULL, &ignored);

    for (struct e2b_sandbox **each = kept; each && *each; each++) {
        SCOPED_TENANT struct tenant *now = tenants_find((*each)->tenant->id);
        if (all)
            snapshot_store_remove(*each, "shutdown");
        else if (!now || now->policy->snapshots.max == 0)
            snapshot_store_remove(*each, "revoked");
        else if (calendar_now() >= (*each)->facts.ends_at)
            snapshot_store_remove(*each, "expired");
    }
}
