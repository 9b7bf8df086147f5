/*
 * Gives each sandbox a cgroup, below the one that was delegated to the server:
 *
 *   server/                 the processes that were in the delegated cgroup itself
 *   sandboxes/KEY_ID/ID/    a supervisor and all that it starts
 *   sandboxes/pool/PID/     the same, for a pooled VM
 *
 * Siblings have equal weights, so the kernel shares CPU time and I/O first between the server and
 * the sandboxes, then between keys. The server keeps no list of these cgroups: it removes whichever
 * are empty, and so also those of a crash. With no delegated cgroup, nothing here touches any.
 */
#pragma once

#include "vmm/sandbox/launch.h"

/* Call while the process has one thread and no child. `setting` is as for cgroup_root_find().
 * `disk_rate` limits each sandbox's bytes a second, each way, unless it is 0. */
MUST_CHECK int cgroups_begin(const char *setting, uint64_t disk_rate, struct error *err);
/* The delegated cgroup; NULL if there is none. */
const char *cgroups_folder(void);
/* Call with the process that spawns supervisors, before the server gives up its capabilities. */
MUST_CHECK int cgroups_place_spawner(pid_t spawner, struct error *err);
/* Adds "cgroup" to a line of the log, and if that is null, "no_cgroup" with the reason. */
void cgroups_describe(json_object *details);
/* Starts the thread that moves pooled VMs to their keys, and removes empty cgroups. */
MUST_CHECK int cgroups_start(struct error *err);
void cgroups_remove_empty(void);

/* supervisor_spawn(), for a VM of the pool. `vm` is a value of spec_vm(). */
MUST_CHECK int cgroups_spawn_pooled(struct supervisor_handle *supervisor, json_object *vm,
                                    struct error *err);
/*
 * For a sandbox that is about to start. If it has no supervisor, one is spawned in its cgroup.
 * One from the pool is moved there a moment later, since a move can take longer than a short run.
 */
MUST_CHECK int cgroups_assign(struct supervisor_handle *supervisor, json_object *spec,
                              struct error *err);
