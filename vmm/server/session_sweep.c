/* Periodic work on sessions: taking over those of a server that has gone, and ending those that
 * may no longer be kept. sessions.h declares it. */
#include <poll.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/log.h"
#include "vmm/server/parking.h"
#include "vmm/server/session_table.h"
#include "vmm/server/usage.h"

/* How often the store is read, to find what other processes have done to it. The folders of
 * sessions that are followed are left out. */
#define SCAN_INTERVAL (10 * SECOND)
#define SETTLE_TIMEOUT (3 * SECOND)
#define SETTLE_INTERVAL_MS 5

/* The sweeper is a thread, since reading the store can mean waiting for the audit log. */
static pthread_cond_t sweep_wanted = PTHREAD_COND_INITIALIZER;

/* Why a saved session must be discarded now; NULL if it need not be. An idle one ends when a
 * running one would. Any other outlasts a change of policy, which admission applies to its next
 * start. */
static const char *reason_to_discard(const struct session_record *record)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(record->key_id);

    if (session_table.ending_all)
        return "shutdown";
    if (tenant && record->went_idle)
        return tenant->policy->sessions_max > 0 ? NULL : "revoked";
    return tenant ? NULL : "revoked";
}

/* The claim is taken before the check, so that two servers cannot both succeed. A server that
 * resumes another's paused session claims it too, and the other then gives it up here. */
static bool renew_claim(struct session_record *record)
{
    if (!record->claimed && session_is_claimed_elsewhere(record->id))
        return false;
    session_claim(record->id);
    record->claimed = !session_is_claimed_elsewhere(record->id);
    if (!record->claimed)
        session_unclaim(record->id);
    return record->claimed;
}

static void take_over(struct session_record *record, const struct sandbox_entry *entry)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(record->key_id);
    struct error err;

    if (!tenant) {
        session_table_remove(record);
        return;
    }
    SCOPED_RESERVATION struct reservation *reservation =
        capacity_adopt(tenant, spec_vm_size(spec_part(entry->spec, "vm")).memory);
    usage_adopt(entry->spec);
    if (session_thread_start(record, tenant, NULL, &reservation, &err) < 0) {
        usage_end(entry->id, NULL);
        log_failure("takeover_failed", &err);
    } else if (session_table.ending_all) {
        session_thread_cancel(record, "shutdown");
    }
}

/* Brings an idle record up to date with its entry, which is NULL if that has gone. Returns a reason
 * if the entry must be discarded. */
static const char *update_record(const char *id, uint64_t generation,
                                 const struct sandbox_entry *entry)
{
    HOLD(&session_table.lock);
    struct session_record *record = session_table_find(id);

    if (!record || record->stage != SESSION_IDLE || record->generation != generation)
        return NULL;
    if (!entry || !entry->key_id || strcmp(entry->key_id, record->key_id) != 0 ||
        (session_table.ending_all && session_is_private_snapshot(entry))) {
        session_table_remove(record);
        return NULL;
    }
    record->expires = entry->expires;
    record->went_idle = entry->is_idle;
    if ((session_table.stopped && !session_table.ending_all) || !renew_claim(record))
        return NULL;
    if (entry->state != SANDBOX_RUNNING && !entry->is_frozen)
        return reason_to_discard(record);
    take_over(record, entry);
    return NULL;
}

/* Opening an entry that has expired discards it. */
static void sweep_one(const char *id, uint64_t generation)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    struct error err;
    const bool exists = store_open(&entry, id, &err) == 0;

    if (!exists && err.code != ERROR_NOT_FOUND)
        return;
    const char *reason = update_record(id, generation, exists ? &entry : NULL);
    if (!reason || store_lock_saved(&entry, -1, &err) <= 0)
        return;
    if (store_discard(&entry, reason, NULL, &err) < 0)
        log_failure("audit_failed", &err);
    update_record(id, generation, NULL);
}

/* Maps the id of each idle record that needs a look to its generation. */
static json_object *list_due(bool all)
{
    HOLD(&session_table.lock);
    json_object *due = json_new_object();

    EACH_SESSION_RECORD (each) {
        if (each->stage == SESSION_IDLE &&
            (all || (each->claimed && (calendar_now() >= each->expires || !each->may_be_saved ||
                                       session_table.ending_all))))
            json_set_int(due, each->id, (int64_t)each->generation);
    }
    return due;
}

