/*
 * Turns a saved VM into something that lasts: a paused sandbox, or a snapshot with a folder of its
 * own. This applies the owner's quota, sets the expiry, and syncs every file before the rename
 * that makes it count. It goes by the sandbox's spec, and needs no policy.
 */
#pragma once

#include "vmm/sandbox/store.h"

#define SNAPSHOT_NAME_MAX 128
/* A key's snapshot that has a name has this as "snapshot_name" in its note's "index": the key's id,
 * and the name. */
#define SNAPSHOT_NAME_FORMAT "%s/%s"

enum keep_purpose {
    KEEP_PAUSE,
    KEEP_AT_EXPIRY, /* these two are outside the quota, since there is no client to refuse */
    KEEP_IDLE,
    KEEP_SNAPSHOT,
    KEEP_FOR_FORK, /* outside the quota too: its client opens it, and removes it at once */
};

/* Everything is borrowed. */
struct keeping {
    json_object *spec; /* of the sandbox that was saved */
    enum keep_purpose purpose;
    uint64_t size; /* as far as it is known */
    bool disk_only;
    bool frozen;       /* its supervisor stays */
    json_object *idle; /* {until, lifetime_end, cpu_time}: what it has left, in calendar times */

    const char *id; /* these three are a snapshot's. The last two may be NULL. */
    const char *name;
    const char *replaces; /* as in saved.h */
};

/* Fails if the spec does not grant this, the name is not valid or is taken, or the quota is used
 * up. The calls below check again, so this only saves wasted work. */
MUST_CHECK int keep_check(const struct keeping *keeping, struct error *err);

/* Makes the sandbox in `folder` paused. Its VM is in STORE_UNFINISHED, which is synced. */
MUST_CHECK int keep_as_paused(struct keeping *keeping, int folder, struct error *err);

/* keep_begin() makes a snapshot's folder, locked and hidden, and links into it the files that
 * travel with the sandbox in `source` (or -1). The caller adds STORE_SNAPSHOT and what that rests
 * on. keep_finish() then makes it visible. After any failure, call store_remove(). */
MUST_CHECK int keep_begin(const struct keeping *keeping, int source, struct sandbox_entry *entry,
                          struct error *err);
MUST_CHECK int keep_finish(struct keeping *keeping, struct sandbox_entry *entry, struct error *err);

/* The details of a "snapshot" event. `failure` is NULL if it was kept. */
json_object *keep_describe(const struct keeping *keeping, const struct error *failure);
