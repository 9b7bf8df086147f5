/* How much of the state folder's file system the keys may hold. */
#pragma once

#include "vmm/base/json.h"

/* `spare` is what may still be written, as vmm/base/room.h has it, and `charged` what all keys
 * hold. Together they are what there is to share. */

/* Whether scratch disks must stop growing. This comes just before room.h would refuse a write to a
 * sandbox that is within its key's share. */
bool host_disk_is_short(uint64_t spare, uint64_t charged);
/* How much they may still grow by then. */
uint64_t host_disk_slack(uint64_t spare, uint64_t charged);

/* These map each key's id to the bytes that it holds: in paused sandboxes and snapshots, even
 * unfinished ones, and in stored runs. Each takes that folder of the state folder. */
#define RUNS_FOLDER "runs"
json_object *host_disk_measure_saved(int store);
json_object *host_disk_measure_runs(int runs);

/* The same for E2B templates. Each key's folder has a file of {key_id, size}. */
#define TEMPLATES_FOLDER "e2b"
#define TEMPLATES_USAGE_FILE "usage"
json_object *host_disk_measure_templates(int templates);
