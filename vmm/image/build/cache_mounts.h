/*
 * RUN --mount=type=cache. Each cache is one of its owner's volumes, so it has a volume's grant,
 * quota and lock, and the host never reads it.
 *
 * A cache is shared only by builds of the same image name or the same context folder. Otherwise any
 * Dockerfile could plant files in the pip cache of every later build.
 */
#pragma once

#include "vmm/policy/volume_rules.h"
#include "vmm/sandbox/request.h"

struct cache_scope {
    const struct sandbox_request *caller; /* its `volume_owner` has the volumes */
    const char *image;                    /* the name that is being built */
    int folder;                           /* the context, or -1 */
};

struct cache_volume {
    char name[VOLUME_NAME_MAX + 1];
};

/* The volume of a mount from flags_read(), which need not exist yet. */
MUST_CHECK int cache_mount_find(const struct cache_scope *scope, json_object *mount,
                                struct cache_volume *volume, struct error *err);
/* Makes it if it is missing. Fails if the policy does not grant it, or the quota is used up. */
MUST_CHECK int cache_mount_create(const struct cache_scope *scope, const char *name,
                                  struct error *err);

/* Removes the caches that belong to no key and are not in use, and adds their sizes to *freed. */
MUST_CHECK int build_cache_mounts_prune(uint64_t *freed, struct error *err);
