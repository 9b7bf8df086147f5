/* What requests do to sessions: start, resume, pause, copy and kill them. */
#include "vmm/server/sessions.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/node.h"
#include "vmm/server/session_table.h"

#define CLIENT_CHECK_INTERVAL (100 * MILLISECOND)
/* Longer than a session's thread waits for a supervisor to exit. */
#define RELEASE_TIMEOUT (70 * SECOND)
#define ANY_GENERATION UINT64_MAX

static void new_id(char id[SANDBOX_ID_SIZE])
{
    random_hex(id, 2 * SANDBOX_ID_BYTES);
    node_tag(id);
}

/* Only an idle record can be a saved one, so the folders of the others are not read. */
static struct store_usage measure_saved(const struct tenant *tenant)
{
    SCOPED_JSON json_object *ids = session_table_ids(SESSION_IDLE, tenant->id);
    struct store_usage usage = {0};
    struct error ignored;

    for (size_t i = 0; i < json_length(ids); i++) {
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

        if (store_open(&entry, json_text(json_object_array_get_idx(ids, i)), &ignored) == 0)
            store_add_usage(&entry, &usage);
    }
    return usage;
}

/* A supervisor keeps a session that pauses at its expiry even beyond the quota, since it would be
 * lost otherwise. So the excess is bounded here, before there is anything to lose. */
static int check_room_to_pause(const struct session_start *start, struct error *err)
{
    const struct policy *policy = start->tenant->policy;

    /* With no grant at all, admission gives the denial and records it. */
    if (!start->request.session.pauses || start->request.session.resumes || !policy->snapshots.max)
        return 0;
    const struct store_usage usage = measure_saved(start->tenant);
    if (usage.saved < policy->snapshots.max + policy->sessions_max &&
        usage.saved_size / 2 < policy->snapshots.max_size)
        return 0;
    return fail(err, ERROR_QUOTA_EXCEEDED,
                "there is no room to pause another sandbox: this key's %" PRIu64
                " paused ones and snapshots take %s, which is beyond the policy's "
                "sessions.snapshots. Kill or delete some of them",
                usage.saved, units_format_size(usage.saved_size).text);
}

/* Only hashes are stored. The fingerprint covers variables, so it is salted with the key. */
static void index_idempotency_key(const struct session_start *start, json_object *index)
{
    const char *key = start->idempotency_key;
    SCOPED_FREE char *salted = text_format("%s%s", start->fingerprint.hex, key);

    json_set_text(index, "idempotency_key", sha256_of(key, strlen(key)).hex);
    json_set_text(index, "fingerprint", sha256_of(salted, strlen(salted)).hex);
}

static bool have_same(json_object *index, json_object *other, const char *key)
{
    const char *first = json_get_text(index, key);
    const char *second = json_get_text(other, key);

    return first && second && !strcmp(first, second);
}

/* Counts the key's sessions. Returns the one that this attempt repeats, if any. */
static const struct session_record *find_earlier(struct session_start *start, json_object *index)
{
    start->request.session.others = 0;
    EACH_SESSION_RECORD (each) {
        if (strcmp(each->key_id, start->tenant->id) != 0)
            continue;
        if ((each->stage != SESSION_IDLE && !strcmp(each->id, start->id)) ||
            (start->idempotency_key && have_same(each->index, index, "idempotency_key")))
            return each;
        start->request.session.others +=
            each->stage != SESSION_IDLE || (each->went_idle && strcmp(each->id, start->id) != 0);
    }
    return NULL;
}

/* A record that is idle may be out of date, so if one has the name, the store decides. */
static int check_name(struct session_start *start, struct error *err)
{
    struct session_request *session = &start->request.session;

    if (!session->name || session->resumes)
        return 0;
    session->name_is_free = !session_table_find(session->name);
    EACH_SESSION_RECORD (each) {
        if (!each->name || strcmp(each->name, session->name) != 0 ||
            strcmp(each->key_id, start->tenant->id) != 0)
            continue;
        if (each->stage != SESSION_IDLE)
            return fail(err, ERROR_CONFLICT, "there is a sandbox named '%s' already", each->name);
        session->name_is_free = false;
    }
    return 0;
}

/* Waits under the table's lock. Fails if the client has left. */
static int wait_for_change(int gone, struct error *err)
{
    condition_wait(&session_table.changed, &session_table.lock,
                   clock_now() + CLIENT_CHECK_INTERVAL);
    if (gone >= 0 && fd_wait(gone, POLLIN, clock_now()) == 0)
        return fail(err, ERROR_CLIENT_GONE, "the client left before its sandbox had started");
    return 0;
}

/* A retry waits for the first attempt, and takes its place if that fails. A resume waits for the
 * thread that followed the session until its pause. */
