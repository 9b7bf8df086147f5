#include "vmm/sandbox/keep.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/spec.h"

/* For a client that is killed before it has removed its snapshot. */
#define FORK_SNAPSHOT_LIFETIME (120 * SECOND)
#define FORK_SNAPSHOTS_MAX 32

static int check_quota(const struct keeping *keeping, struct store_usage usage, struct error *err)
{
    json_object *limits = spec_part(keeping->spec, "snapshots");
    const uint64_t max = (uint64_t)spec_number(limits, "max");
    const uint64_t max_size = (uint64_t)spec_number(limits, "max_size");

    if (keeping->purpose == KEEP_FOR_FORK)
        return usage.for_forks < FORK_SNAPSHOTS_MAX
                   ? 0
                   : fail(err, ERROR_OVERLOADED, "too many forks are starting: try again shortly");
    if (usage.saved >= max)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the policy's sessions.snapshots.max of %" PRIu64 " are kept already", max);
    if (usage.saved_size + keeping->size > max_size)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "this would take more than the policy's sessions.snapshots.max_size of %s",
                    units_format_size(max_size).text);
    return 0;
}

/* An idle sandbox counts against sessions.max. A front end bounds those that pause at expiry. */
int keep_check(const struct keeping *keeping, struct error *err)
{
    json_object *limits = spec_part(keeping->spec, "snapshots");
    const char *name = keeping->name;
    /* With no policy there is only the rule of room.h. */
    const bool has_quota = spec_number(limits, "max") || keeping->purpose == KEEP_FOR_FORK;
    struct store_usage usage = {0};

    if ((keeping->purpose == KEEP_IDLE && spec_number(keeping->spec, "idle")) ||
        (keeping->purpose == KEEP_AT_EXPIRY && json_get_flag(limits, "at_expiry")))
        return 0;
    if (control_error_read(spec_part(limits, "refused"), err))
        return -1;
    if (name && (!*name || strlen(name) > SNAPSHOT_NAME_MAX))
        return fail(err, ERROR_BAD_REQUEST, "a snapshot's name must have 1 to %d bytes",
                    SNAPSHOT_NAME_MAX);
    if ((name || has_quota) && store_check_snapshot(json_get_text(keeping->spec, "key_id"), name,
                                                    keeping->replaces, &usage, err) < 0)
        return -1;
    return has_quota ? check_quota(keeping, usage, err) : 0;
}

/* An idle sandbox ends when it would have, had it run on, unless it was to pause then. */
static int64_t expiry_of(const struct keeping *keeping)
{
    json_object *limits = spec_part(keeping->spec, "snapshots");
    const int64_t lifetime = spec_span(limits, "lifetime");
    const bool is_idle = keeping->purpose == KEEP_IDLE;
    const int64_t from = is_idle ? spec_span(keeping->idle, "until") : calendar_now();

    if (keeping->purpose == KEEP_FOR_FORK)
        return from + FORK_SNAPSHOT_LIFETIME;
    if (is_idle && !json_get_flag(limits, "at_expiry"))
        return from;
    return lifetime > NO_DEADLINE - from ? NO_DEADLINE : from + lifetime;
}

/* Writes both copies from one that is sound. With neither, the VM is still worth keeping. */
static int seal_note(int folder, struct error *err)
{
    SCOPED_JSON json_object *note = store_read_note(folder, err);

    if (!note)
        return store_is_lost(err) ? 0 : -1;
    if (store_write_synced(folder, STORE_SPARE_NOTE, note, err) < 0)
        return -1;
    return store_write_synced(folder, STORE_NOTE, note, err);
}

/* Syncs all that the folder keeps, and then replaces its state. `status` is the rest of that. */
static int seal(const struct keeping *keeping, json_object *spec, int folder, json_object *status,
                struct error *err)
{
    static const char *const names[] = {STORE_SPEC,     STORE_HIDDEN, STORE_GRANT, STORE_BASELINE,
                                        STORE_SNAPSHOT, STORE_BASE,   "."};
    const bool is_snapshot = keeping->purpose >= KEEP_SNAPSHOT;

    if (store_write_synced(folder, STORE_SPARE_SPEC, spec, err) < 0 || seal_note(folder, err) < 0 ||
        pinned_image_sync(folder, err) < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        if (store_sync(folder, names[i], err) < 0)
            return -1;
    }
    json_set_text(status, "state",
                  sandbox_state_name(is_snapshot ? SANDBOX_SNAPSHOT : SANDBOX_PAUSED));
    json_set_int(status, "expires", expiry_of(keeping));
    json_set_flag(status, "disk_only", keeping->disk_only);
    json_set_flag(status, "frozen", keeping->frozen);
    json_set(status, "idle", keeping->purpose == KEEP_IDLE ? json_copy(keeping->idle) : NULL);
    if (store_write_synced(folder, STORE_STATE, status, err) < 0)
        return -1;
    return store_sync(folder, ".", err) < 0 ? -1 : store_sync(folder, "..", err);
}

