#include "vmm/image/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/base/sha256.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"

#define IMAGES "images"
#define BLOBS IMAGES "/blobs"
#define NAMES IMAGES "/names"
/* A file's temporary name before it is renamed. Only the holder of the store's lock uses it. */
#define INCOMING "incoming"
#define HEX_LENGTH 64

struct file_name {
    char text[HEX_LENGTH + 16];
};

static struct file_name record_file(const char *name)
{
    struct file_name file;

    snprintf(file.text, sizeof(file.text), "%s.json", sha256_of(name, strlen(name)).hex);
    return file;
}

static struct file_name blob_file(const char *hex)
{
    struct file_name file;

    snprintf(file.text, sizeof(file.text), "%.64s.sqfs", hex);
    return file;
}

/* Opens a file, or with "" the folder itself, without making anything. Keeps errno. */
static int open_stored(const char *folder, const char *file, struct error *err)
{
    char state[PATH_MAX];
    char path[PATH_MAX + 128];

    errno = ENOENT;
    if (paths_state(state, err) < 0)
        return -1;
    snprintf(path, sizeof(path), "%s/%s/%s", state, folder, file);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        error_set_errno(err, "cannot open %s", path);
    return fd;
}

static int not_found(const char *name, struct error *err)
{
    return fail(err, ERROR_IMAGE_NOT_FOUND,
                "there is no image named '%s': see 'mayfly image list', or get it with 'mayfly "
                "image pull' or 'mayfly image import'",
                name);
}

static int check_size(const struct image *image, struct error *err)
{
    struct stat info;
    int64_t size;

    if (fstat(image->root, &info) < 0 ||
        !json_get_int(image->record, "size", info.st_size, info.st_size, &size))
        return fail(err, ERROR_BAD_IMAGE, "its file has changed size");
    return 0;
}

int image_store_open(struct image *image, const char *name, struct error *err)
{
    /* The name may be given to another image between reading its record and opening its blob. */
    for (int tries = 0; tries < 100; tries++) {
        SCOPED_FD int record = open_stored(NAMES, record_file(name).text, err);

        if (record < 0)
            return errno == ENOENT ? not_found(name, err) : -1;
        image_close(image);
        if (image_record_load(image, record, err) < 0)
            break;
        image->root = open_stored(BLOBS, blob_file(image_digest_hex(image->digest)).text, err);
        if (image->root >= 0 && check_size(image, err) == 0) {
            SCOPED_FD int blobs = open_stored(BLOBS, "", err);

            if (blobs >= 0 && layer_files_open(&image->layers, image->root, blobs, err) == 0)
                return 0;
        }
        if (image->root >= 0 || errno != ENOENT)
            break;
    }
    image_close(image);
    return fail_within(err, "cannot use the image '%s' (import or pull it again)", name);
}

int image_store_scratch(struct error *err)
{
    SCOPED_FD int images = paths_open_state(IMAGES, err);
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

static void close_listing(DIR **listing)
{
    if (*listing)
        closedir(*listing);
}
#define SCOPED_LISTING SCOPED(close_listing)

static DIR *open_listing(const char *folder, struct error *err)
{
    int fd = open_stored(folder, "", err);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);

    if (fd >= 0 && !listing) {
        error_set_errno(err, "cannot list %s in the state folder", folder);
        fd_close(&fd);
    }
    return listing;
}

/* Returns the next file name that has `suffix` after its first 64 characters. More may follow the
 * suffix. */
static const char *next_file(DIR *listing, const char *suffix)
{
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (strlen(entry->d_name) > HEX_LENGTH &&
            strncmp(entry->d_name + HEX_LENGTH, suffix, strlen(suffix)) == 0)
            return entry->d_name;
    }
    return NULL;
}

static int by_name(const void *first, const void *second)
{
    return strcmp(json_get_text(*(json_object *const *)first, "name"),
                  json_get_text(*(json_object *const *)second, "name"));
}

/* NULL if the record has just been removed. */
static json_object *list_record(int names, const char *file)
{
    SCOPED_FD int fd = openat(names, file, O_RDONLY | O_CLOEXEC);
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error why;

    if (fd < 0 && errno == ENOENT)
        return NULL;
    int status = fd < 0 ? fail_errno(&why, "cannot open it") : image_record_load(&image, fd, &why);
    const char *name = json_get_text(image.record, "name");
    if (status == 0 && name)
        return TAKE(image.record);

    json_object *damaged = json_new_object();
    json_set_text(damaged, "name", name ? name : file);
    json_set_text(damaged, "error", status < 0 ? why.message : "its record has no name");
    return damaged;
}

json_object *image_store_list(struct error *err)
{
    SCOPED_LISTING DIR *names = open_listing(NAMES, err);

    if (!names)
        return errno == ENOENT ? json_new_array() : NULL;
    json_object *records = json_new_array();
    for (const char *file; (file = next_file(names, ".json"));) {
        json_object *record = list_record(dirfd(names), file);

        if (record)
            json_append(records, record);
    }
    json_object_array_sort(records, by_name);
    return records;
}

static void free_templates(const char *hex)
{
    struct error ignored;
    SCOPED_LISTING DIR *templates = open_listing("templates", &ignored);

    for (const char *file; (file = next_file(templates, "-"));) {
        if (strncmp(file, hex, HEX_LENGTH) == 0)
            unlinkat(dirfd(templates), file, 0);
    }
}

/* Frees the blobs that no record names, which includes any that a killed import left. While a
 * record cannot be read, nothing is known to be unused. */
