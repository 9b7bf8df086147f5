#include "vmm/server/api/e2b/snapshot_store.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/server/log.h"

/* It holds a reference to each. */
static struct box *vault;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_called(const struct box *box, const char *name)
{
    return name && (!strcmp(box->id, name) || (box->name && !strcmp(box->name, name)));
}

static int check_room(const struct box *box, uint64_t size, struct error *err)
{
    const struct snapshot_limits *limits = &box->tenant->policy->snapshots;
    uint64_t count = 1;

    for (const struct box *each = vault; each; each = each->next) {
        if (!box_is_owned_by(each, box->tenant))
            continue;
        if (is_called(each, box->name))
            return fail(err, "conflict", "there is a snapshot named '%s' already", box->name);
        count++;
        size += session_snapshot_size(each->snapshot);
    }
    if (count > limits->max)
        return fail(err, "quota_exceeded",
                    "the policy's sessions.snapshots.max of %" PRIu64 " are kept already",
                    limits->max);
    if (size > limits->max_size)
        return fail(err, "quota_exceeded",
                    "this would take more than the policy's sessions.snapshots.max_size of %s",
                    units_format_size(limits->max_size).text);
    return 0;
}

int vault_add(void *context, struct session_snapshot *snapshot, struct error *err)
{
    struct box *box = context;
    HOLD(&lock);

    if (check_room(box, session_snapshot_size(snapshot), err) < 0)
        return -1;
    box->snapshot = session_snapshot_hold(snapshot);
    box->facts.ends_at = calendar_now() + (int64_t)box->tenant->policy->snapshots.lifetime;
    box->next = vault;
    vault = box_hold(box);
    return 0;
}

/* Under the lock. It holds NULL if the box is not there. */
static struct box **slot_of(const struct box *box)
{
    struct box **slot = &vault;

    while (*slot && *slot != box)
        slot = &(*slot)->next;
    return slot;
}

bool vault_has(const struct box *box)
{
    HOLD(&lock);

    return *slot_of(box);
}

bool vault_remove(struct box *box, const char *reason)
{
    struct error err;

    pthread_mutex_lock(&lock);
    struct box **slot = slot_of(box);
    SCOPED_BOX struct box *taken = *slot;
    if (taken)
        *slot = taken->next;
    pthread_mutex_unlock(&lock);
    if (taken && reason && session_record_discard(&box->request, box->id, reason, &err) < 0)
        log_failure("audit_failed", &err);
    return taken;
}

struct box *vault_find(const struct tenant *tenant, enum box_kind kind, const char *name)
{
    HOLD(&lock);

    for (struct box *each = vault; each; each = each->next) {
        if (each->kind == kind && box_is_owned_by(each, tenant) && is_called(each, name))
            return box_hold(each);
    }
    return NULL;
}

struct box **vault_list(const struct tenant *tenant, struct error *err)
{
    HOLD(&lock);

    return box_gather(vault, tenant, err);
}

void vault_sweep(bool all)
{
    struct error ignored;
    SCOPED(box_list_release) struct box **kept = vault_list(NULL, &ignored);

    for (struct box **each = kept; each && *each; each++) {
        SCOPED_TENANT struct tenant *now = tenants_find((*each)->tenant->id);
        if (all)
            vault_remove(*each, "shutdown");
        else if (!now || now->policy->snapshots.max == 0)
            vault_remove(*each, "revoked");
        else if (calendar_now() >= (*each)->facts.ends_at)
            vault_remove(*each, "expired");
    }
}
