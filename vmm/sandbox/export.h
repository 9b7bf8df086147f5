/* Moves snapshots between hosts, as the files of archive.h. */
#pragma once

#include "vmm/sandbox/store.h"

/*
 * Writes a snapshot to the file `path`, which is replaced once it is whole, or if that is NULL to
 * standard output. The snapshot's policy must allow that, as it would a copy out. With `disk_only`,
 * the memory, the variables and the log are left out.
 *
 * Returns an array of the names of the variables whose values are in the file.
 */
MUST_CHECK json_object *snapshot_export(struct sandbox_entry *snapshot, const char *path,
                                        bool disk_only, struct error *err);

/*
 * Stores the file `path`, or if that is NULL standard input, as a new snapshot. It is admitted as a
 * sandbox of its image and size would be. `request` gives the policy, the engine, the labels and
 * the audit log.
 */
MUST_CHECK int snapshot_import(const struct sandbox_request *request, const char *name,
                               const char *path, char id[SANDBOX_ID_SIZE], struct error *err);
