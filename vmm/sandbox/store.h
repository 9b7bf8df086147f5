/*
 * Sandboxes in the state folder. Each is a folder, sandboxes/ID:
 *
 *   spec.json   what it is allowed (spec.h). The supervisor cannot change it.
 *   state.json  {state, started, expires, vm}, once a session is open. Replaced by rename. One that
 *               is saved also has {disk_only, frozen, idle}: see keep.h.
 *   note.json   whatever its front end keeps with it, if anything
 *   grant.json  its hosts, if they have been changed (allow.h)
 *   lock        locked for as long as a process answers for the sandbox
 *   control     the supervisor's socket
 *   usage       what it uses, for metrics and limits (usage_file.h)
 *   image, HEX.sqfs  its image and any layers of that (pinned_image.h)
 *   snapshot, base   for one that is paused: the VM, and any template that it rests on
 *
 * A named snapshot is such a folder too. There is no index and no daemon, so readers tidy up: one
 * that finds a free lock on a sandbox that should be running records the crash in the audit log and
 * removes the folder. It does the same with a snapshot that has expired, but not if its spec or
 * state is damaged. Each JSON file has a checksum. docs/snapshot-format.md describes a saved
 * folder, which later releases must still read.
 */
#pragma once

#include <sys/un.h>

#include "vmm/base/json.h"
#include "vmm/egress/grant.h"
#include "vmm/sandbox/request.h"

enum sandbox_state {
    SANDBOX_STARTING, /* a session that is not open yet */
    SANDBOX_RUNNING,
    SANDBOX_PAUSED,
    SANDBOX_SNAPSHOT,
};
const char *sandbox_state_name(enum sandbox_state state);

/* One folder, as it was when read. The strings are borrowed from `spec`. */
struct sandbox_entry {
    int folder;
    int lock; /* -1 unless this process holds the lock */
    json_object *spec;
    json_object *status; /* state.json; NULL if there is none */

    const char *id;
    const char *name;   /* these two may be NULL */
    const char *key_id; /* of the API key that owns it */
    bool is_session;
    bool crashed; /* set by the read that found and recorded that, and failed */
    enum sandbox_state state;
    /* The rest of the state of one that is saved. */
    bool disk_only;
    bool is_frozen;      /* it is paused in place, and its supervisor still answers */
    bool is_idle;        /* it paused by itself, and counts as open until its own expiry */
    bool wakes;          /* any use of it resumes it */
    const char *damaged; /* the name of a file that is damaged or missing, or NULL */
    int64_t created;     /* calendar times */
    int64_t started;
    int64_t expires; /* NO_DEADLINE for never */
};
#define SANDBOX_ENTRY_NONE ((struct sandbox_entry){.folder = -1, .lock = -1})

void store_close(struct sandbox_entry *entry);
#define SCOPED_ENTRY SCOPED(store_close)

/* By its exact id, which may be any text from a client. Fails with ERROR_NOT_FOUND. */
MUST_CHECK int store_open(struct sandbox_entry *entry, const char *id, struct error *err);
/* The same, but only opens the folder, and returns its descriptor. */
MUST_CHECK int store_open_folder(const char *id, struct error *err);
/* By id, name or unique prefix of an id, as a person gives it. Snapshots are not found. */
MUST_CHECK int store_find(struct sandbox_entry *entry, const char *word, struct error *err);
/* The same for a snapshot. Those of API keys are found only by id, so that a tenant cannot choose
 * what a name means to the operator. */
MUST_CHECK int store_find_snapshot(struct sandbox_entry *entry, const char *word,
                                   struct error *err);
/* Reads the folder again. Fails with ERROR_NOT_FOUND if the sandbox has gone. */
MUST_CHECK int store_refresh(struct sandbox_entry *entry, struct error *err);

/* Visits every entry, in no order, and never waits for a supervisor. `problems`, if not NULL, is an
 * array that gets a message for each crash that was found, and each folder that cannot be read. */
typedef void store_visitor(void *context, const struct sandbox_entry *entry);
MUST_CHECK int store_each(store_visitor *visit, void *context, json_object *problems,
                          struct error *err);
/* The same, but does not read the folders whose ids `skips` (or NULL) returns true for. */
MUST_CHECK int store_each_except(bool (*skips)(const char *id), store_visitor *visit, void *context,
                                 json_object *problems, struct error *err);

/* {id, name, state, image, key, task, created, expires, kind, saved}, as `mayfly ps` shows it. */
json_object *store_describe(const struct sandbox_entry *entry);
/* How long an idle sandbox has until it would have expired. */
int64_t store_idle_time_left(const struct sandbox_entry *entry);
/* The request's `note`, or an empty object. */
MUST_CHECK json_object *store_note(const struct sandbox_entry *entry, struct error *err);

/* Takes the lock of one that is paused, or of a snapshot, so as to resume or remove it. Waits while
 * another process pauses or resumes it, unless `cancel` (or -1) becomes readable. Returns 1, or 0
 * with no lock if it is running or frozen by then. The entry is read again. */
