#include "vmm/server/share.h"

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <string.h>

#include "vmm/audit/payer.h"
#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/metrics.h"
#include "vmm/server/pacing.h"

/* A key may hold this many times what it leaves free. */
#define HELD_PER_FREE 3
#define RATE_SECONDS 60
/* Nanoseconds of the server's time for each byte of the audit log, which others must sync and
 * compress. Without this a key could spend its whole share of the log in one burst. */
#define AUDIT_BYTE_TIME 100

static const struct {
    const char *label;
    const char *description; /* for refusals, in which the total follows it */
    bool is_size;
    bool is_rate;
} resources[RESOURCE_COUNT] = {
    [RESOURCE_CONNECTIONS] = {"connections", .description = "connections (--max-connections"},
    [RESOURCE_REQUEST_MEMORY] = {"request_memory", "memory for requests and answers (a total of",
                                 .is_size = true},
    [RESOURCE_QUEUE] = {"queue", .description = "queue for memory (--queue"},
    [RESOURCE_APPROVALS] = {"approvals", .description = "calls that await approval (a total of"},
    [RESOURCE_STARTS] = {.label = "starts"},
    [RESOURCE_AUDIT] = {"audit", "audit log growth for a minute (--audit-rate", true, true},
    [RESOURCE_LOG] = {"log", "log lines for a minute (a total of", .is_rate = true},
    [RESOURCE_VM_MEMORY] = {.label = "vm_memory"},
    [RESOURCE_DISK] = {.label = "disk"},
    [RESOURCE_POOL] = {.label = "pool"},
    [RESOURCE_CPU] = {.label = "cpu"},
    [RESOURCE_KEY_QUOTA] = {.label = "key_quota"},
};

static const struct metric refusals = {"mayfly_refusals_total",
                                       "What keys were refused at a limit, by resource."};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct account keyless;
static struct account *accounts = &keyless;
static void *accounts_by_id; /* for tsearch() */
static uint64_t totals[RESOURCE_COUNT];
static uint64_t used[RESOURCE_COUNT]; /* the sum of the accounts' `counted` */
static atomic_bool has_several_keys;

/* An account begins with its id. */
static int compare_ids(const void *first, const void *second)
{
    return strcmp(first, second);
}

struct account *account_of(const struct tenant *tenant)
{
    if (!tenant)
        return &keyless;
    HOLD(&mutex);
    struct account *const *found = tfind(tenant->id, &accounts_by_id, compare_ids);
    if (found)
        return *found;
    struct account *account = memory_new(1, sizeof(*account));
    memcpy(account->id, tenant->id, sizeof(account->id));
    memcpy(account->name, tenant->name, sizeof(account->name));
    memory_require(tsearch(account, &accounts_by_id, compare_ids));
    account->next = accounts;
    return accounts = account;
}

struct account *account_by_id(const char *id)
{
    HOLD(&mutex);
    struct account *const *found = tfind(id, &accounts_by_id, compare_ids);

    return found ? *found : NULL;
}

void share_configure(enum resource resource, uint64_t total)
{
    HOLD(&mutex);

    totals[resource] = total;
}

static uint64_t free_of(enum resource resource)
{
    return totals[resource] - MIN(used[resource], totals[resource]);
}

/* Only what the rule would have allowed counts against the other keys. So however much one key is
 * charged after the fact, it cannot use up their room. */
static void add(struct account *account, enum resource resource, int64_t change)
{
    uint64_t *counted = &account->counted[resource];
    const uint64_t before = *counted;

    account->held[resource] += (uint64_t)change;
    if (change > 0 && share_allows(account, before, (uint64_t)change, free_of(resource)))
        *counted += (uint64_t)change;
    *counted = MIN(*counted, account->held[resource]);
    used[resource] += *counted - before;
}

static void drain_rates(void)
{
    for (struct account *account = accounts; account; account = account->next) {
        for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++) {
            if (resources[resource].is_rate)
                add(account, resource,
                    -(int64_t)((account->held[resource] + RATE_SECONDS - 1) / RATE_SECONDS));
        }
    }
}

void share_tick(bool several_keys)
{
    static int64_t drained_at;

    has_several_keys = several_keys;
    HOLD(&mutex);
    if (!drained_at)
        drained_at = clock_now();
    for (; clock_now() - drained_at >= SECOND; drained_at += SECOND)
        drain_rates();
}

bool share_applies(const struct account *account)
{
    return has_several_keys || account == &keyless;
}

bool share_allows(const struct account *account, uint64_t held, uint64_t amount, uint64_t free)
{
    if (amount > free)
        return false;
    return held == 0 || !share_applies(account) || held + amount <= HELD_PER_FREE * (free - amount);
}

static bool take(struct account *account, enum resource resource, uint64_t amount)
{
    const uint64_t held = account->held[resource];
    const uint64_t uncounted = held - account->counted[resource];

    if (uncounted > free_of(resource) ||
        !share_allows(account, held, MAX(amount, 1), free_of(resource) - uncounted))
        return false;
    add(account, resource, (int64_t)amount);
    return true;
}

bool share_try(struct account *account, enum resource resource, uint64_t amount)
{
    HOLD(&mutex);

    return take(account, resource, amount);
}

int share_take(struct account *account, enum resource resource, uint64_t amount, struct error *err)
{
    HOLD(&mutex);
    struct units_text total;

    if (take(account, resource, amount))
        return 0;
    share_count_refusal(account, resource);
    if (resources[resource].is_size)
        total = units_format_size(totals[resource]);
    else
        snprintf(total.text, sizeof(total.text), "%" PRIu64, totals[resource]);
    const bool is_full = MAX(amount, 1) > free_of(resource);
    return fail(err, is_full ? ERROR_OVERLOADED : ERROR_QUOTA_EXCEEDED,
                "%s the server's %s %s): try again shortly",
                is_full ? "there is no room in" : "this key has its share of",
                resources[resource].description, total.text);
}

void share_charge(struct account *account, enum resource resource, int64_t change)
{
    HOLD(&mutex);

    add(account, resource, change);
}

uint64_t share_held(const struct account *account, enum resource resource)
{
    HOLD(&mutex);

    return account->held[resource];
}

void share_count_refusal(const struct account *account, enum resource resource)
{
    char labels[64];

    snprintf(labels, sizeof(labels), "resource=\"%s\"", resources[resource].label);
    if (account == &keyless)
        metrics_count(&refusals, labels);
    else
        metrics_add_for(&refusals, account->id, account->name, labels, 1);
}

static void charge_audit(void *account, uint64_t size)
{
    share_charge(account, RESOURCE_AUDIT, (int64_t)size);
    pacing_add(account, (int64_t)size * AUDIT_BYTE_TIME);
}

static int admit_audit(void *account, struct error *err)
{
    return share_take(account, RESOURCE_AUDIT, 0, err);
}

void share_pay_for_audit(struct account *account, bool may_refuse)
{
    audit_payer_set((struct audit_payer){account, charge_audit, may_refuse ? admit_audit : NULL});
}