static int launch(struct session_start *start, json_object *index, int gone, struct error *err)
{
    HOLD(&session_table.lock);
    const bool resumes = start->request.session.resumes;

    for (const struct session_record *earlier; (earlier = find_earlier(start, index));) {
        if (resumes && earlier->end_reason)
            return fail_no_sandbox(start->id, err);
        if (!resumes && !have_same(earlier->index, index, "fingerprint"))
            return fail(err, ERROR_CONFLICT,
                        "this Idempotency-Key was used for a different request");
        if (!resumes && earlier->stage != SESSION_STARTING) {
            memcpy(start->id, earlier->id, sizeof(start->id));
            start->done = true;
            return 0;
        }
        if (wait_for_change(gone, err) < 0)
            return -1;
    }
    if (session_table.stopped)
        return fail(err, ERROR_DRAINING, "the server is shutting down");
    if (check_name(start, err) < 0)
        return -1;
    struct session_record *record = session_table_find(start->id);
    if (!record)
        record = session_table_add(start->id, start->tenant->id, start->request.session.name,
                                   start->request.session.note);
    record->resumes = resumes;
    return session_thread_start(record, start->tenant, start, NULL, err);
}

void sessions_launch(struct session_start *start, int gone)
{
    const struct session_request *session = &start->request.session;
    struct error err;

    if (session->resumes)
        snprintf(start->id, sizeof(start->id), "%s", session->resumes->id);
    else
        new_id(start->id);
    if (!spec_part(session->note, "index"))
        json_set(session->note, "index", json_new_object());
    json_object *index = spec_part(session->note, "index");
    if (start->idempotency_key)
        index_idempotency_key(start, index);
    if (check_room_to_pause(start, &err) < 0 || launch(start, index, gone, &err) < 0) {
        start->failure = err;
        start->done = true;
    }
}

static int await_outcome(const struct session_start *start, int gone, struct error *err)
{
    HOLD(&session_table.lock);
    bool abandoned = false;

    while (!start->done) {
        if (wait_for_change(abandoned || start->idempotency_key ? -1 : gone, err) == 0)
            continue;
        struct session_record *record = session_table_find(start->id);
        if (record)
            session_thread_cancel(record, "abandoned");
        abandoned = true;
    }
    if (!abandoned)
        *err = start->failure;
    return err->code ? -1 : 0;
}

int sessions_await(struct session_start *start, int gone, struct session *session,
                   struct error *err)
{
    const int status = await_outcome(start, gone, err);

    if (status == 0 && sessions_open(session, start->id, err) == 0)
        return 0;
    session->denials = TAKE(start->denials);
    if (err->code == (status == 0 ? ERROR_NOT_FOUND : ERROR_SESSION_ENDED))
        return fail(err, ERROR_CONFLICT, "the sandbox ended as soon as it had started");
    return -1;
}

static uint64_t generation_of(const char *id)
{
    HOLD(&session_table.lock);
    const struct session_record *record = session_table_find(id);

    return record ? record->generation : 0;
}

/* Waits until the session's thread has released its reservation, so that a client's next request is
 * never refused because of a session that it has just ended. */
static void await_release(const char *id, uint64_t generation)
{
    const int64_t deadline = clock_now() + RELEASE_TIMEOUT;
    HOLD(&session_table.lock);

    for (const struct session_record *record;
         (record = session_table_find(id)) && record->stage != SESSION_IDLE &&
         (generation == ANY_GENERATION || generation == record->generation) &&
         clock_now() < deadline;)
        condition_wait(&session_table.changed, &session_table.lock, deadline);
}

int sessions_kill(struct session *session, const char *reason, json_object *by, struct error *err)
{
    if (client_kill(&session->entry, reason, by, err) < 0)
        return -1;
    await_release(session->entry.id, ANY_GENERATION);
    HOLD(&session_table.lock);
    struct session_record *record = session_table_find(session->entry.id);
    if (record && record->stage == SESSION_IDLE)
        session_table_remove(record);
    return 0;
}

int sessions_pause(struct session *session, bool disk_only, struct error *err)
{
    const uint64_t generation = generation_of(session->entry.id);
    const struct saved_order order = {disk_only, .cancel = -1};
    const int paused = saved_pause(&session->entry, &order, err);

    if (paused >= 0 && !session->entry.is_frozen)
        await_release(session->entry.id, generation);
    return paused;
}

int sessions_snapshot(struct session *session, const char *name, const char *replaces,
                      bool disk_only, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const struct saved_order order = {disk_only, .cancel = -1, .replaces = replaces};
    SCOPED_SESSION struct session snapshot = SESSION_NONE;

    saved_new_id(&session->entry, id);
    session_claim(id);
    if (saved_snapshot(&session->entry, &order, id, name, err) < 0 ||
        sessions_open(&snapshot, id, err) < 0) {
        session_unclaim(id);
        return -1;
    }
    HOLD(&session_table.lock);
    struct session_record *record = session_table_find(id);
    if (record) {
        record->claimed = true;
        record->expires = snapshot.entry.expires;
    }
    return 0;
}
