/* One sandbox's folder. store_list.c deals with them all. */
#include "vmm/sandbox/store.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"
#include "vmm/base/room.h"
#include "vmm/engine/snapshot.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/image_stamp.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/publish.h"
#include "vmm/sandbox/result.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/usage_file.h"

#define LOCK_POLL_INTERVAL (5 * MILLISECOND)

static const char *const state_names[] = {"starting", "running", "paused", "snapshot"};

const char *sandbox_state_name(enum sandbox_state state)
{
    return state_names[state];
}

static int fail_not_found(const char *id, struct error *err)
{
    return fail(err, ERROR_NOT_FOUND, "the sandbox '%.80s' was not found", id);
}

void store_close(struct sandbox_entry *entry)
{
    fd_close(&entry->folder);
    fd_close(&entry->lock);
    json_release(&entry->spec);
    json_release(&entry->status);
    *entry = SANDBOX_ENTRY_NONE;
}

struct sockaddr_un store_control_address(int folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};

    snprintf(address.sun_path, sizeof(address.sun_path), "%s/" STORE_CONTROL, fd_path(folder).text);
    return address;
}

int store_set_state(int folder, json_object *status, enum sandbox_state state, int64_t expires,
                    struct error *err)
{
    json_set_text(status, "state", state_names[state]);
    json_set_int(status, "expires", expires);
    return store_write(folder, STORE_STATE, status, err);
}

static bool is_saved(const struct sandbox_entry *entry)
{
    return entry->state == SANDBOX_PAUSED || entry->state == SANDBOX_SNAPSHOT;
}

static bool has_supervisor(const struct sandbox_entry *entry)
{
    SCOPED_FD int lock = openat(entry->folder, STORE_LOCK, O_RDWR | O_CLOEXEC);

    return lock >= 0 && lock_is_held(lock, LOCK_OF_SUPERVISOR);
}

int64_t store_idle_time_left(const struct sandbox_entry *entry)
{
    return MAX(spec_number(spec_part(entry->status, "idle"), "until") - calendar_now(), 0);
}

/* A sandbox that was paused to its disk alone is booted again only on request. */
static void read_pause(struct sandbox_entry *entry)
{
    const bool is_paused = entry->state == SANDBOX_PAUSED;
    const bool was_frozen = is_paused && json_get_flag(entry->status, "frozen");

    entry->disk_only = json_get_flag(entry->status, "disk_only");
    entry->is_frozen = was_frozen && has_supervisor(entry);
    entry->is_idle = is_paused && store_idle_time_left(entry) > 0;
    entry->wakes =
        entry->is_idle || (is_paused && (was_frozen || !entry->disk_only) &&
                           json_get_flag(spec_part(entry->spec, "settings"), "auto_resume"));
}

static void read_members(struct sandbox_entry *entry)
{
    const char *state = json_get_text(entry->status, "state");

    entry->id = json_get_text(entry->spec, "id");
    entry->name = json_get_text(entry->spec, "name");
    entry->key_id = json_get_text(entry->spec, "key_id");
    entry->is_session = json_get_flag(entry->spec, "session");
    entry->created = spec_number(entry->spec, "created");
    entry->started = entry->status ? spec_number(entry->status, "started") : entry->created;
    entry->expires = spec_span(entry->status, "expires");
    entry->state = entry->is_session ? SANDBOX_STARTING : SANDBOX_RUNNING;
    for (size_t i = 0; state && i < ARRAY_LEN(state_names); i++) {
        if (!strcmp(state, state_names[i]))
            entry->state = (enum sandbox_state)i;
    }
    if (entry->damaged && !entry->status)
        entry->state = json_get_flag(entry->spec, "snapshot") ? SANDBOX_SNAPSHOT : SANDBOX_PAUSED;
    read_pause(entry);
}

struct documents {
    json_object *status;
    json_object *spec;
};

static void documents_free(struct documents *documents)
{
    json_release(&documents->status);
    json_release(&documents->spec);
}

/* Leaves out one that is missing or damaged. The state is read first, because a folder that is
 * being removed loses its spec first: a state that is then missing is not taken for a crash. */
