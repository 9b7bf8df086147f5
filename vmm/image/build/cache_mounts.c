#include "vmm/image/build/cache_mounts.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/image/reference.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/volume_actions.h"

/* A name is the prefix, and three hashes: of the mount, of the image's name, and of the folder. */
#define PREFIX "build-cache-"
#define HASH_DIGITS 16

enum name_part {
    PART_MOUNT,
    PART_IMAGE,
    PART_FOLDER,
    PART_COUNT
};

static bool is_cache(const char *name)
{
    return !strncmp(name, PREFIX, strlen(PREFIX)) &&
           strlen(name) == strlen(PREFIX) + PART_COUNT * (HASH_DIGITS + 1) - 1;
}

static bool share(const char *first, const char *second, enum name_part part)
{
    const size_t at = strlen(PREFIX) + (size_t)part * (HASH_DIGITS + 1);

    return !strncmp(first + at, second + at, HASH_DIGITS);
}

static struct sha256_digest hash_of(const char *text)
{
    return sha256_of(text, strlen(text));
}

/* Tags are left out, so that each version of an image finds the cache of the last. */
static int name_new_volume(const struct cache_scope *scope, json_object *mount,
                           struct cache_volume *volume, struct error *err)
{
    struct image_reference reference;
    char folder[PATH_MAX];

    if (image_reference_parse(&reference, scope->image, err) < 0)
        return -1;
    SCOPED_FREE char *image = text_format("%s/%s", reference.registry, reference.repository);
    SCOPED_FREE char *identity =
        text_format("%" PRId64 " %" PRId64 " %" PRId64 " %s", spec_number(mount, "uid"),
                    spec_number(mount, "gid"), spec_number(mount, "mode"),
                    json_get_text(mount, "id") ?: json_get_text(mount, "target"));
    const bool has_folder = scope->folder >= 0 && realpath(fd_path(scope->folder).text, folder);
    snprintf(volume->name, sizeof(volume->name), PREFIX "%.*s-%.*s-%.*s", HASH_DIGITS,
             hash_of(identity).hex, HASH_DIGITS, hash_of(image).hex, HASH_DIGITS,
             hash_of(has_folder ? folder : image).hex);
    return 0;
}

int cache_mount_find(const struct cache_scope *scope, json_object *mount,
                     struct cache_volume *volume, struct error *err)
{
    SCOPED_JSON json_object *list = volume_list(scope->caller->volume_owner, false, false, err);
    const char *best = NULL;

    if (!list || name_new_volume(scope, mount, volume, err) < 0)
        return -1;
    for (size_t i = 0; i < json_length(list); i++) {
        const char *name = json_get_text(json_object_array_get_idx(list, i), "name");

        if (is_cache(name) && share(name, volume->name, PART_MOUNT) &&
            (share(name, volume->name, PART_IMAGE) ||
             (!best && share(name, volume->name, PART_FOLDER))))
            best = name;
    }
    if (best)
        snprintf(volume->name, sizeof(volume->name), "%s", best);
    return 0;
}

int cache_mount_create(const struct cache_scope *scope, const char *name, struct error *err)
{
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    char id[SANDBOX_ID_SIZE];

    if (volume_decide(scope->caller->policy, name, true, err) < 0)
        return -1;
    if (volume_open(&volume, scope->caller->volume_owner, name, err) == 0)
        return 0;
    random_hex(id, 2 * SANDBOX_ID_BYTES);
    return volume_create(scope->caller, id, name, 0, err) < 0 && err->code != ERROR_EXISTS ? -1 : 0;
}

int build_cache_mounts_prune(uint64_t *freed, struct error *err)
{
    const struct sandbox_request caller = SANDBOX_REQUEST_INIT;
    SCOPED_JSON json_object *list = volume_list(NULL, false, false, err);

    for (size_t i = 0; i < json_length(list); i++) {
        json_object *volume = json_object_array_get_idx(list, i);

        if (!is_cache(json_get_text(volume, "name")))
            continue;
        if (volume_remove(&caller, json_get_text(volume, "name"), err) == 0)
            *freed += (uint64_t)spec_number(volume, "used");
        else if (err->code != ERROR_CONFLICT && err->code != ERROR_NOT_FOUND)
            return -1;
    }
    return list ? 0 : -1;
}
