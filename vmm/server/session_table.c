#include "vmm/server/session_table.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"

#define INDEX_SIZE_MAX (4 * KIB)

struct session_table session_table = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                      .changed = PTHREAD_COND_INITIALIZER};

/* The store's folder. A claim is a shared lock on the byte that an id hashes to, so it can be taken
 * before the entry exists, and all claims together need one descriptor. */
static int claims = -1;

/* Hashes that stand for where this server's keys come from: the keys file, and the environment. A
 * server that is started again in the same way has the same ones, whatever its keys are then. */
static struct sha256_digest file_source;
static struct sha256_digest env_source;

static struct sha256_digest hash_with_node(const char *first, const char *second)
{
    SCOPED_FREE char *text = text_format("%s\n%s\n%s", service.node ?: "", first, second);

    return sha256_of(text, strlen(text));
}

int session_table_open(const struct key_sources *keys, const char *listen, struct error *err)
{
    char path[PATH_MAX];

    if (keys->keys_file && pathname_resolve(keys->keys_file, path))
        file_source = hash_with_node(path, "");
    if (keys->policy_file && pathname_resolve(keys->policy_file, path))
        env_source = hash_with_node(path, listen);
    claims = paths_open_state(STORE_FOLDER, err);
    if (claims < 0)
        return -1;
    if (lock_try(claims, 0) < 0)
        return fail_errno(err, "cannot lock the state folder's sandboxes");
    lock_release(claims, 0);
    return 0;
}

static uint64_t byte_of(const char *id)
{
    uint64_t byte;

    memcpy(&byte, sha256_of(id, strlen(id)).bytes, sizeof(byte));
    return byte >> 2;
}

/* Shared locks never conflict, so this can fail only if the kernel is out of memory. */
void session_claim(const char *id)
{
    (void)!lock_try(claims, byte_of(id));
}

void session_unclaim(const char *id)
{
    lock_release(claims, byte_of(id));
}

bool session_is_claimed_elsewhere(const char *id)
{
    return lock_is_held(claims, byte_of(id));
}

struct session_record *session_table_find(const char *id)
{
    struct session_record *record = session_table.first;

    while (record && strcmp(record->id, id) != 0)
        record = record->next;
    return record;
}

struct session_record *session_table_add(const char *id, const char *key_id, json_object *index)
{
    struct session_record *record = memory_new(1, sizeof(*record));

    *record = (struct session_record){.index = json_copy(index),
                                      .expires = NO_DEADLINE,
                                      .may_be_saved = true,
                                      .cancel = -1,
                                      .next = session_table.first};
    snprintf(record->id, sizeof(record->id), "%s", id);
    snprintf(record->key_id, sizeof(record->key_id), "%s", key_id);
    return session_table.first = record;
}

void session_table_remove(struct session_record *record)
{
    struct session_record **slot = &session_table.first;

    while (*slot != record)
        slot = &(*slot)->next;
    *slot = record->next;
    session_unclaim(record->id);
    json_release(&record->index);
    free(record);
}

static const char *source_of(const char *key_id)
{
    return strcmp(key_id, ENV_KEY) ? file_source.hex : env_source.hex;
}

/* A key's id would not do as the owner, since every key from MAYFLY_API_KEY has the same one. */
json_object *sessions_new_note(const struct tenant *tenant)
{
    json_object *note = json_new_object();

    json_set_text(note, "owner", hash_with_node(tenant->secret, "").hex);
    json_set_text(note, "key_source", source_of(tenant->id));
    return note;
}

static bool is_owner(const struct tenant *tenant, json_object *note)
{
    const char *owner = json_get_text(note, "owner");

    return tenant && owner && !strcmp(owner, hash_with_node(tenant->secret, "").hex);
}

static bool is_open_session(const struct sandbox_entry *entry)
{
    return entry->is_session && entry->key_id && entry->state != SANDBOX_STARTING &&
           !json_get_flag(entry->spec, "for_fork");
}