static int read_documents(int folder, struct documents *documents, struct error *err)
{
    documents_free(documents);
    if (!(documents->status = store_read(folder, STORE_STATE, err)) && !store_is_lost(err))
        return -1;
    return (documents->spec = store_read(folder, STORE_SPEC, err)) || store_is_lost(err) ? 0 : -1;
}

/* A folder that holds a saved VM always has both documents, unless it is hidden. */
static bool looks_damaged(int folder, const struct documents *documents)
{
    return (!documents->status || !documents->spec) && !store_has(folder, STORE_HIDDEN) &&
           store_has(folder, STORE_SNAPSHOT);
}

/* With no spare, this is only enough to list the folder and to remove it. */
static json_object *recover_spec(int folder)
{
    struct error ignored;
    json_object *spec = store_read(folder, STORE_SPARE_SPEC, &ignored);
    char path[PATH_MAX] = "";

    if (spec || readlink(fd_path(folder).text, path, sizeof(path) - 1) < 0)
        return spec;
    spec = json_new_object();
    json_set_int(spec, "version", SPEC_VERSION);
    json_set_text(spec, "id", pathname_last(path));
    json_set_text(spec, "image", "");
    json_set_flag(spec, "session", true);
    return spec;
}

/* Without its note, no server can tell that a folder is its key's. */
static bool has_lost_note(const struct sandbox_entry *entry)
{
    struct error why;

    if (!entry->key_id || !is_saved(entry) || json_get_flag(entry->spec, "for_fork"))
        return false;
    SCOPED_JSON json_object *note = store_read_note(entry->folder, &why);
    return !note && store_is_lost(&why);
}

/* Only a server needs the note, so its loss bars neither a start nor an expiry. */
static bool has_damaged_spec_or_state(const struct sandbox_entry *entry)
{
    return entry->damaged && strcmp(entry->damaged, STORE_NOTE) != 0;
}

/* A failure leaves the entry as it was. */
static int load(struct sandbox_entry *entry, struct error *err)
{
    SCOPED(documents_free) struct documents found = {0};
    const char *damaged = NULL;
    int64_t version;

    /* The second read rules out a snapshot that became visible during the first. */
    if (read_documents(entry->folder, &found, err) < 0 ||
        (looks_damaged(entry->folder, &found) && read_documents(entry->folder, &found, err) < 0))
        return -1;
    if (looks_damaged(entry->folder, &found))
        damaged = found.spec ? STORE_STATE : STORE_SPEC;
    if (!found.spec && (!damaged || !(found.spec = recover_spec(entry->folder))))
        return fail(err, ERROR_NOT_FOUND, "it has no spec");
    if (!json_get_int(found.spec, "version", 1, SPEC_VERSION, &version) ||
        !json_get_text(found.spec, "id"))
        return fail(err, ERROR_NOT_SUPPORTED, "its spec is from a later release of mayfly");
    json_release(&entry->status);
    entry->status = TAKE(found.status);
    entry->damaged = damaged;
    /* Callers hold strings of the spec, so keep it unless a resume has rewritten it. */
    if (!json_object_equal(entry->spec, found.spec)) {
        json_release(&entry->spec);
        entry->spec = TAKE(found.spec);
    }
    read_members(entry);
    if (!damaged && has_lost_note(entry))
        entry->damaged = STORE_NOTE;
    return 0;
}

