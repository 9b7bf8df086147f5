/* An API key, with its policy and quotas, as they were at one load. A tenant never changes. */
#pragma once

#include <stdatomic.h>

#include "vmm/policy/policy.h"

/* The name and id of the key that comes from the environment. No key in a file has this id. */
#define ENV_KEY "default"
/* The same for a private server's keys: see private.h. All private servers use these ids, so they
 * share task histories, snapshots and audit records. */
#define PRIVATE_KEY "private"
#define PRIVATE_APPROVER "private-approver"

/* 0 is no quota. */
struct quotas {
    uint64_t running; /* runs and sessions at once, those that wait included */
    uint64_t memory;  /* of all of those */
    uint64_t per_minute;
};

struct tenant {
    char id[33];   /* the same after a reload, and never another key's: compare owners by this */
    char name[65]; /* for people */
    /* Its id. The key from the environment adds "-" and a hash of itself, so that the next such key
     * does not get its volumes. */
    char volume_owner[33];
    /* Keys that name one file share a copy. It grants nothing if an approver or admin has none. */
    struct policy *policy;
    struct quotas quotas;
    bool admin; /* it may see and end every key's work, and manage keys */
    /* It is the key of a private server that has no policy. `policy` then only describes that. */
    bool is_unrestricted;

    struct shared_policy *shared;     /* holds `policy` */
    json_object *approves;            /* see tenant_approves() */
    char secret[2 * SHA256_SIZE + 1]; /* its hash */
    struct sha256_digest entry;       /* of its entry in the file of keys */
    int64_t expires;                  /* calendar time */
    atomic_uint holders;
};

/* A reference keeps the tenant and its policy alive through reloads. */
struct tenant *tenant_hold(struct tenant *tenant);
void tenant_release(struct tenant **tenant);
#define SCOPED_TENANT SCOPED(tenant_release)

/* Whether `tenant` may answer `asker`'s requests for approval. No key may answer its own. */
bool tenant_approves(const struct tenant *tenant, const struct tenant *asker);

/* The policy that decides the key's requests. NULL allows what `mayfly run` allows without one. */
const struct policy *tenant_binding_policy(const struct tenant *tenant);
/* Whose volumes the key uses. A private server's uses the command line's, whose owner is NULL. */
const char *tenant_volume_owner(const struct tenant *tenant);

/* Each of these may be left as zeros. */
struct key_sources {
    const char *keys_file;
    struct sha256_digest env_key;     /* the hash of $MAYFLY_API_KEY */
    const char *policy_file;          /* for keys that name none */
    struct sha256_digest private_key; /* the hashes of a private server's two keys */
    struct sha256_digest private_approver;
};

/*
 * Replaces the tenants. If the keys cannot be read, nothing changes. It also fails if one key's
 * policy cannot be loaded, but then that key keeps the policy that it had, or is left out if it is
 * new. Every other change applies, so that no revocation or demotion is delayed.
 */
MUST_CHECK int tenants_load(const struct key_sources *sources, struct error *err);
/* The same, but a key whose entry has not changed keeps the policy that it has. Only one thread at
 * a time may call these two: see keys_watch.h. */
MUST_CHECK int tenants_update(const struct key_sources *sources, struct error *err);

/* These return a reference, or NULL if there is no such key now. */
struct tenant *tenants_authenticate(const char *secret);
struct tenant *tenants_find(const char *id);
/* The same, by position, and even if it has expired. */
struct tenant *tenants_at(size_t index);
/* The same, among one key for each copy of a policy. */
struct tenant *tenants_at_policy(size_t index);
