#include "vmm/image/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/image/garbage.h"
#include "vmm/image/limits.h"
#include "vmm/image/meter.h"
#include "vmm/image/record.h"
#include "vmm/image/store_folder.h"

struct file_name {
    char text[2 * SHA256_SIZE + 16];
};

static const char *record_folder(const struct image_place *place)
{
    return place->is_cache ? STORE_CACHE : place->owner ? STORE_PRIVATE : STORE_NAMES;
}

/* No two places give one text, so no two records in any of the folders have one file name. */
static struct file_name record_file(const struct image_place *place)
{
    const char *owner = place->owner ? place->owner : "";
    SCOPED_FREE char *text =
        place->is_cache || place->owner
            ? text_format("%d %zu %s %s", place->is_cache, strlen(owner), owner, place->name)
            : text_copy(place->name);
    struct file_name file;

    snprintf(file.text, sizeof(file.text), "%s.json", sha256_of(text, strlen(text)).hex);
    return file;
}

static struct file_name blob_file(const char *hex)
{
    struct file_name file;

    snprintf(file.text, sizeof(file.text), "%.64s" LAYER_SUFFIX, hex);
    return file;
}

static int not_found(const char *name, struct error *err)
{
    return fail(err, ERROR_IMAGE_NOT_FOUND,
                "there is no image named '%s': see 'mayfly image list', or get it with 'mayfly "
                "image pull' or 'mayfly image import'",
                name);
}

int image_store_open_files(struct image *image, struct error *err)
{
    struct stat info;

    image->root =
        image_folder_open(STORE_BLOBS, blob_file(image_digest_hex(image->digest)).text, err);
    if (image->root < 0)
        return -1;
    if (json_length(json_get(image->record, "layers", json_type_array)) > 1) {
        SCOPED_FD int blobs = image_folder_open(STORE_BLOBS, "", err);

        if (blobs < 0 || layer_files_open(&image->layers, image->root, blobs, err) < 0) {
            errno = err->code == ERROR_IMAGE_NOT_FOUND ? ENOENT : EINVAL;
            return -1;
        }
    }
    /* A stack file gives its own size, and those of its layers. */
    if (image->layers || (fstat(image->root, &info) == 0 &&
                          (uint64_t)info.st_size == image_record_size(image->record)))
        return 0;
    errno = EINVAL;
    return fail(err, ERROR_BAD_IMAGE, "its file has changed size");
}

int image_store_open(struct image *image, const struct image_place *place, struct error *err)
{
    /* The name may be given to another image between reading its record and opening its blobs. */
    for (int tries = 0; tries < 100; tries++) {
        image_close(image);
        SCOPED_FD int record =
            image_folder_open(record_folder(place), record_file(place).text, err);

        if (record < 0)
            return errno == ENOENT ? not_found(place->name, err) : -1;
        if (image_record_load(image, record, err) < 0)
            break;
        if (image_store_open_files(image, err) == 0)
            return 0;
        if (errno != ENOENT)
            break;
    }
    image_close(image);
    if (err->code == ERROR_OVERLOADED)
        return -1;
    return fail_within(err, "cannot use the image '%s' (import or pull it again)", place->name);
}

bool image_store_intact(const struct image *image)
{
    SCOPED_IMAGE_FILES struct image_files files = IMAGE_FILES_NONE;
    struct error ignored;
    bool is_intact =
        image_files_borrow(&files, image, &ignored) == 0 && image_file_is_intact(&files.root);

    for (size_t i = 0; is_intact && i < layer_files_count(image->layers); i++)
        is_intact = image_file_is_intact(&files.layers[i]);
    return is_intact;
}

int image_scratch_in(const char *folder, struct error *err)
{
    SCOPED_FD int images = paths_open_state(folder, err);
    char path[64];

    if (images < 0)
        return -1;
    /* Not O_TMPFILE, which NFS and some overlay file systems lack. */
    snprintf(path, sizeof(path), "%s/scratch-XXXXXX", fd_path(images).text);
    const int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0)
        room_set_error(err, "cannot make a file in the image store");
    else
        unlink(path);
    return fd;
}

int image_store_scratch(struct error *err)
{
    return image_scratch_in(STORE_IMAGES, err);
}