static int create(struct sandbox_entry *entry, const char *spec_name, json_object *spec,
                  json_object *note, struct error *err)
{
    const char *id = json_get_text(spec, "id");

    *entry = SANDBOX_ENTRY_NONE;
    if (!store_is_id(id))
        return fail(err, ERROR_BAD_REQUEST, "a sandbox's id is malformed");
    /* This keeps readers from taking the folder for debris. They hold it only for a moment. */
    SCOPED_FD int all = paths_open_state(STORE_FOLDER, err);
    if (all < 0)
        return -1;
    if (TEMP_FAILURE_RETRY(flock(all, LOCK_SH)) < 0)
        return fail_errno(err, "cannot lock the state folder's sandboxes");
    while (mkdirat(all, id, 0700) < 0) {
        if (!reserve_release(RESERVE_FOR_RECORDS))
            return fail_state_write(err, "cannot make the sandbox's folder");
    }
    entry->spec = json_copy(spec);
    read_members(entry);
    entry->folder = openat(all, id, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    entry->lock = openat(entry->folder, STORE_LOCK, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (entry->lock < 0 || lock_try(entry->lock, LOCK_OF_FOLDER) < 0)
        room_set_error(err, "cannot lock the sandbox's folder");
    else if ((!note || store_write(entry->folder, STORE_NOTE, note, err) == 0) &&
             store_write(entry->folder, spec_name, spec, err) == 0)
        return 0;
    store_remove(entry);
    return -1;
}

int store_create(struct sandbox_entry *entry, json_object *spec, json_object *note,
                 struct error *err)
{
    return create(entry, STORE_SPEC, spec, note, err);
}

int store_create_hidden(struct sandbox_entry *entry, json_object *spec, json_object *note,
                        struct error *err)
{
    return create(entry, STORE_HIDDEN, spec, note, err);
}

void store_remove(struct sandbox_entry *entry)
{
    if (entry->folder >= 0)
        store_delete_folder(entry->folder, entry->id);
    store_close(entry);
}

static int record_discard(const struct sandbox_entry *entry, const char *reason, json_object *by,
                          struct error *err)
{
    SCOPED_AUDIT struct audit log = AUDIT_NONE;

    if (spec_open_log(entry->spec, &log, err) < 0)
        return -1;
    json_object *details = json_new_object();
    if (!spec_part(entry->spec, "context"))
        json_set_text(details, "id", entry->id);
    json_set_text(details, "reason", reason);
    if (by)
        json_set(details, "by", json_copy(by));
    return spec_record(entry->spec, &log, "discard", details, err);
}

/* The folder goes even if the log fails, since it holds a tenant's memory and files. */
int store_discard(struct sandbox_entry *entry, const char *reason, json_object *by,
                  struct error *err)
{
    const bool is_recorded = reason && !json_get_flag(entry->spec, "for_fork");
    const int status = is_recorded ? record_discard(entry, reason, by, err) : 0;
    struct error unsynced;

    /* A power cut must not bring back what its owner has removed. */
    store_hide(entry->folder);
    if (is_recorded)
        (void)!store_sync(entry->folder, ".", &unsynced);
    store_delete_folder(entry->folder, entry->id);
    fd_close(&entry->lock);
    return status;
}

/* The records are written together, so that a failure leaves none to be repeated. */
static int record_crash(const struct sandbox_entry *entry, struct error *err)
{
    json_object *context = spec_part(entry->spec, "context");
    SCOPED_AUDIT struct audit log = AUDIT_NONE;
    SCOPED_JSON json_object *close = json_new_object();
    SCOPED_JSON json_object *totals = usage_file_totals(entry->folder);
    struct sandbox_result result = {.status = STATUS_ERROR, .totals = totals};

    json_set_text(close, "reason", "crashed");
    error_set(&result.error, ERROR_HOST_ERROR,
              "the sandbox crashed: a process that it needs was killed, or the host stopped");
    SCOPED_JSON json_object *summary = sandbox_result_summary(&result);
    if (spec_open_log(entry->spec, &log, err) < 0 ||
        (entry->is_session && audit_add(&log, "close", context, close, err) < 0) ||
        audit_add(&log, "result", context, summary, err) < 0)
        return -1;
    return spec_record(entry->spec, &log, "teardown", NULL, err);
}

/* Whether the log's folder or its key has gone, so that nothing can ever be recorded. */
static bool has_lost_log(const struct sandbox_entry *entry)
{
    json_object *audit = spec_part(entry->spec, "audit");
    SCOPED_FREE char *path = text_copy(json_get_text(audit, "path"));
    const char *key = json_get_text(audit, "key_file");

    return (access(dirname(path), F_OK) < 0 && errno == ENOENT) ||
           (key && access(key, F_OK) < 0 && errno == ENOENT);
}

/* The folder stays until the crash is on record. */
static int clear_crash(struct sandbox_entry *entry, struct error *err)
{
    const int recorded = record_crash(entry, err);

    if (recorded == 0 || has_lost_log(entry))
        store_delete_folder(entry->folder, entry->id);
    if (recorded < 0)
        error_prefix(err, "that is not in the audit log yet");
    else
        error_set(err, ERROR_NONE, "the audit log now says so");
    error_prefix(err, "the sandbox %s%s%s%s crashed", entry->id, entry->name ? " (" : "",
                 entry->name ? entry->name : "", entry->name ? ")" : "");
    err->code = ERROR_NOT_FOUND;
    entry->crashed = true;
    return -1;
}

/* What is damaged is kept for its owner to recover, but a fork's snapshot is only a copy. */
static bool has_expired(const struct sandbox_entry *entry)
{
    if (has_damaged_spec_or_state(entry))
        return json_get_flag(entry->spec, "for_fork");
    return calendar_now() >= entry->expires;
}

/* Returns the lock if it was free, with the entry read again under it. */
static int try_lock(struct sandbox_entry *entry)
{
    /* A backup may have left out the empty file. */
    const int creates = is_saved(entry) && store_has(entry->folder, STORE_SNAPSHOT) ? O_CREAT : 0;
    SCOPED_FD int lock = openat(entry->folder, STORE_LOCK, O_RDWR | creates | O_CLOEXEC, 0600);
    struct error ignored;

    return lock >= 0 && lock_try(lock, LOCK_OF_FOLDER) == 0 && load(entry, &ignored) == 0
               ? fd_take(&lock)
               : -1;
}

int store_refresh(struct sandbox_entry *entry, struct error *err)
{
    if (load(entry, err) < 0)
        return err->code == ERROR_NOT_FOUND ? fail_not_found(entry->id ? entry->id : "", err) : -1;
    SCOPED_FD int lock = !is_saved(entry) || has_expired(entry) ? try_lock(entry) : -1;
    if (lock < 0)
        return 0;
    if (!is_saved(entry))
        return clear_crash(entry, err);
    if (!has_expired(entry))
        return 0;
    (void)!store_discard(entry, "expired", NULL, err);
    return fail_not_found(entry->id, err);
}

bool store_is_id(const char *id)
{
    return id && *id && strlen(id) < SANDBOX_ID_SIZE &&
           !id[strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789-")];
}

int store_open_folder(const char *id, struct error *err)
{
    char state[PATH_MAX];
    char path[PATH_MAX + sizeof(STORE_FOLDER) + SANDBOX_ID_SIZE + 1];

    if (!store_is_id(id))
        return fail_not_found(id ? id : "", err);
    if (paths_state(state, err) < 0)
        return -1;
    snprintf(path, sizeof(path), "%s/" STORE_FOLDER "/%s", state, id);
    const int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return errno == ENOENT ? fail_not_found(id, err) : fail_errno(err, "cannot open %s", path);
    return folder;
}

int store_open(struct sandbox_entry *entry, const char *id, struct error *err)
{
    *entry = SANDBOX_ENTRY_NONE;
    entry->folder = store_open_folder(id, err);
    if (entry->folder < 0)
        return -1;
    if (store_refresh(entry, err) == 0)
        return 0;
    return err->code == ERROR_NOT_FOUND && !entry->crashed ? fail_not_found(id, err) : -1;
}

bool store_try_lock_saved(struct sandbox_entry *entry)
{
    if (entry->lock < 0 && is_saved(entry))
        entry->lock = try_lock(entry);
    if (!is_saved(entry))
        fd_close(&entry->lock);
    return entry->lock >= 0;
}

int store_lock_saved(struct sandbox_entry *entry, int cancel, struct error *err)
{
    while (store_refresh(entry, err) == 0) {
        if (!is_saved(entry) || entry->is_frozen)
            return 0;
        if (store_try_lock_saved(entry))
            return 1;
        if (fd_wait(cancel, POLLIN, clock_now() + LOCK_POLL_INTERVAL) == 0)
            return fail_interrupted(err);
    }
    return -1;
}

json_object *store_note(const struct sandbox_entry *entry, struct error *err)
{
    json_object *note = store_read_note(entry->folder, err);

    return note || err->code != ERROR_NOT_FOUND ? note : json_new_object();
}

/* A grant that cannot be read must not give way to the earlier one, which may be wider. */
static int apply_changed_grant(int folder, json_object *spec, struct error *err)
{
    SCOPED_JSON json_object *grant = store_read(folder, STORE_GRANT, err);

    if (!grant)
        return err->code == ERROR_NOT_FOUND
                   ? 0
                   : fail_within(err, "set its hosts again with `mayfly allow`");
    json_set(spec_part(spec, "settings"), "changed",
             json_copy(json_get(grant, "allow", json_type_array)) ?: json_new_array());
    return 0;
}

int store_open_origin(const struct sandbox_entry *entry, bool disk_only, struct origin_vm *origin,
                      struct error *err)
{
    *origin = ORIGIN_VM_NONE;
    if (!spec_part(entry->spec, "settings") || (has_damaged_spec_or_state(entry) && !disk_only))
        return fail(err, ERROR_BAD_SNAPSHOT, "the %s of %s is damaged or missing%s",
                    entry->damaged ? entry->damaged : STORE_SPEC, entry->id,
                    spec_part(entry->spec, "settings")
                        ? ": start from its disk alone, with --disk-only"
                        : ", and so is its spare");
    origin->baseline = openat(entry->folder, STORE_BASELINE, O_RDONLY | O_CLOEXEC);
    origin->disk_only = disk_only || entry->disk_only;
    origin->spec = json_copy(entry->spec);
    if (apply_changed_grant(entry->folder, origin->spec, err) < 0)
        return -1;
    origin->file = openat(entry->folder, STORE_SNAPSHOT, O_RDONLY | O_CLOEXEC);
    if (origin->file < 0)
        return errno == ENOENT
                   ? fail(err, ERROR_BAD_SNAPSHOT, "the snapshot file of %s is missing", entry->id)
                   : fail_errno(err, "cannot open the snapshot");
    origin->base = openat(entry->folder, STORE_BASE, O_RDONLY | O_CLOEXEC);
    if (origin->base < 0 && errno != ENOENT)
        return fail_errno(err, "cannot open the snapshot");
    /* A start from the disk overlooks damage to the rest, which only the caller may choose. */
    if (entry->disk_only && !disk_only &&
        snapshot_check(&(struct vm_snapshot){origin->file, origin->base, false}, err) < 0)
        return -1;
    if (pinned_image_open(entry, &origin->image, err) < 0)
        return -1;
    return disk_only ? 0 : image_stamp_check(entry->spec, &origin->image, err);
}

/* How one that is paused, or a snapshot, is kept. */
static json_object *describe_saved(const struct sandbox_entry *entry)
{
    json_object *saved = json_new_object();

    json_set_flag(saved, "memory", !entry->disk_only || entry->is_frozen);
    json_set_flag(saved, "frozen", entry->is_frozen);
    json_set_flag(saved, "wakes", entry->wakes);
    json_set_int(saved, "size",
                 (int64_t)store_saved_size(entry->folder, entry->spec, STORE_SNAPSHOT));
    json_set_text(saved, "damaged", entry->damaged);
    return saved;
}

json_object *store_describe(const struct sandbox_entry *entry)
{
    json_object *about = json_new_object();

    json_set_text(about, "id", entry->id);
    json_set_text(about, "name", entry->name);
    json_set_text(about, "state", state_names[entry->state]);
    json_set_path(about, "image", json_get_text(entry->spec, "image"), "");
    json_set_text(about, "key", json_get_text(entry->spec, "key"));
    json_set_text(about, "task", json_get_text(entry->spec, "task"));
    if (entry->state != SANDBOX_SNAPSHOT && json_get(entry->spec, "publish", json_type_array))
        json_set(about, "ports", spec_describe_published(entry->spec));
    json_set_text(about, "created", calendar_format(entry->created).text);
    json_set_text(about, "expires",
                  entry->expires == NO_DEADLINE ? NULL : calendar_format(entry->expires).text);
    json_set_text(about, "kind", entry->is_session ? "session" : "run");
    json_set(about, "saved", is_saved(entry) ? describe_saved(entry) : NULL);
    return about;
}
