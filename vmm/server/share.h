/*
 * How keys share the server. Each key has an account, which is charged for what the key holds.
 *
 * There is one rule: a key may hold three quarters of what the other keys leave free. So there is
 * always room for one more key. docs/capacity.md lists the resources. Any thread may call these.
 */
#pragma once

#include "vmm/server/tenant.h"

enum resource {
    RESOURCE_CONNECTIONS,
    RESOURCE_REQUEST_MEMORY,
    RESOURCE_QUEUE,
    RESOURCE_APPROVALS,
    RESOURCE_STARTS,
    RESOURCE_CPU, /* requests that wait for it: see pacing.h */
    /* These two are rates. Nobody gives them back: a holding loses a sixtieth each second. */
    RESOURCE_AUDIT,
    RESOURCE_LOG,
    /* These are counted by the files that own them, and are named here for their refusals. */
    RESOURCE_VM_MEMORY,
    RESOURCE_DISK,
    RESOURCE_POOL,
    RESOURCE_KEY_QUOTA,
    RESOURCE_COUNT,
};

/* An account survives reloads of the keys, and is never freed. */
struct account {
    char id[sizeof(((struct tenant *)NULL)->id)];
    char name[sizeof(((struct tenant *)NULL)->name)];
    struct account *next;

    /* Each of these belongs to one file, and is guarded by that file's lock. */
    uint64_t held[RESOURCE_COUNT];    /* share.c */
    uint64_t counted[RESOURCE_COUNT]; /* share.c: the part of `held` that was within the rule */
    struct key_vms *vms;              /* capacity.c */
    int64_t cpu_paid_until;           /* pacing.c */
};

/* Requests with no valid key have one account between them: that of a NULL tenant. */
struct account *account_of(const struct tenant *tenant);
/* NULL if that key has made no request, and has had no VM. */
struct account *account_by_id(const char *id);

/* Sets how much of a resource there is, before it is used. For a rate, that is for a minute. */
void share_configure(enum resource resource, uint64_t total);
/* Call at the start, and then each second, with whether more than one key can run anything. */
void share_tick(bool several_keys);

/* Whether the account must leave room for others. It need not if only one key can run anything. */
bool share_applies(const struct account *account);
/* The rule: whether an account that has `held` may take `amount` of what is `free`. An account that
 * holds nothing may take whatever fits, or else a large VM could never start. */
bool share_allows(const struct account *account, uint64_t held, uint64_t amount, uint64_t free);

/* Charges the account if the rule allows it. Otherwise fails with ERROR_QUOTA_EXCEEDED, or with
 * ERROR_OVERLOADED if nothing is left, and counts the refusal. An `amount` of 0 only checks that
 * the account is within its share. */
MUST_CHECK int share_take(struct account *account, enum resource resource, uint64_t amount,
                          struct error *err);
/* The same, for a caller that will wait: this is no refusal. */
bool share_try(struct account *account, enum resource resource, uint64_t amount);
/* Charges the account whatever the rule says. What is past its share takes no room from the other
 * keys. A negative `change` gives back. */
void share_charge(struct account *account, enum resource resource, int64_t change);
uint64_t share_held(const struct account *account, enum resource resource);
void share_count_refusal(const struct account *account, enum resource resource);

/* From now on, what this thread adds to the audit log is charged to the account. With `may_refuse`,
 * work that would be recorded fails while the account is over its share. */
void share_pay_for_audit(struct account *account, bool may_refuse);