static int by_name(const void *first, const void *second)
{
    return strcmp(json_get_text(*(json_object *const *)first, "name"),
                  json_get_text(*(json_object *const *)second, "name"));
}

static json_object *list(const char *folder, const char *owner, struct error *err)
{
    SCOPED_RECORD_READER struct record_reader reader;

    if (record_reader_open(&reader, folder, err) < 0)
        return NULL;
    json_object *records = json_new_array();
    while (record_reader_next(&reader)) {
        const char *own = json_get_text(reader.record, "owner");

        if (!owner || (own && strcmp(own, owner) == 0))
            json_append(records, json_object_get(reader.record));
    }
    json_object_array_sort(records, by_name);
    return records;
}

json_object *image_store_list(struct error *err)
{
    return list(STORE_NAMES, NULL, err);
}

json_object *image_store_list_private(const char *owner, struct error *err)
{
    return list(STORE_PRIVATE, owner, err);
}

/* Making a file again is how a damaged one is repaired, so then the stored one is read. */
static bool has_blob(const struct image_file *file)
{
    struct error ignored;
    SCOPED_FD int fd = image_folder_open(STORE_BLOBS, blob_file(file->hash.hex).text, &ignored);
    const struct image_file stored = {.fd = fd, .size = file->size, .hash = file->hash};
    struct stat info;

    return fd >= 0 && fstat(fd, &info) == 0 && (uint64_t)info.st_size == file->size &&
           (!file->is_new || image_file_is_intact(&stored));
}

/* It is copied, not linked: an upgrade may overwrite `default`. And it is hashed again, since a
 * converter can write to its earlier layers for as long as it runs. */
static int add_blob(int images, const struct image_file *file, struct error *err)
{
    struct image_file copied = *file;

    if (has_blob(file))
        return 0;
    SCOPED_FD int copy = image_folder_begin_file(images, err);
    if (copy < 0)
        return -1;
    if (image_file_hash(&copied, copy) < 0)
        return fail_state_write(err, "cannot write to the image store");
    if (strcmp(copied.hash.hex, file->hash.hex) != 0)
        return fail(err, ERROR_BAD_IMAGE, "a layer no longer has its digest, sha256:%s",
                    file->hash.hex);
    return image_folder_publish(images, copy, STORE_BLOBS, blob_file(file->hash.hex).text, err);
}

static int add_record(int images, const struct image_commit *commit, struct error *err)
{
    SCOPED_FD int file = image_folder_begin_file(images, err);
    size_t size;
    const char *text = json_format(commit->record, true, &size);

    if (file < 0)
        return -1;
    if (fd_write_all(file, text, size) < 0)
        return fail_state_write(err, "cannot write to the image store");
    return image_folder_publish(images, file, record_folder(&commit->place),
                                record_file(&commit->place).text, err);
}

/* Sets *drops_cache if the image fits only without the owner's build cache. */
static int check_quota(const struct image_commit *commit, bool *drops_cache, struct error *err)
{
    const struct image_place *place = &commit->place;
    const struct file_name file = place->name ? record_file(place) : (struct file_name){""};
    struct usage_query query = {place->owner, false, file.text, commit->record};
    struct image_usage usage;

    if (!place->owner || commit->quota == 0)
        return 0;
    if (image_usage_of(&query, &usage, err) < 0)
        return -1;
    *drops_cache = query.skips_cache =
        usage.layers > commit->quota || usage.records > IMAGE_OWNER_RECORDS_MAX;
    if (*drops_cache && image_usage_of(&query, &usage, err) < 0)
        return -1;
    if (usage.layers > commit->quota)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the key's images would take %s, and its quota leaves them %s: remove some",
                    meter_format_size(usage.layers).text, meter_format_size(commit->quota).text);
    if (usage.records > IMAGE_OWNER_RECORDS_MAX)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the settings of the key's images would be over %s: remove some images",
                    meter_format_size(IMAGE_OWNER_RECORDS_MAX).text);
    return 0;
}

