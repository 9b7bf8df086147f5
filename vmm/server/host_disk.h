/* How much of the state folder's file system the keys may hold. */
#pragma once

#include "vmm/base/json.h"

/* `spare` is what may still be written, as vmm/base/room.h has it, and `charged` what all keys
 * hold. Together they are what there is to share. */

/* Whether sandboxes must stop growing. This comes well before room.h refuses a write to a sandbox
 * that is within its key's share. */
bool host_disk_is_short(uint64_t spare, uint64_t charged);
/* Whether a key that holds `held` may start or save another sandbox. Snapshots are never ended to
 * make room, so this is what keeps room for keys that hold nothing yet. */
bool host_disk_allows(uint64_t spare, uint64_t charged, size_t holders, uint64_t held);

/* These map each key's id to the bytes that it holds: in paused sandboxes and snapshots, even
 * unfinished ones, and in stored runs. Each takes that folder of the state folder. */
#define RUNS_FOLDER "runs"
json_object *host_disk_measure_saved(int store);
json_object *host_disk_measure_runs(int runs);