static void collect_garbage(void)
{
    struct error ignored;
    SCOPED_JSON json_object *records = image_store_list(&ignored);
    SCOPED_JSON json_object *used = json_new_object();
    SCOPED_LISTING DIR *blobs = records ? open_listing(BLOBS, &ignored) : NULL;

    for (size_t i = 0; blobs && i < json_object_array_length(records); i++) {
        const char *digest = json_get_text(json_object_array_get_idx(records, i), "digest");

        if (!digest)
            return;
        json_set_flag(used, blob_file(image_digest_hex(digest)).text, true);
    }
    for (const char *file; (file = next_file(blobs, ".sqfs"));) {
        if (!json_get_flag(used, file)) {
            free_templates(file);
            unlinkat(dirfd(blobs), file, 0);
        }
    }
}

/* Returns the images folder, which stays locked until it is closed. */
static int lock_store(struct error *err)
{
    SCOPED_FD int images = paths_open_state(IMAGES, err);

    if (images < 0)
        return -1;
    if (TEMP_FAILURE_RETRY(flock(images, LOCK_EX)) < 0)
        return fail_errno(err, "cannot lock the image store");
    unlinkat(images, INCOMING, 0);
    return fd_take(&images);
}

/* For file systems on which a scratch file cannot be given a name. */
static int copy_in(int images, int file)
{
    SCOPED_FD int copy = openat(images, INCOMING, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    ssize_t count = copy < 0 ? -1 : 1;

    for (off_t offset = 0; count > 0;)
        count = room_check(copy, (uint64_t)offset, ROOM_STEP) < 0
                    ? -1
                    : sendfile(copy, file, &offset, ROOM_STEP);
    return count < 0 || fchmod(copy, 0444) < 0 ? -1 : fsync(copy);
}

/* The mode lets a jail, which runs as another user, open the file again through its descriptor. */
static int publish(int images, int file, const char *folder, const char *name, struct error *err)
{
    SCOPED_FD int destination = paths_open_state(folder, err);

    if (destination < 0)
        return -1;
    if (fchmod(file, 0444) == 0 && fsync(file) == 0 &&
        (linkat(AT_FDCWD, fd_path(file).text, images, INCOMING, AT_SYMLINK_FOLLOW) == 0 ||
         copy_in(images, file) == 0) &&
        renameat(images, INCOMING, destination, name) == 0 && fsync(destination) == 0)
        return 0;
    room_set_error(err, "cannot write to the image store");
    unlinkat(images, INCOMING, 0);
    return -1;
}

/* Returns the file's size. */
static off_t digest_file(int fd, char digest[DIGEST_TEXT_SIZE])
{
    char chunk[64 * KIB];
    struct sha256 hash;
    off_t size = 0;

    sha256_begin(&hash);
    for (ssize_t count; (count = pread(fd, chunk, sizeof(chunk), size)); size += count) {
        if (count < 0)
            return -1;
        sha256_add(&hash, chunk, (size_t)count);
    }
    snprintf(digest, DIGEST_TEXT_SIZE, DIGEST_PREFIX "%s", sha256_end(&hash).hex);
    return size;
}

bool image_store_intact(const struct image *image)
{
    char digest[DIGEST_TEXT_SIZE];

    return digest_file(image->root, digest) >= 0 && strcmp(digest, image->digest) == 0;
}

static int add_file_metadata(int root, json_object *record, struct error *err)
{
    char text[DIGEST_TEXT_SIZE];
    off_t size = digest_file(root, text);
    time_t now = time(NULL);
    struct tm calendar;

    if (size < 0)
        return fail_errno(err, "cannot read the new image");
    json_set_int(record, "version", IMAGE_RECORD_VERSION);
    json_set_text(record, "digest", text);
    json_set_int(record, "size", size);
    strftime(text, sizeof(text), "%FT%TZ", gmtime_r(&now, &calendar));
    json_set_text(record, "created", text);
    return 0;
}

int image_store_commit(int root, json_object *record, struct error *err)
{
    SCOPED_FD int file = image_store_scratch(err);
    size_t size;

    if (file < 0 || add_file_metadata(root, record, err) < 0)
        return -1;
    const char *text = json_format(record, true, &size);
    if (size > IMAGE_RECORD_MAX)
        return fail(err, ERROR_TOO_LARGE, "the image's settings are over the limit of 1 MiB");
    /* The slow flush comes before the lock. */
    if (fd_write_all(file, text, size) < 0 || fsync(root) < 0)
        return fail_state_write(err, "cannot write to the image store");

    struct file_name blob = blob_file(image_digest_hex(json_get_text(record, "digest")));
    SCOPED_FD int images = lock_store(err);
    if (images < 0)
        return -1;
    int status = publish(images, root, BLOBS, blob.text, err);
    if (status == 0)
        status = publish(images, file, NAMES, record_file(json_get_text(record, "name")).text, err);
    collect_garbage();
    return status;
}

int image_store_remove(const char *name, struct error *err)
{
    SCOPED_FD int names = open_stored(NAMES, "", err);

    if (names < 0)
        return errno == ENOENT ? not_found(name, err) : -1;
    SCOPED_FD int images = lock_store(err);
    if (images < 0)
        return -1;
    /* A record too damaged to give its name is listed, and removed, under that of its file. */
    if (unlinkat(names, record_file(name).text, 0) < 0 &&
        (errno != ENOENT || strchr(name, '/') || unlinkat(names, name, 0) < 0))
        return errno == ENOENT || errno == ENAMETOOLONG
                   ? not_found(name, err)
                   : fail_errno(err, "cannot remove the image '%s'", name);
    if (fsync(names) < 0)
        return fail_state_write(err, "cannot write to the image store");
    collect_garbage();
    return 0;
}