/* NULL unless the entry is this tenant's, on this node. */
static json_object *read_own_note(const struct sandbox_entry *entry, const struct tenant *tenant)
{
    struct error ignored;

    if (!is_open_session(entry) || strcmp(entry->key_id, tenant->id) != 0)
        return NULL;
    SCOPED_JSON json_object *note = store_note(entry, &ignored);
    return is_owner(tenant, note) ? TAKE(note) : NULL;
}

bool session_has_lost_its_key(const struct sandbox_entry *entry)
{
    struct error ignored;

    if (!is_open_session(entry))
        return false;
    SCOPED_TENANT struct tenant *tenant = tenants_find(entry->key_id);
    SCOPED_JSON json_object *note = store_note(entry, &ignored);
    const char *source = json_get_text(note, "key_source");
    return source && *source && !strcmp(source, source_of(entry->key_id)) &&
           !is_owner(tenant, note);
}

static bool is_cached(const struct sandbox_entry *entry)
{
    HOLD(&session_table.lock);
    const struct session_record *record = session_table_find(entry->id);

    return record && !strcmp(record->key_id, entry->key_id);
}

struct tenant *session_table_learn(const struct sandbox_entry *entry)
{
    SCOPED_TENANT struct tenant *tenant =
        is_open_session(entry) ? tenants_find(entry->key_id) : NULL;
    size_t size;

    if (!tenant || is_cached(entry))
        return TAKE(tenant);
    SCOPED_JSON json_object *note = read_own_note(entry, tenant);
    json_format(spec_part(note, "index"), false, &size);
    if (!note || size > INDEX_SIZE_MAX)
        return NULL;
    HOLD(&session_table.lock);
    if (!session_table_find(entry->id))
        session_table_add(entry->id, tenant->id, spec_part(note, "index"));
    return TAKE(tenant);
}

void session_close(struct session *session)
{
    store_close(&session->entry);
    tenant_release(&session->tenant);
    json_release(&session->index);
}

int sessions_open(struct session *session, const char *id, struct error *err)
{
    *session = SESSION_NONE;
    if (store_open(&session->entry, id, err) == 0)
        session->tenant = session_table_learn(&session->entry);
    else if (err->code != ERROR_NOT_FOUND)
        return -1;

    HOLD(&session_table.lock);
    const struct session_record *record = session->tenant ? session_table_find(id) : NULL;
    if (!record)
        return fail_no_sandbox(id, err);
    session->index = json_copy(record->index);
    return 0;
}

bool sessions_search(bool (*matches)(json_object *index, const void *wanted), const void *wanted,
                     char id[SANDBOX_ID_SIZE])
{
    HOLD(&session_table.lock);

    for (const struct session_record *each = session_table.first; each; each = each->next) {
        if (matches(each->index, wanted)) {
            memcpy(id, each->id, sizeof(each->id));
            return true;
        }
    }
    return false;
}

struct visit {
    const struct tenant *tenant;
    session_visitor *visit;
    void *context;
};

static void visit_if_own(void *context, const struct sandbox_entry *entry)
{
    const struct visit *visit = context;
    SCOPED_JSON json_object *note = read_own_note(entry, visit->tenant);

    if (note)
        visit->visit(visit->context, entry, note);
}

int sessions_each(const struct tenant *tenant, session_visitor *visit, void *context,
                  struct error *err)
{
    return store_each(visit_if_own, &(struct visit){tenant, visit, context}, NULL, err);
}

bool sessions_is_running(const char *id)
{
    HOLD(&session_table.lock);
    const struct session_record *record = session_table_find(id);

    return record && record->stage != SESSION_IDLE;
}

size_t sessions_count(void)
{
    HOLD(&session_table.lock);
    size_t count = 0;

    for (const struct session_record *each = session_table.first; each; each = each->next)
        count += each->stage != SESSION_IDLE;
    return count;
}
