#include "vmm/server/tenant.h"

#include <openssl/crypto.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/base/thread.h"
#include "vmm/policy/webhook_key.h"
#include "vmm/server/keys.h"

struct key_table {
    struct tenant **tenants;
    size_t count;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct key_table current;

struct tenant *tenant_hold(struct tenant *tenant)
{
    tenant->holders++;
    return tenant;
}

void tenant_release(struct tenant **tenant)
{
    struct tenant *held = TAKE(*tenant);

    if (!held || --held->holders > 0)
        return;
    policy_free(&held->policy);
    json_release(&held->approves);
    free(held);
}

bool tenant_approves(const struct tenant *tenant, const struct tenant *asker)
{
    if (!tenant->approves || !strcmp(tenant->id, asker->id))
        return false;
    for (size_t i = 0; i < json_object_array_length(tenant->approves); i++) {
        const char *name = json_text(json_object_array_get_idx(tenant->approves, i));
        if (!strcmp(name, "*") || !strcmp(name, asker->name))
            return true;
    }
    return false;
}

static void key_table_free(struct key_table *table)
{
    for (size_t i = 0; i < table->count; i++)
        tenant_release(&table->tenants[i]);
    free(table->tenants);
}

static struct sha256_digest entry_digest(json_object *key)
{
    size_t size;
    const char *text = json_format(key, false, &size);

    return sha256_of(text, size);
}

/* `key` is NULL for the one from the environment. */
static int read_tenant(struct tenant *tenant, json_object *key, const struct key_sources *sources,
                       struct error *err)
{
    const char *own_policy = json_get_text(key, "policy");
    const char *policy = own_policy ? own_policy : sources->policy_file;

    *tenant = (struct tenant){ENV_KEY, ENV_KEY, .expires = INT64_MAX, .holders = 1};
    if (!key)
        memcpy(tenant->secret, sources->env_key.hex, sizeof(tenant->secret));
    else if (key_parse(key, tenant, err) < 0)
        return -1;
    tenant->approves = json_object_get(json_get(key, "approves", json_type_array));
    tenant->entry = entry_digest(key);
    if (!policy && tenant->approves) {
        tenant->policy = memory_new(1, sizeof(*tenant->policy));
        return 0;
    }
    if (!policy)
        return fail(err, ERROR_BAD_USAGE, "the key '%s' has no policy: give --policy FILE",
                    tenant->name);
    tenant->policy = policy_load(policy, err);
    if (!tenant->policy || webhook_keys_check(tenant->policy, err) < 0)
        return fail_within(err, "the policy of the key '%s'", tenant->name);
    return 0;
}

/* Maps the digest of each current tenant's entry to its position. */
static json_object *index_entries(void)
{
    json_object *positions = json_new_object();

    for (size_t i = 0; i < current.count; i++)
        json_set_int(positions, current.tenants[i]->entry.hex, (int64_t)i);
    return positions;
}

/* `reusable` is from index_entries(), or NULL. */
static int add_key(struct key_table *table, json_object *key, const struct key_sources *sources,
                   json_object *reusable, struct error *err)
{
    int64_t position;

    if (json_get_int(reusable, entry_digest(key).hex, 0, INT64_MAX, &position)) {
        table->tenants[table->count++] = tenant_hold(current.tenants[position]);
        return 0;
    }
    SCOPED_TENANT struct tenant *tenant = memory_new(1, sizeof(*tenant));
    int status = read_tenant(tenant, key, sources, err);
    struct tenant *chosen = status == 0 ? tenant_hold(tenant) : tenants_find(tenant->id);
    if (chosen)
        table->tenants[table->count++] = chosen;
    return status;
}

static int replace_tenants(const struct key_sources *sources, json_object *reusable,
                           struct error *err)
{
    SCOPED_JSON json_object *keys =
        sources->keys_file ? keys_read(sources->keys_file, err) : json_new_array();
    SCOPED(key_table_free) struct key_table table = {0};
    int status = 0;

    if (!keys)
        return -1;
    table.tenants = memory_new(json_object_array_length(keys) + 1, sizeof(struct tenant *));
    if (*sources->env_key.hex)
        status = add_key(&table, NULL, sources, reusable, err);
    for (size_t i = 0; i < json_object_array_length(keys); i++) {
        json_object *key = json_object_array_get_idx(keys, i);
        struct error later;
        if (!json_get_text(key, "revoked") &&
            add_key(&table, key, sources, reusable, status ? &later : err) < 0)
            status = -1;
    }
    /* Release `keys` before publishing the table: other threads may then release the JSON values
     * that the tenants share with it. */
    json_release(&keys);
    HOLD(&mutex);
    const struct key_table old = current;
    current = table;
    table = old;
    return status;
}

int tenants_load(const struct key_sources *sources, struct error *err)
{
    return replace_tenants(sources, NULL, err);
}

int tenants_update(const struct key_sources *sources, struct error *err)
{
    SCOPED_JSON json_object *reusable = index_entries();

    return replace_tenants(sources, reusable, err);
}

static struct tenant *hold_if_valid(struct tenant *tenant)
{
    return tenant->expires > calendar_now() ? tenant_hold(tenant) : NULL;
}

struct tenant *tenants_authenticate(const char *secret)
{
    size_t size = strlen(secret);
    const char *trimmed = pasted_trim(secret, &size);
    const struct sha256_digest digest = sha256_of(trimmed, size);
    HOLD(&mutex);

    for (size_t i = 0; i < current.count; i++) {
        if (CRYPTO_memcmp(current.tenants[i]->secret, digest.hex, sizeof(digest.hex)) == 0)
            return hold_if_valid(current.tenants[i]);
    }
    return NULL;
}

struct tenant *tenants_find(const char *id)
{
    HOLD(&mutex);

    for (size_t i = 0; i < current.count; i++) {
        if (!strcmp(current.tenants[i]->id, id))
            return hold_if_valid(current.tenants[i]);
    }
    return NULL;
}

struct tenant *tenants_at(size_t index)
{
    HOLD(&mutex);

    return index < current.count ? tenant_hold(current.tenants[index]) : NULL;
}
