#include "vmm/image/garbage.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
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

/* Adds the files of the owner's records in a folder, or with no owner those of all records. */
static int add_folder(json_object *sizes, const char *folder, const struct usage_query *query,
                      struct error *err)
{
    SCOPED_JSON json_object *records = image_folder_records(folder, err);

    if (!records)
        return -1;
    json_object_object_foreach (records, file, record) {
        if (!query->owner ||
            (belongs_to(record, query->owner) && !(query->file && strcmp(file, query->file) == 0)))
            image_usage_add(sizes, record);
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

int image_usage_of(const struct usage_query *query, uint64_t *bytes, struct error *err)
{
    SCOPED_JSON json_object *own = json_new_object();
    SCOPED_JSON json_object *public = json_new_object();
    char shipped[DIGEST_TEXT_SIZE];

    if (add_folder(public, STORE_NAMES, &(struct usage_query){0}, err) < 0 ||
        add_folder(own, STORE_PRIVATE, query, err) < 0 ||
        (!query->skips_cache && add_folder(own, STORE_CACHE, query, err) < 0))
        return -1;
    image_usage_add(own, query->record);
    find_default_digest(shipped);
    *bytes = 0;
    json_object_object_foreach (own, digest, size) {
        if (!json_object_object_get(public, digest) && strcmp(digest, shipped) != 0)
            *bytes += json_object_get_uint64(size);
    }
    return 0;
}

size_t image_garbage_drop_cache(const char *owner)
{
    struct error ignored;
    SCOPED_JSON json_object *records = image_folder_records(STORE_CACHE, &ignored);
    SCOPED_FD int cache = image_folder_open(STORE_CACHE, "", &ignored);
    size_t count = 0;

    if (!records)
        return 0;
    json_object_object_foreach (records, file, record) {
        if (!owner || belongs_to(record, owner))
            count += unlinkat(cache, file, 0) == 0;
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

static int add_images(json_object *used, const char *folder, struct error *err)
{
    SCOPED_JSON json_object *records = image_folder_records(folder, err);

    if (!records)
        return -1;
    json_object_object_foreach (records, file, record) {
        (void)file;
        if (json_get_text(record, "error"))
            return fail(err, ERROR_BAD_IMAGE,
                        "cannot tell which layers the image '%s' uses (%s): remove it first",
                        json_get_text(record, "name"), json_get_text(record, "error"));
        image_usage_add(used, record);
    }
    return 0;
}

int image_garbage_collect(uint64_t *freed, struct error *err)
{
    SCOPED_JSON json_object *used = json_new_object();
    char shipped[DIGEST_TEXT_SIZE];
    char digest[DIGEST_TEXT_SIZE];
    struct stat info;

    if (add_images(used, STORE_NAMES, err) < 0 || add_images(used, STORE_PRIVATE, err) < 0 ||
        add_folder(used, STORE_CACHE, &(struct usage_query){0}, err) < 0)
        return -1;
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