/* Returns the key's lock, under which the check stays true. */
static int lock_and_check(const struct keeping *keeping, struct error *err)
{
    SCOPED_FD int lock = store_lock_key(json_get_text(keeping->spec, "key_id"), err);

    return lock < 0 || keep_check(keeping, err) < 0 ? -1 : fd_take(&lock);
}

int keep_as_paused(struct keeping *keeping, int folder, struct error *err)
{
    SCOPED_JSON json_object *status = store_read(folder, STORE_STATE, err);

    keeping->size = store_saved_size(folder, keeping->spec, STORE_UNFINISHED);
    SCOPED_FD int lock = status ? lock_and_check(keeping, err) : -1;
    if (lock < 0)
        return -1;
    if (renameat(folder, STORE_UNFINISHED, folder, STORE_SNAPSHOT) < 0)
        return fail_state_write(err, "cannot store the snapshot");
    if (seal(keeping, keeping->spec, folder, status, err) == 0)
        return 0;
    unlinkat(folder, STORE_SNAPSHOT, 0);
    return -1;
}

/* A key's snapshot has its sandbox's note, by which a server knows the owner, but not its tokens.
 * See vmm/server/sandboxes.h. It comes from the folder, which the supervisor cannot write. */
static json_object *copy_note(const struct keeping *keeping, int source, struct error *err)
{
    json_object *note = store_read_note(source, err);

    if (!note)
        return NULL;
    json_set_int(note, "serial", calendar_now() / 1000);
    json_set(note, "index", json_new_object());
    if (keeping->name) {
        SCOPED_FREE char *full_name = text_format(
            SNAPSHOT_NAME_FORMAT, json_get_text(keeping->spec, "key_id"), keeping->name);
        json_set_text(spec_part(note, "index"), "snapshot_name", full_name);
    }
    return note;
}

int keep_begin(const struct keeping *keeping, int source, struct sandbox_entry *entry,
               struct error *err)
{
    SCOPED_JSON json_object *spec = json_copy(keeping->spec);
    const bool has_note =
        source >= 0 && json_get_text(spec, "key_id") && keeping->purpose != KEEP_FOR_FORK;
    SCOPED_JSON json_object *note = has_note ? copy_note(keeping, source, err) : NULL;

    if (has_note && !note)
        return -1;
    json_set_text(spec, "source", source < 0 ? NULL : json_get_text(keeping->spec, "id"));
    json_set_text(spec, "id", keeping->id);
    json_set_text(spec_part(spec, "context"), "id", keeping->id);
    json_set_text(spec, "name", keeping->name);
    json_set_int(spec, "created", calendar_now());
    json_set_flag(spec, "snapshot", true);
    json_set_flag(spec, "for_fork", keeping->purpose == KEEP_FOR_FORK);
    if (store_create_hidden(entry, spec, note, err) < 0)
        return -1;
    if (source >= 0 && (pinned_image_share(source, entry->folder, err) < 0 ||
                        store_link(source, entry->folder, STORE_GRANT, err) < 0 ||
                        store_link(source, entry->folder, STORE_BASELINE, err) < 0))
        return -1;
    return 0;
}

int keep_finish(struct keeping *keeping, struct sandbox_entry *entry, struct error *err)
{
    SCOPED_JSON json_object *status = json_new_object();

    keeping->size = store_saved_size(entry->folder, entry->spec, STORE_SNAPSHOT);
    json_set_int(status, "started", entry->created);
    if (keeping->purpose == KEEP_FOR_FORK) {
        json_set_flag(status, "disk_only", keeping->disk_only);
        /* After a power cut, only the spec says that the folder may be removed. */
        if (store_sync(entry->folder, STORE_HIDDEN, err) < 0 ||
            store_set_state(entry->folder, status, SANDBOX_SNAPSHOT, expiry_of(keeping), err) < 0)
            return -1;
    } else if (seal(keeping, entry->spec, entry->folder, status, err) < 0) {
        return -1;
    }
    SCOPED_FD int lock = lock_and_check(keeping, err);
    if (lock < 0)
        return -1;
    if (renameat(entry->folder, STORE_HIDDEN, entry->folder, STORE_SPEC) < 0)
        return fail_state_write(err, "cannot store the snapshot");
    return keeping->purpose == KEEP_FOR_FORK ? 0 : store_sync(entry->folder, ".", err);
}

json_object *keep_describe(const struct keeping *keeping, const struct error *failure)
{
    json_object *details = json_new_object();

    json_set_text(details, "purpose", keeping->purpose == KEEP_FOR_FORK ? "fork" : "snapshot");
    json_set_text(details, "name", keeping->purpose == KEEP_FOR_FORK ? NULL : keeping->id);
    json_set_flag(details, "disk_only", keeping->disk_only);
    if (!failure)
        json_set_int(details, "size", (int64_t)keeping->size);
    json_set_text(details, "error", failure ? error_code_name(failure->code) : NULL);
    return details;
}
