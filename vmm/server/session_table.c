#include "vmm/server/session_table.h"

#include <search.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"

#define INDEX_SIZE_MAX (4 * KIB)
#define FIRST_BATCH_SIZE 16

struct session_table session_table = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                      .changed = PTHREAD_COND_INITIALIZER,
                                      .records = TAILQ_HEAD_INITIALIZER(session_table.records)};
static atomic_size_t stream_count;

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

static int compare_ids(const void *first, const void *second)
{
    return strcmp(first, second);
}

struct session_record *session_table_find(const char *id)
{
    struct session_record **found = tfind(id, &session_table.by_id, compare_ids);

    return found ? *found : NULL;
}

bool session_table_has(const char *id)
{
    HOLD(&session_table.lock);

    return session_table_find(id);
}

json_object *session_table_ids(enum session_stage stage, const char *key_id)
{
    HOLD(&session_table.lock);
    json_object *ids = json_new_array();

    EACH_SESSION_RECORD (each) {
        if (each->stage == stage && (!key_id || !strcmp(each->key_id, key_id)))
            json_append_text(ids, each->id);
    }
    return ids;
}

struct session_record *session_table_add(const char *id, const char *key_id, const char *name,
                                         json_object *note)
{
    struct session_record *record = memory_new(1, sizeof(*record));
    struct session_record *older = TAILQ_LAST(&session_table.records, session_records);

    *record = (struct session_record){.name = text_copy(name),
                                      .serial = spec_number(note, "serial"),
                                      .index = json_copy(spec_part(note, "index")),
                                      .expires = NO_DEADLINE,
                                      .may_be_saved = true,
                                      .cancel = -1};
    snprintf(record->id, sizeof(record->id), "%s", id);
    snprintf(record->key_id, sizeof(record->key_id), "%s", key_id);
    memory_require(tsearch(record, &session_table.by_id, compare_ids));
    while (older && older->serial > record->serial)
        older = TAILQ_PREV(older, session_records, link);
    if (older)
        TAILQ_INSERT_AFTER(&session_table.records, older, record, link);
    else
        TAILQ_INSERT_HEAD(&session_table.records, record, link);
    return record;
}

void session_table_remove(struct session_record *record)
{
    tdelete(record, &session_table.by_id, compare_ids);
    TAILQ_REMOVE(&session_table.records, record, link);
    session_unclaim(record->id);
    json_release(&record->index);
    free(record->name);
    free(record);
}

static int64_t next_serial(void)
{
    static int64_t last;
    HOLD(&session_table.lock);

    return last = MAX(calendar_now() / 1000, last + 1);
}

/* All private servers have one source, so each ends what a dead one has left. */
static const char *source_of(const char *key_id)
{
    if (!strcmp(key_id, PRIVATE_KEY))
        return PRIVATE_KEY;
    return strcmp(key_id, ENV_KEY) ? file_source.hex : env_source.hex;
}

/* A key's id would not do as the owner, since every key from MAYFLY_API_KEY has the same one. */
json_object *sessions_new_note(const struct tenant *tenant)
{
    json_object *note = json_new_object();

    json_set_text(note, "owner", hash_with_node(tenant->secret, "").hex);
    json_set_text(note, "key_source", source_of(tenant->id));
    json_set_int(note, "serial", next_serial());
    return note;
}

bool session_is_private_snapshot(const struct sandbox_entry *entry)
{
    return entry->state == SANDBOX_SNAPSHOT && entry->key_id && !strcmp(entry->key_id, PRIVATE_KEY);
}

static bool is_owner(const struct tenant *tenant, const struct sandbox_entry *entry,
                     json_object *note)
{
    const char *owner = json_get_text(note, "owner");

    return tenant && owner &&
           (session_is_private_snapshot(entry) ||
            !strcmp(owner, hash_with_node(tenant->secret, "").hex));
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
    return is_owner(tenant, entry, note) ? TAKE(note) : NULL;
}

bool session_belongs_to(const struct sandbox_entry *entry, const struct tenant *tenant)
{
    SCOPED_JSON json_object *note = read_own_note(entry, tenant);

    return note;
}

bool session_has_lost_its_key(const struct sandbox_entry *entry)
{
    struct error ignored;

    if (!is_open_session(entry))
        return false;
    SCOPED_TENANT struct tenant *tenant = tenants_find(entry->key_id);
    SCOPED_JSON json_object *note = store_note(entry, &ignored);
    const char *source = json_get_text(note, "key_source");
    /* Only a private server has that key, and no other may judge its sessions. */
    return source && *source && !strcmp(source, source_of(entry->key_id)) &&
           (tenant || strcmp(source, PRIVATE_KEY) != 0) && !is_owner(tenant, entry, note);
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
        session_table_add(entry->id, tenant->id,
                          entry->state == SANDBOX_SNAPSHOT ? NULL : entry->name, note);
    return TAKE(tenant);
}