static void sweep(bool all)
{
    SCOPED_JSON json_object *due = list_due(all);

    json_object_object_foreach (due, id, generation) {
        sweep_one(id, (uint64_t)json_object_get_int64(generation));
    }
}

/* `orphans` gets the id of an entry whose key has gone, and that no other server will end. */
static void learn(void *orphans, const struct sandbox_entry *entry)
{
    SCOPED_TENANT struct tenant *tenant = session_table_learn(entry);

    if (orphans && !tenant && session_has_lost_its_key(entry) &&
        !session_is_claimed_elsewhere(entry->id))
        json_append_text(orphans, entry->id);
}

static void scan(void)
{
    SCOPED_JSON json_object *orphans = json_new_array();
    struct error err;

    if (store_each_except(session_table_has, learn, orphans, NULL, &err) < 0)
        log_failure("scan_failed", &err);
    for (size_t i = 0; i < json_length(orphans); i++) {
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

        if (store_open(&entry, json_text(json_object_array_get_idx(orphans, i)), &err) == 0 &&
            client_kill(&entry, "revoked", NULL, &err) < 0)
            log_failure("kill_failed", &err);
    }
}

/* Whether another server has exited and left its sessions. It loses all its claims at once, so one
 * record is tried: to try thousands each second would cost too much. */
static bool has_other_server_gone(void)
{
    HOLD(&session_table.lock);

    EACH_SESSION_RECORD (each) {
        if (!each->claimed)
            return !session_table.stopped && !session_is_claimed_elsewhere(each->id);
    }
    return false;
}

static _Noreturn void *sweeper_main(void *unused)
{
    (void)unused;
    for (int64_t scan_at = 0;;) {
        const bool scans = clock_now() >= scan_at || has_other_server_gone();

        if (scans) {
            scan();
            scan_at = clock_now() + SCAN_INTERVAL;
        }
        sweep(scans);
        HOLD(&session_table.lock);
        pthread_cond_wait(&sweep_wanted, &session_table.lock);
    }
}

/* A session whose server died as it started is about to open, or to end. Wait to see which, or a
 * retry with its idempotency key would start a second one. */
static void learn_once_settled(void *deadline, const struct sandbox_entry *found)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    struct error err;

    if (found->state == SANDBOX_STARTING && found->key_id &&
        !session_is_claimed_elsewhere(found->id) && store_open(&entry, found->id, &err) == 0) {
        while (entry.state == SANDBOX_STARTING && clock_now() < *(const int64_t *)deadline &&
               store_refresh(&entry, &err) == 0)
            poll(NULL, 0, SETTLE_INTERVAL_MS);
        found = &entry;
    }
    learn(NULL, found);
}

int sessions_begin(const struct key_sources *keys, const char *listen, struct error *err)
{
    int64_t deadline = clock_now() + SETTLE_TIMEOUT;

    if (session_table_open(keys, listen, err) < 0 || parking_begin(err) < 0 ||
        store_each(learn_once_settled, &deadline, NULL, err) < 0)
        return -1;
    sweep(true);
    return thread_start(sweeper_main, NULL, err);
}

void sessions_tick(void)
{
    /* By key id: whether it may have sessions, and saved ones. Each key is looked up once. */
    SCOPED_JSON json_object *may_run = json_new_object();
    SCOPED_JSON json_object *may_save = json_new_object();
    HOLD(&session_table.lock);

    EACH_SESSION_RECORD (each) {
        if (!json_get(may_run, each->key_id, json_type_boolean)) {
            SCOPED_TENANT struct tenant *tenant = tenants_find(each->key_id);
            json_set_flag(may_run, each->key_id, tenant && tenant->policy->sessions_max > 0);
            json_set_flag(may_save, each->key_id, tenant != NULL);
        }
        each->may_be_saved = json_get_flag(each->went_idle ? may_run : may_save, each->key_id);
        if (!json_get_flag(may_run, each->key_id))
            session_thread_cancel(each, "revoked");
    }
    pthread_cond_signal(&sweep_wanted);
}