static int complete_record(const struct image_commit *commit, struct error *err)
{
    json_object *record = commit->record;
    const time_t now = time(NULL);
    struct tm calendar;
    char created[32];
    size_t size;

    json_set_int(record, "version", IMAGE_RECORD_VERSION);
    json_set_text(record, "name",
                  commit->place.name && !commit->place.is_cache ? commit->place.name : "");
    if (commit->place.owner)
        json_set_text(record, "owner", commit->place.owner);
    image_files_describe(commit->files, record);
    strftime(created, sizeof(created), "%FT%TZ", gmtime_r(&now, &calendar));
    json_set_text(record, "created", created);
    json_format(record, true, &size);
    if (size > IMAGE_RECORD_MAX)
        return fail(err, ERROR_TOO_LARGE, "the image's settings are over the limit of 1 MiB");
    return 0;
}

static int add_image(int images, const struct image_commit *commit, struct error *err)
{
    const struct image_files *files = commit->files;

    for (size_t i = 0; i < files->count; i++) {
        if (add_blob(images, &files->layers[i], err) < 0)
            return -1;
    }
    if (files->count > 1 && add_blob(images, &files->root, err) < 0)
        return -1;
    if (commit->opened) {
        commit->opened->record = json_copy(commit->record);
        if (image_record_read(commit->opened, err) < 0 ||
            image_store_open_files(commit->opened, err) < 0)
            return -1;
    }
    return commit->place.name ? add_record(images, commit, err) : 0;
}

static void collect_garbage(void)
{
    struct error ignored;
    uint64_t freed = 0;

    image_garbage_collect(&freed, &ignored);
}

static bool has_record(const struct image_place *place)
{
    struct error ignored;
    SCOPED_FD int record =
        image_folder_open(record_folder(place), record_file(place).text, &ignored);

    return record >= 0;
}

int image_store_commit(const struct image_commit *commit, struct error *err)
{
    const struct image_place *place = &commit->place;
    SCOPED_FD int images = complete_record(commit, err) < 0 ? -1 : image_folder_lock(err);
    bool drops_cache = false;

    if (images < 0 || check_quota(commit, &drops_cache, err) < 0)
        return -1;
    if (drops_cache)
        image_garbage_drop_cache(place->owner);
    /* A build has many steps, and a new one frees nothing. One that is run again frees its old
     * layer, which no quota would count. */
    const bool may_free = place->name && (drops_cache || !place->is_cache || has_record(place));
    const int status = add_image(images, commit, err);
    image_folder_drop_file(images);
    if (status < 0 || may_free)
        collect_garbage();
    return status;
}

/* Returns 1, or 0 if there is no such record. */
static int remove_record(const char *folder, const char *file, struct error *err)
{
    SCOPED_FD int records = image_folder_open(folder, "", err);

    if (records < 0)
        return errno == ENOENT ? 0 : -1;
    if (unlinkat(records, file, 0) < 0)
        return errno == ENOENT || errno == ENAMETOOLONG
                   ? 0
                   : fail_errno(err, "cannot change %s", folder);
    return fsync(records) < 0 ? fail_state_write(err, "cannot write to the image store") : 1;
}

int image_store_remove(const struct image_place *place, struct error *err)
{
    const char *name = place->name;
    SCOPED_FD int existing = image_folder_open(STORE_IMAGES, "", err);

    if (existing < 0)
        return errno == ENOENT ? not_found(name, err) : -1;
    SCOPED_FD int images = image_folder_lock(err);
    if (images < 0)
        return -1;
    int status = remove_record(record_folder(place), record_file(place).text, err);
    /* A record too damaged to give its name is listed, and removed, under that of its file. An
     * owner may not do that, since the file could be another's. */
    if (status == 0 && !place->owner && !strchr(name, '/') &&
        (status = remove_record(STORE_NAMES, name, err)) == 0)
        status = remove_record(STORE_PRIVATE, name, err);
    if (status <= 0)
        return status < 0 ? fail_within(err, "cannot remove the image '%s'", name)
                          : not_found(name, err);
    collect_garbage();
    return 0;
}

int image_store_prune(struct image_pruned *pruned, struct error *err)
{
    SCOPED_FD int existing = image_folder_open(STORE_IMAGES, "", err);

    *pruned = (struct image_pruned){0};
    if (existing < 0)
        return errno == ENOENT ? 0 : -1;
    SCOPED_FD int images = image_folder_lock(err);
    if (images < 0)
        return -1;
    pruned->steps = image_garbage_drop_cache(NULL);
    return image_garbage_collect(&pruned->bytes, err);
}
