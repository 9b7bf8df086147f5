#include "vmm/image/store_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/image/record.h"

/* A file's temporary name before it is renamed. Only the holder of the store's lock uses it. */
#define INCOMING "incoming"
#define HEX_LENGTH (2 * (size_t)SHA256_SIZE)

int image_folder_open(const char *folder, const char *file, struct error *err)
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

int image_folder_lock(struct error *err)
{
    SCOPED_FD int images = paths_open_state(STORE_IMAGES, err);

    if (images < 0)
        return -1;
    if (TEMP_FAILURE_RETRY(flock(images, LOCK_EX)) < 0)
        return fail_errno(err, "cannot lock the image store");
    image_folder_drop_file(images);
    return fd_take(&images);
}

int image_folder_begin_file(int images, struct error *err)
{
    const int file = openat(images, INCOMING, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);

    return file < 0 ? fail_state_write(err, "cannot write to the image store") : file;
}

/* The mode lets a jail, which runs as another user, open the file again through its descriptor. */
int image_folder_publish(int images, int file, const char *folder, const char *name,
                         struct error *err)
{
    SCOPED_FD int destination = paths_open_state(folder, err);

    if (destination < 0)
        return -1;
    if (fchmod(file, 0444) < 0 || fsync(file) < 0 ||
        renameat(images, INCOMING, destination, name) < 0 || fsync(destination) < 0)
        return fail_state_write(err, "cannot write to the image store");
    return 0;
}

void image_folder_drop_file(int images)
{
    unlinkat(images, INCOMING, 0);
}

DIR *image_folder_list(const char *folder, struct error *err)
{
    int fd = image_folder_open(folder, "", err);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);

    if (fd >= 0 && !listing) {
        error_set_errno(err, "cannot list %s in the state folder", folder);
        fd_close(&fd);
    }
    return listing;
}

void image_listing_close(DIR **listing)
{
    if (*listing)
        closedir(*listing);
}

const char *image_listing_next(DIR *listing, const char *suffix)
{
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (strlen(entry->d_name) > HEX_LENGTH &&
            strncmp(entry->d_name + HEX_LENGTH, suffix, strlen(suffix)) == 0)
            return entry->d_name;
    }
    return NULL;
}

/* NULL if the record has just been removed. */
static json_object *read_record(int folder, const char *file)
{
    SCOPED_FD int fd = openat(folder, file, O_RDONLY | O_CLOEXEC);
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
    if (name && json_get_text(image.record, "owner"))
        json_set_text(damaged, "owner", json_get_text(image.record, "owner"));
    json_set_text(damaged, "error", status < 0 ? why.message : "its record has no name");
    return damaged;
}

int record_reader_open(struct record_reader *reader, const char *folder, struct error *err)
{
    *reader = (struct record_reader){.listing = image_folder_list(folder, err)};
    return reader->listing || errno == ENOENT ? 0 : -1;
}

bool record_reader_next(struct record_reader *reader)
{
    json_release(&reader->record);
    while (!reader->record && (reader->file = image_listing_next(reader->listing, ".json")))
        reader->record = read_record(dirfd(reader->listing), reader->file);
    return reader->record != NULL;
}

void record_reader_close(struct record_reader *reader)
{
    json_release(&reader->record);
    image_listing_close(&reader->listing);
}