void session_close(struct session *session)
{
    link_close(&session->hold);
    store_close(&session->entry);
    tenant_release(&session->tenant);
    json_release(&session->index);
    json_release(&session->denials);
    stream_count -= session->is_stream;
    session->is_stream = false;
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

/* Sets `id` to that of the key's newest sandbox with that name. */
static bool find_named(const struct tenant *tenant, const char *name, char id[SANDBOX_ID_SIZE])
{
    HOLD(&session_table.lock);

    *id = '\0';
    EACH_SESSION_RECORD (each) {
        if (each->name && (each->stage != SESSION_STARTING || each->resumes) &&
            !strcmp(each->name, name) && !strcmp(each->key_id, tenant->id))
            memcpy(id, each->id, sizeof(each->id));
    }
    return *id;
}

int sessions_open_named(struct session *session, const struct tenant *tenant, const char *word,
                        struct error *err)
{
    char id[SANDBOX_ID_SIZE];

    if (sessions_open(session, find_named(tenant, word, id) ? id : word, err) < 0)
        return -1;
    return strcmp(session->tenant->id, tenant->id) ? fail_no_sandbox(word, err) : 0;
}

bool sessions_search(bool (*matches)(json_object *index, const void *wanted), const void *wanted,
                     char id[SANDBOX_ID_SIZE])
{
    HOLD(&session_table.lock);

    EACH_SESSION_RECORD (each) {
        if (matches(each->index, wanted)) {
            memcpy(id, each->id, sizeof(each->id));
            return true;
        }
    }
    return false;
}

/* Returns the ids of up to `count` of the page's records, from *cursor on, and moves *cursor to the
 * next one, or to 0. The folders can then be read without the table's lock. */
static json_object *next_batch(const struct session_page *page, size_t count, int64_t *cursor)
{
    HOLD(&session_table.lock);
    json_object *batch = json_new_object(); /* each id's serial, in order */
    const int64_t from = *cursor;
    const struct session_record *each = page->oldest_first
                                            ? TAILQ_FIRST(&session_table.records)
                                            : TAILQ_LAST(&session_table.records, session_records);

    for (*cursor = 0; each && !*cursor; each = page->oldest_first
                                                   ? TAILQ_NEXT(each, link)
                                                   : TAILQ_PREV(each, session_records, link)) {
        if ((from && (page->oldest_first ? each->serial < from : each->serial > from)) ||
            (page->key_id && strcmp(each->key_id, page->key_id) != 0))
            continue;
        if (count-- > 0)
            json_set_int(batch, each->id, each->serial);
        else
            *cursor = each->serial;
    }
    return batch;
}

/* A folder that is damaged is left out, but a host that cannot read one must say so. */
static int add_item(struct session_page *page, json_object *items, const char *id, int64_t serial,
                    struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_JSON json_object *note =
        store_open(&entry, id, err) < 0 ? NULL : store_note(&entry, err);

    if (!note)
        return err->code == ERROR_HOST_ERROR ? -1 : 0;
    SCOPED_JSON json_object *item =
        is_open_session(&entry) ? page->describe(page->context, &entry, note) : NULL;
    if (item && (int64_t)json_length(items) == page->limit)
        page->next = serial;
    else if (item)
        json_append(items, TAKE(item));
    return 0;
}

json_object *sessions_list(struct session_page *page, struct error *err)
{
    SCOPED_JSON json_object *items = json_new_array();
    int64_t cursor = page->cursor;
    size_t count = FIRST_BATCH_SIZE;

    page->next = 0;
    do {
        SCOPED_JSON json_object *batch = next_batch(page, count, &cursor);

        json_object_object_foreach (batch, id, serial) {
            if (!page->next && add_item(page, items, id, json_object_get_int64(serial), err) < 0)
                return NULL;
        }
        count *= 2;
    } while (cursor && !page->next);
    return TAKE(items);
}

void sessions_mark_stream(struct session *session)
{
    stream_count += !session->is_stream;
    session->is_stream = true;
}

size_t sessions_stream_count(void)
{
    return stream_count;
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

    EACH_SESSION_RECORD (each)
        count += each->stage != SESSION_IDLE;
    return count;
}
