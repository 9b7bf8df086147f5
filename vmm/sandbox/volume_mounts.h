/* The volumes of one sandbox, on their way from its request to its spec. The spec's "volumes" is
 * [{name, path, read_only, owner, id, size}], in the order of the guest's partitions. */
#pragma once

#include "vmm/sandbox/request.h"

struct sandbox;

/* For admission. Sets the sandbox's `volumes` to those that it inherits and those that it asks for,
 * so that the policy can decide. That is done even if one turns out not to exist. */
MUST_CHECK int volume_mounts_gather(struct sandbox *sandbox, struct error *err);
/* For a run whose work is done: ends it, and waits until its volumes hold all that it wrote. */
MUST_CHECK int volume_mounts_finish(struct sandbox *sandbox, struct error *err);

/* Fails with ERROR_CONFLICT unless the sandbox of `spec` can safely be forked, or else be kept as a
 * snapshot. A copy of its disk alone always can, and leaves out the volumes that it cannot have. */
MUST_CHECK int volume_mounts_check_copy(json_object *spec, bool for_fork, bool disk_only,
                                        struct error *err);
/* Whether a sandbox has any volume that is not read-only. */
bool volume_mounts_are_written(json_object *spec);
/* The sizes of a sandbox's volumes together. `spec` may be NULL. */
uint64_t volume_mounts_size(json_object *spec);
/* How long its guest gets to write back its caches, when it ends; 0 with no volume. */
int64_t volume_mounts_sync_timeout(json_object *spec);
