#include "vmm/server/tenant.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/base/thread.h"
#include "vmm/policy/webhook_key.h"
#include "vmm/sandbox/control.h"
#include "vmm/server/keys.h"

struct shared_policy {
    struct policy *policy;
    struct sha256_digest identity; /* of its path, as the keys give it, and its files' text */
    atomic_uint holders;
};

struct key_table {
    struct tenant **tenants;
    size_t count;
    /* These map a key's id, and the hash of its secret, to its position. */
    json_object *by_id;
    json_object *by_secret;
    json_object *one_per_policy; /* an array of positions */
};

/* One reading of the keys. */
struct key_load {
    const struct key_sources *sources;
    struct key_table table;
    /* What may be kept from the current table: positions in it, by the digest of a key's entry and
     * by the identity of its policy. */
    json_object *kept;
    /* By a policy's path: the position in `table` of a key that has read it, or else why it cannot
     * be read. So each file is read once. */
    json_object *read;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct key_table current;

struct tenant *tenant_hold(struct tenant *tenant)
{
    tenant->holders++;
    return tenant;
}

static void shared_policy_release(struct shared_policy **shared)
{
    struct shared_policy *held = TAKE(*shared);

    if (!held || --held->holders > 0)
        return;
    policy_free(&held->policy);
    free(held);
}

void tenant_release(struct tenant **tenant)
{
    struct tenant *held = TAKE(*tenant);

    if (!held || --held->holders > 0)
        return;
    shared_policy_release(&held->shared);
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

const struct policy *tenant_binding_policy(const struct tenant *tenant)
{
    return tenant->is_unrestricted ? NULL : tenant->policy;
}

const char *tenant_volume_owner(const struct tenant *tenant)
{
    return strcmp(tenant->id, PRIVATE_KEY) ? tenant->volume_owner : NULL;
}

static void key_table_free(struct key_table *table)
{
    for (size_t i = 0; i < table->count; i++)
        tenant_release(&table->tenants[i]);
    free(table->tenants);
    json_release(&table->by_id);
    json_release(&table->by_secret);
    json_release(&table->one_per_policy);
}

/* The tenant at the position that `positions` has for `name`, or NULL. It is borrowed. */
static struct tenant *look_up(const struct key_table *table, json_object *positions,
                              const char *name)
{
    int64_t position;

    return json_get_int(positions, name, 0, INT64_MAX, &position) ? table->tenants[position] : NULL;
}

static void key_table_index(struct key_table *table)
{
    SCOPED_JSON json_object *policies = json_new_object();

    table->by_id = json_new_object();
    table->by_secret = json_new_object();
    table->one_per_policy = json_new_array();
    for (size_t i = 0; i < table->count; i++) {
        const struct tenant *tenant = table->tenants[i];
        char address[32];

        json_set_int(table->by_id, tenant->id, (int64_t)i);
        if (!look_up(table, table->by_secret, tenant->secret))
            json_set_int(table->by_secret, tenant->secret, (int64_t)i);
        snprintf(address, sizeof(address), "%p", (void *)tenant->shared);
        if (!json_get_flag(policies, address))
            json_append(table->one_per_policy, json_object_new_int64((int64_t)i));
        json_set_flag(policies, address, true);
    }
}

static struct sha256_digest entry_digest(json_object *key)
{
    size_t size;
    const char *text = json_format(key, false, &size);

    return sha256_of(text, size);
}

static struct shared_policy *share_policy_of(const struct tenant *tenant)
{
    tenant->shared->holders++;
    return tenant->shared;
}

/* An empty `path` gives a policy that grants nothing. If the file says what it did for a key that
 * is kept, that key's copy is used. */
static struct shared_policy *read_policy(const struct key_load *load, const char *path,
                                         struct error *err)
{
    SCOPED_POLICY struct policy *policy =
        *path ? policy_load(path, err) : memory_new(1, sizeof(*policy));

    if (!policy || webhook_keys_check(policy, err) < 0)
        return NULL;
    SCOPED_FREE char *text = text_format("%s\n%s\n%s", path, policy->path ?: "", policy->hash.hex);
    const struct sha256_digest identity = sha256_of(text, strlen(text));
    const struct tenant *same = look_up(&current, load->kept, identity.hex);
    if (same)
        return share_policy_of(same);
    struct shared_policy *shared = memory_new(1, sizeof(*shared));
    *shared = (struct shared_policy){TAKE(policy), identity, .holders = 1};
    return shared;
}

/* For the key that will be the next in the table. */
static struct shared_policy *find_policy(const struct key_load *load, const char *path,
                                         struct error *err)
{
    const struct tenant *reader = look_up(&load->table, load->read, path);
    json_object *failure = json_get(load->read, path, json_type_object);

    if (reader)
        return share_policy_of(reader);
    if (control_error_read(failure, err))
        return NULL;
    struct shared_policy *shared = read_policy(load, path, err);
    json_set(load->read, path,
             shared ? json_object_new_int64((int64_t)load->table.count) : control_error_json(err));
    return shared;
}

/* `key` is NULL for the one from the environment. */
static int read_tenant(struct tenant *tenant, json_object *key, const struct key_load *load,
                       struct error *err)
{
    const char *own_policy = json_get_text(key, "policy");
    const char *policy = own_policy ? own_policy : load->sources->policy_file;

    *tenant = (struct tenant){ENV_KEY, ENV_KEY, .expires = INT64_MAX, .holders = 1};
    if (!key)
        memcpy(tenant->secret, load->sources->env_key.hex, sizeof(tenant->secret));
    else if (key_parse(key, tenant, err) < 0)
        return -1;
    if (key)
        memcpy(tenant->volume_owner, tenant->id, sizeof(tenant->volume_owner));
    else
        snprintf(tenant->volume_owner, sizeof(tenant->volume_owner), ENV_KEY "-%.24s",
                 sha256_of(tenant->secret, strlen(tenant->secret)).hex);
    tenant->approves = json_object_get(json_get(key, "approves", json_type_array));
    tenant->entry = entry_digest(key);
    if ((!policy || !*policy) && !tenant->approves && !tenant->admin)
        return fail(err, ERROR_BAD_USAGE, "the key '%s' has no policy: give --policy FILE",
                    tenant->name);
    tenant->shared = find_policy(load, policy ? policy : "", err);
    if (!tenant->shared)
        return fail_within(err, "the policy of the key '%s'", tenant->name);
    tenant->policy = tenant->shared->policy;
    return 0;
}

static int add_key(struct key_load *load, json_object *key, struct error *err)
{
    struct key_table *table = &load->table;
    struct tenant *unchanged = look_up(&current, load->kept, entry_digest(key).hex);

    if (unchanged) {
        table->tenants[table->count++] = tenant_hold(unchanged);
        return 0;
    }
    SCOPED_TENANT struct tenant *tenant = memory_new(1, sizeof(*tenant));
    const int status = read_tenant(tenant, key, load, err);
    const struct tenant *old = status < 0 ? look_up(&current, current.by_id, tenant->id) : NULL;
    /* Only its policy stays as it was. With no digest, its entry is read again the next time. */
    if (old) {
        tenant->shared = share_policy_of(old);
        tenant->policy = old->policy;
        tenant->entry = (struct sha256_digest){0};
    }
    if (tenant->policy)
        table->tenants[table->count++] = tenant_hold(tenant);
    return status;
}

/* For the server's own checks, which always read a policy. */
static struct shared_policy *describe_unrestricted(void)
{
    static const char *any[] = {"*", NULL};
    const struct names all = {any, 1};
    struct shared_policy *shared = memory_new(1, sizeof(*shared));

    shared->holders = 1;
    shared->policy = memory_new(1, sizeof(*shared->policy));
    *shared->policy = (struct policy){.images = all,
                                      .commands = all,
                                      .pull = true,
                                      .ports.allow = all,
                                      .volumes.max = UINT32_MAX,
                                      .sessions_max = UINT32_MAX};
    return shared;
}

/* Takes `shared`. */
static struct tenant *add_private_key(struct key_table *table, const char *id,
                                      const struct sha256_digest *secret,
                                      struct shared_policy *shared)
{
    struct tenant *tenant = memory_new(1, sizeof(*tenant));

    *tenant = (struct tenant){
        .policy = shared->policy, .shared = shared, .expires = INT64_MAX, .holders = 1};
    snprintf(tenant->id, sizeof(tenant->id), "%s", id);
    memcpy(tenant->name, tenant->id, sizeof(tenant->id));
    memcpy(tenant->volume_owner, tenant->id, sizeof(tenant->id));
    memcpy(tenant->secret, secret->hex, sizeof(tenant->secret));
    return table->tenants[table->count++] = tenant;
}

static int add_private_keys(struct key_load *load, struct error *err)
{
    const struct key_sources *sources = load->sources;
    struct shared_policy *policy = sources->policy_file
                                       ? read_policy(load, sources->policy_file, err)
                                       : describe_unrestricted();

    if (!policy)
        return -1;
    add_private_key(&load->table, PRIVATE_KEY, &sources->private_key, policy)->is_unrestricted =
        !sources->policy_file;
    if (!(policy = read_policy(load, "", err)))
        return -1;
    add_private_key(&load->table, PRIVATE_APPROVER, &sources->private_approver, policy)->approves =
        json_new_text_array((const char *const[]){PRIVATE_KEY, NULL});
    return 0;
}

static int replace_tenants(const struct key_sources *sources, json_object *kept, struct error *err)
{
    SCOPED_JSON json_object *keys =
        sources->keys_file ? keys_read(sources->keys_file, err) : json_new_array();
    SCOPED_JSON json_object *read = json_new_object();
    struct key_load load = {sources, .kept = kept, .read = read};
    int status = 0;

    if (!keys)
        return -1;
    load.table.tenants = memory_new(json_object_array_length(keys) + 2, sizeof(struct tenant *));
    if (*sources->private_key.hex && add_private_keys(&load, err) < 0) {
        key_table_free(&load.table);
        return -1;
    }
    if (*sources->env_key.hex)
        status = add_key(&load, NULL, err);
    for (size_t i = 0; i < json_object_array_length(keys); i++) {
        json_object *key = json_object_array_get_idx(keys, i);
        struct error later;
        if (!json_get_text(key, "revoked") && add_key(&load, key, status ? &later : err) < 0)
            status = -1;
    }
    key_table_index(&load.table);
    /* Release `keys` before publishing the table: other threads may then release the JSON values
     * that the tenants share with it. */
    json_release(&keys);
    SCOPED(key_table_free) struct key_table old = current;
    HOLD(&mutex);
    current = load.table;
    return status;
}

int tenants_load(const struct key_sources *sources, struct error *err)
{
    return replace_tenants(sources, NULL, err);
}

int tenants_update(const struct key_sources *sources, struct error *err)
{
    SCOPED_JSON json_object *kept = json_new_object();

    for (size_t i = 0; i < current.count; i++) {
        json_set_int(kept, current.tenants[i]->entry.hex, (int64_t)i);
        json_set_int(kept, current.tenants[i]->shared->identity.hex, (int64_t)i);
    }
    return replace_tenants(sources, kept, err);
}

static struct tenant *hold_if_valid(struct tenant *tenant)
{
    return tenant && tenant->expires > calendar_now() ? tenant_hold(tenant) : NULL;
}

/* The look-up's timing depends only on a hash, which says nothing of any key. */
struct tenant *tenants_authenticate(const char *secret)
{
    size_t size = strlen(secret);
    const char *trimmed = pasted_trim(secret, &size);
    const struct sha256_digest digest = sha256_of(trimmed, size);
    HOLD(&mutex);

    return hold_if_valid(look_up(&current, current.by_secret, digest.hex));
}

struct tenant *tenants_find(const char *id)
{
    HOLD(&mutex);

    return hold_if_valid(look_up(&current, current.by_id, id));
}

struct tenant *tenants_at(size_t index)
{
    HOLD(&mutex);

    return index < current.count ? tenant_hold(current.tenants[index]) : NULL;
}

struct tenant *tenants_at_policy(size_t index)
{
    HOLD(&mutex);

    if (index >= json_length(current.one_per_policy))
        return NULL;
    json_object *position = json_object_array_get_idx(current.one_per_policy, index);
    return tenant_hold(current.tenants[json_object_get_int64(position)]);
}
