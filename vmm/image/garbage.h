/* Which of the store's files are in use, and freeing the others. */
#pragma once

#include "vmm/base/json.h"

/* Adds the files that a record names to `sizes`, an object from digests to sizes. */
void image_usage_add(json_object *sizes, json_object *record);

/* What counts against an owner's quota: see private.h. If `file` is set, `record` stands in for
 * what the folder of records has under that name. */
struct usage_query {
    const char *owner;
    bool skips_cache;
    const char *file;
    json_object *record;
};
struct image_usage {
    uint64_t layers;
    uint64_t records; /* see IMAGE_OWNER_RECORDS_MAX */
};
MUST_CHECK int image_usage_of(const struct usage_query *query, struct image_usage *usage,
                              struct error *err);

/* The caller of these two holds the store's lock. */

/* Empties the build cache of `owner`, or everyone's if it is NULL. Returns how many steps it had.
 */
size_t image_garbage_drop_cache(const char *owner);

/* Frees the blobs that no record names, with their templates, and adds their sizes to *freed. That
 * includes any that a killed import left. It fails, and frees none, while an image's record cannot
 * be read. */
int image_garbage_collect(uint64_t *freed, struct error *err);
