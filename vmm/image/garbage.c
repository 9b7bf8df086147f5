#include "vmm/image/garbage.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/image/hold.h"
#include "vmm/image/limits.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/image/store_folder.h"

#define HEX_LENGTH (2 * (size_t)SHA256_SIZE)

void image_usage_add(json_object *sizes, json_object *record)
{
    SCOPED_JSON json_object *layers = image_record_layers(record);
    const char *root = json_get_text(record, "digest");
    uint64_t rest = image_record_size(record);

    for (size_t i = 0; i < json_length(layers); i++) {
        json_object *layer = json_object_array_get_idx(layers, i);
        const char *digest = json_get_text(layer, "digest");

        if (digest)
            json_set_int(sizes, digest, (int64_t)image_record_size(layer));
        rest -= MIN(rest, image_record_size(layer));
    }
    if (root && json_length(layers) > 1)
        json_set_int(sizes, root, (int64_t)rest);
}

static bool belongs_to(json_object *record, const char *owner)
{
    const char *own = json_get_text(record, "owner");

    return own && strcmp(own, owner) == 0;
}

static uint64_t record_charge(json_object *record)
{
    size_t size;

    json_format(record, false, &size);
    return MAX(size, IMAGE_RECORD_CHARGE_MIN);
}

/* Adds the files of the owner's records in a folder, and adds those records to `usage`. */
static int add_own(json_object *sizes, const char *folder, const struct usage_query *query,
                   struct image_usage *usage, struct error *err)
{
    SCOPED_RECORD_READER struct record_reader reader;

    if (record_reader_open(&reader, folder, err) < 0)
        return -1;
    while (record_reader_next(&reader)) {
        if (!belongs_to(reader.record, query->owner) ||
            (query->file && strcmp(reader.file, query->file) == 0))
            continue;
        image_usage_add(sizes, reader.record);
        usage->records += record_charge(reader.record);
    }
    return 0;
}

/* Adds the files of all the records in a folder. With `is_strict`, a damaged one is an error. */
static int add_all(json_object *sizes, const char *folder, bool is_strict, struct error *err)
{
    SCOPED_RECORD_READER struct record_reader reader;

    if (record_reader_open(&reader, folder, err) < 0)
        return -1;
    while (record_reader_next(&reader)) {
        const char *damage = json_get_text(reader.record, "error");

        if (damage && is_strict)
            return fail(err, ERROR_BAD_IMAGE,
                        "cannot tell which layers the image '%s' uses (%s): remove it first",
                        json_get_text(reader.record, "name"), damage);
        image_usage_add(sizes, reader.record);
    }
    return 0;
}

/* If `default` cannot be opened, this is empty. */
static void find_default_digest(char digest[DIGEST_TEXT_SIZE])
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error ignored;

    snprintf(digest, DIGEST_TEXT_SIZE, "%s",
             image_open(&image, IMAGE_DEFAULT, &ignored) == 0 ? image.digest : "");
}

int image_usage_of(const struct usage_query *query, struct image_usage *usage, struct error *err)
{
    SCOPED_JSON json_object *own = json_new_object();
    SCOPED_JSON json_object *public = json_new_object();
    char shipped[DIGEST_TEXT_SIZE];

    *usage = (struct image_usage){.records = query->record ? record_charge(query->record) : 0};
    if (add_all(public, STORE_NAMES, false, err) < 0 ||
        add_own(own, STORE_PRIVATE, query, usage, err) < 0 ||
        (!query->skips_cache && add_own(own, STORE_CACHE, query, usage, err) < 0))
        return -1;
    image_usage_add(own, query->record);
    find_default_digest(shipped);
    json_object_object_foreach (own, digest, size) {
        if (!json_object_object_get(public, digest) && strcmp(digest, shipped) != 0)
            usage->layers += json_object_get_uint64(size);
    }
    return 0;
}

size_t image_garbage_drop_cache(const char *owner)
{
    struct error ignored;
    SCOPED_RECORD_READER struct record_reader reader;
    size_t count = 0;

    if (record_reader_open(&reader, STORE_CACHE, &ignored) < 0)
        return 0;
    while (record_reader_next(&reader)) {
        if (!owner || belongs_to(reader.record, owner))
            count += unlinkat(dirfd(reader.listing), reader.file, 0) == 0;
    }
    return count;
}

static void free_templates(const char *hex)
{
    struct error ignored;
    SCOPED_LISTING DIR *templates = image_folder_list("templates", &ignored);

    for (const char *file; (file = image_listing_next(templates, "-"));) {
        if (strncmp(file, hex, HEX_LENGTH) == 0)
            unlinkat(dirfd(templates), file, 0);
    }
}

int image_garbage_collect(uint64_t *freed, struct error *err)
{
    SCOPED_JSON json_object *used = json_new_object();
    char shipped[DIGEST_TEXT_SIZE];
    char digest[DIGEST_TEXT_SIZE];
    struct stat info;

    if (add_all(used, STORE_NAMES, true, err) < 0 || add_all(used, STORE_PRIVATE, true, err) < 0 ||
        add_all(used, STORE_CACHE, false, err) < 0)
        return -1;
    image_hold_list(used);
    find_default_digest(shipped);
    SCOPED_LISTING DIR *blobs = image_folder_list(STORE_BLOBS, err);
    for (const char *file; (file = image_listing_next(blobs, LAYER_SUFFIX));) {
        snprintf(digest, sizeof(digest), DIGEST_PREFIX "%.64s", file);
        if (json_object_object_get(used, digest) || fstatat(dirfd(blobs), file, &info, 0) < 0)
            continue;
        /* The store has a copy of `default` while images are built on it. */
        if (strcmp(digest, shipped) != 0)
            free_templates(file);
        /* A sandbox or a snapshot that needs the file has its own link to it. */
        if (unlinkat(dirfd(blobs), file, 0) == 0 && info.st_nlink == 1)
            *freed += (uint64_t)info.st_size;
    }
    return 0;
}