MUST_CHECK int store_lock_saved(struct sandbox_entry *entry, int cancel, struct error *err);
/* The same without waiting or reading first. Returns whether it took the lock. */
bool store_try_lock_saved(struct sandbox_entry *entry);
/* Removes an entry that is locked. With a `reason`, first records a "discard" event. `by`
 * (borrowed, or NULL) says who asked. */
MUST_CHECK int store_discard(struct sandbox_entry *entry, const char *reason, json_object *by,
                             struct error *err);

/* Opens a paused sandbox or a snapshot to start from. The origin outlives the entry's removal, and
 * any number of requests may use it in turn or at once: see sandbox_request_start_from(). */
MUST_CHECK int store_open_origin(const struct sandbox_entry *entry, bool disk_only,
                                 struct origin_vm *origin, struct error *err);

/* What one key (or NULL for no key) has in the store. */
struct store_usage {
    uint64_t sessions; /* starting, running, frozen or idle */
    uint64_t saved;    /* paused sandboxes and named snapshots */
    uint64_t saved_size;
    uint64_t for_forks; /* snapshots that their clients have yet to open and remove */
};
MUST_CHECK int store_measure(const char *key_id, struct store_usage *usage, struct error *err);
/* Adds one entry to `usage`. */
void store_add_usage(const struct sandbox_entry *entry, struct store_usage *usage);
/* What a saved folder counts as, with its VM in the file `snapshot`. Shared files are left out. */
uint64_t store_saved_size(int folder, json_object *spec, const char *snapshot);

/* The rest is for vmm/sandbox and vmm/supervisor. */

#define STORE_FOLDER "sandboxes"
#define STORE_SPEC "spec.json"
#define STORE_HIDDEN "spec.hidden" /* in its place, while a folder is being filled or removed */
#define STORE_SPARE_SPEC "spec.spare"
#define STORE_GRANT GRANT_FILE
#define STORE_BASELINE "baseline"
#define STORE_STATE "state.json"
#define STORE_NOTE "note.json"
#define STORE_SPARE_NOTE "note.spare"
#define STORE_LOCK "lock"
#define STORE_CONTROL "control"
#define STORE_USAGE "usage"
#define STORE_IMAGE "image"
#define STORE_SNAPSHOT "snapshot"
#define STORE_UNFINISHED "snapshot.partial"
#define STORE_BASE "base"

/* The bytes of STORE_LOCK. The second is locked too once a supervisor has been given the first. */
enum {
    LOCK_OF_FOLDER,
    LOCK_OF_SUPERVISOR,
    LOCK_OF_GRANT, /* held while the grant is changed */
};

bool store_is_id(const char *id);
/* Takes the lock under which one key's entries are counted and added. Closing the descriptor
 * releases it. */
MUST_CHECK int store_lock_key(const char *key_id, struct error *err);
/* Makes a locked entry. `spec` and `note` (or NULL) are borrowed. */
MUST_CHECK int store_create(struct sandbox_entry *entry, json_object *spec, json_object *note,
                            struct error *err);
/* The same, with its spec in STORE_HIDDEN. */
MUST_CHECK int store_create_hidden(struct sandbox_entry *entry, json_object *spec,
                                   json_object *note, struct error *err);
/* Fails with ERROR_CONFLICT if the key has a sandbox (or else a snapshot) of that name. */
MUST_CHECK int store_check_name(const char *key_id, const char *name, bool of_snapshot,
                                struct error *err);
/* For a new snapshot: checks its `name`, which may be NULL, and measures what the key has. The
 * snapshot `replaced`, if that is not NULL, is left out of both. */
MUST_CHECK int store_check_snapshot(const char *key_id, const char *name, const char *replaced,
                                    struct store_usage *usage, struct error *err);
/* Replaces one of a folder's JSON files. */
MUST_CHECK int store_write(int folder, const char *name, json_object *value, struct error *err);
/* The same, but a power cut leaves the old file or the new one. */
MUST_CHECK int store_write_synced(int folder, const char *name, json_object *value,
                                  struct error *err);
/* These two do nothing if there is no such file. */
MUST_CHECK int store_sync(int folder, const char *name, struct error *err);
MUST_CHECK int store_link(int from, int to, const char *name, struct error *err);
/* False only if the file is known to be missing. */
bool store_has(int folder, const char *name);
/* Fails with ERROR_NOT_FOUND if the file is missing, and ERROR_BAD_SNAPSHOT if it is damaged. */
MUST_CHECK json_object *store_read(int folder, const char *name, struct error *err);
/* Whether store_read() failed in one of those two ways. */
bool store_is_lost(const struct error *err);
/* store_read() of the note, or else of its spare. */
MUST_CHECK json_object *store_read_note(int folder, struct error *err);
/* The address of a folder's control socket, which fits however long the state folder's path is. */
struct sockaddr_un store_control_address(int folder);
/* Says that a session runs, or is saved, until the calendar time `expires`. `status` is the rest of
 * state.json, and gains those members. */
MUST_CHECK int store_set_state(int folder, json_object *status, enum sandbox_state state,
                               int64_t expires, struct error *err);
/* Hides an entry from readers at once. store_remove() must follow. */
void store_hide(int folder);
/* Removes the folder, and closes the entry. */
void store_remove(struct sandbox_entry *entry);
void store_delete_folder(int folder, const char *id);
