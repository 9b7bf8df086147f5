/*
 * Follows what each key's sandboxes really use. A thread reads their usage files
 * (vmm/sandbox/usage_file.h), and acts on them: it updates the metrics, tells capacity.h how much
 * promised memory is idle, and ends sandboxes under pressure (pressure.h).
 *
 * A sandbox with no usage file, whether it is still starting or has an older supervisor, counts at
 * its full size. Any thread may call these, but not while it holds the lock of capacity.c.
 */
#pragma once

#include "vmm/server/tenant.h"

/* Call once, before the rest. */
MUST_CHECK int usage_open(struct error *err);
/* Starts the thread. Call it once the sessions of an earlier server have been adopted. */
MUST_CHECK int usage_start(struct error *err);

/* For a sandbox that has been granted its memory, and is about to start. */
void usage_begin(json_object *spec);
/* For a session that another server followed. It counts on from where that one stopped. */
void usage_adopt(json_object *spec);
/* Counts the rest of a sandbox's `totals`, which are borrowed, and NULL if it reported none. Call
 * it before capacity_leave(). An id that is not being followed is ignored. */
void usage_end(const char *id, json_object *totals);

/*
 * Call before a key starts a sandbox. Fails with ERROR_QUOTA_EXCEEDED if it is over its share of
 * the state folder's disk, counting a share for one more key. Snapshots are never ended to make
 * room, so this is what keeps room for keys that hold nothing yet.
 */
MUST_CHECK int usage_check_disk(const struct tenant *tenant, struct error *err);
/* The same before a sandbox is saved. Returns the snapshot's likely size, which counts as held
 * until it is passed to usage_end_save(). */
MUST_CHECK int64_t usage_begin_save(const struct tenant *tenant, const char *id, struct error *err);
void usage_end_save(const struct tenant *tenant, int64_t size);
