/* The files in a sandbox's folder: writing, reading, syncing and removing. store.h declares it. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/reserve.h"
#include "vmm/base/room.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/store.h"

/* Where a JSON file is written before its rename. Only the holder of the lock writes, and the grant
 * has a lock of its own. */
#define DRAFT "draft"
#define GRANT_DRAFT "grant.draft"
/* Each JSON file ends with this member: the SHA-256 of all the bytes before its name. */
#define CHECKSUM_FORMAT "\"checksum\":\"%s\"}"
#define CHECKSUM_SIZE (sizeof(CHECKSUM_FORMAT) - sizeof("%s") + 2 * SHA256_SIZE)

static bool has_checksum(const struct buffer *text)
{
    char expected[CHECKSUM_SIZE + 1];

    if (text->size < CHECKSUM_SIZE)
        return false;
    const size_t size = text->size - CHECKSUM_SIZE;
    snprintf(expected, sizeof(expected), CHECKSUM_FORMAT, sha256_of(text->data, size).hex);
    return !memcmp(text->data + size, expected, CHECKSUM_SIZE);
}

json_object *store_read(int folder, const char *name, struct error *err)
{
    SCOPED_FD int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    SCOPED_BUFFER struct buffer text = {0};

    if (fd < 0) {
        error_set_errno(err, "cannot read the sandbox's %s", name);
        err->code = errno == ENOENT ? ERROR_NOT_FOUND : err->code;
        return NULL;
    }
    if (buffer_read_fd(&text, fd, name, CONTROL_FRAME_MAX, err) < 0)
        return NULL;
    json_object *value = has_checksum(&text) ? json_parse_object(text.data, text.size, err) : NULL;
    if (value)
        json_object_object_del(value, "checksum");
    else
        error_set(err, ERROR_BAD_SNAPSHOT, "the sandbox's %s is damaged", name);
    return value;
}

bool store_is_lost(const struct error *err)
{
    return err->code == ERROR_NOT_FOUND || err->code == ERROR_BAD_SNAPSHOT;
}

json_object *store_read_note(int folder, struct error *err)
{
    json_object *note = store_read(folder, STORE_NOTE, err);

    if (note || !store_is_lost(err) || !store_has(folder, STORE_SPARE_NOTE))
        return note;
    return store_read(folder, STORE_SPARE_NOTE, err);
}

static int write_json(int folder, const char *name, json_object *value, bool syncs,
                      struct error *err)
{
    const char *draft = strcmp(name, STORE_GRANT) ? DRAFT : GRANT_DRAFT;
    SCOPED_FD int fd = openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    SCOPED_BUFFER struct buffer text = {0};
    size_t size;
    const char *object = json_format(value, false, &size);

    buffer_append(&text, object, size - strlen("}"));
    buffer_append(&text, ",", json_object_object_length(value) > 0);
    buffer_printf(&text, CHECKSUM_FORMAT, sha256_of(text.data, text.size).hex);
    if (fd < 0 || reserve_write_all(fd, text.data, text.size, RESERVE_FOR_RECORDS) < 0 ||
        (syncs && fdatasync(fd) < 0) || renameat(folder, draft, folder, name) < 0)
        return fail_state_write(err, "cannot write to the sandbox's folder");
    return 0;
}

int store_write(int folder, const char *name, json_object *value, struct error *err)
{
    return write_json(folder, name, value, false, err);
}

int store_write_synced(int folder, const char *name, json_object *value, struct error *err)
{
    return write_json(folder, name, value, true, err);
}

int store_sync(int folder, const char *name, struct error *err)
{
    SCOPED_FD int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);

    /* A file system that cannot sync, such as one that is read-only, answers EINVAL. */
    if (fd < 0 ? errno == ENOENT : fsync(fd) == 0 || errno == EINVAL)
        return 0;
    return fail_state_write(err, "cannot sync the sandbox's folder");
}

bool store_has(int folder, const char *name)
{
    return faccessat(folder, name, F_OK, 0) == 0 || errno != ENOENT;
}

int store_link(int from, int to, const char *name, struct error *err)
{
    if (linkat(from, name, to, name, 0) < 0 && errno != ENOENT)
        return fail_state_write(err, "cannot share a file between sandboxes");
    return 0;
}

void store_hide(int folder)
{
    if (renameat(folder, STORE_SPEC, folder, STORE_HIDDEN) < 0)
        unlinkat(folder, STORE_SPEC, 0);
}

/* The hidden spec goes last, so that what a killed process leaves is never taken for damage. */
void store_delete_folder(int folder, const char *id)
{
    char path[sizeof("../") + NAME_MAX];

    store_hide(folder);
    DIR *listing = opendir(fd_path(folder).text);
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *found; listing && (found = readdir(listing));) {
        if (found->d_name[0] != '.' && strcmp(found->d_name, STORE_HIDDEN) != 0)
            unlinkat(folder, found->d_name, 0);
    }
    if (listing)
        closedir(listing);
    unlinkat(folder, STORE_HIDDEN, 0);
    snprintf(path, sizeof(path), "../%s", id);
    unlinkat(folder, path, AT_REMOVEDIR);
}
