#include "vmm/sandbox/volume_store.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/engine/scratch.h"
#include "vmm/policy/volume_rules.h"
#include "vmm/protocol/tree.h"
#include "vmm/sandbox/spec.h"

#define FORMAT_VERSION 1
#define NO_KEY "local"
#define RECORD "volume.json"
#define DISK "disk"
#define USER_PREFIX "user-"
/* What is being made or removed. No volume's name starts with a dot. */
#define UNFINISHED ".unfinished"
#define RECORD_SIZE_MAX (64 * KIB)
/* A sandbox that has just ended, or been killed, may take a moment to let go. */
#define RELEASE_TIMEOUT (2 * SECOND)
#define RELEASE_POLL_MS 10

/* A confined server can write here, and its supervisors can write anywhere, so follow no link. */
static int open_in(int folder, const char *name, int flags)
{
    return openat(folder, name, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
}

static int fail_not_found(const char *name, struct error *err)
{
    return fail(err, ERROR_NOT_FOUND, "the volume '%.80s' was not found", name);
}

static int open_owner(const char *key_id, struct error *err)
{
    const char *owner = key_id ? key_id : NO_KEY;
    SCOPED_FD int all = paths_open_state(VOLUME_FOLDER, err);

    if (all < 0 || volume_check_name(owner, err) < 0)
        return -1;
    if (mkdirat(all, owner, 0700) == 0) {
        SCOPED_FD int state = paths_open_state(".", err);
        if (state < 0 || fsync(state) < 0 || fsync(all) < 0)
            return fail_state_write(err, "cannot make a folder for volumes");
    }
    const int folder = open_in(all, owner, O_RDONLY | O_DIRECTORY);
    return folder < 0 ? fail_state_write(err, "cannot open the folder of volumes") : folder;
}

static int open_folder(const char *key_id, const char *name, struct error *err)
{
    if (volume_check_name(name, err) < 0)
        return fail_not_found(name, err);
    SCOPED_FD int owner = open_owner(key_id, err);
    if (owner < 0)
        return -1;
    const int folder = open_in(owner, name, O_RDONLY | O_DIRECTORY);
    if (folder < 0 && errno == ENOENT)
        return fail_not_found(name, err);
    return folder < 0 ? fail_errno(err, "cannot open the volume '%s'", name) : folder;
}

void volume_close(struct volume *volume)
{
    fd_close(&volume->folder);
    json_release(&volume->record);
    *volume = VOLUME_NONE;
}

static bool is_same(const char *left, const char *right)
{
    return left && right ? !strcmp(left, right) : left == right;
}

int volume_open(struct volume *volume, const char *key_id, const char *name, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if ((volume->folder = open_folder(key_id, name, err)) < 0)
        return -1;
    SCOPED_FD int file = open_in(volume->folder, RECORD, O_RDONLY);
    if (file < 0 && errno != ENOENT)
        return fail_errno(err, "cannot open the volume '%s'", name);
    if (file >= 0 && buffer_read_fd(&text, file, RECORD, RECORD_SIZE_MAX, err) == 0)
        volume->record = json_parse_object(text.data, text.size, err);
    const int64_t version = spec_number(volume->record, "version");
    volume->id = json_get_text(volume->record, "id");
    volume->name = json_get_text(volume->record, "name");
    volume->key_id = json_get_text(volume->record, "key_id");
    volume->size = (uint64_t)spec_number(volume->record, "size");
    if (version > FORMAT_VERSION)
        return fail(err, ERROR_NOT_SUPPORTED, "the volume '%s' is from a later release of mayfly",
                    name);
    if (version == 0 || !volume->id || !is_same(volume->name, name) ||
        !is_same(volume->key_id, key_id) || volume->size < VOLUME_SIZE_MIN ||
        volume->size > VOLUME_SIZE_MAX || volume->size % MIB)
        return fail(err, ERROR_NOT_SUPPORTED, "the volume '%s' has a damaged " RECORD, name);
    return 0;
}

/* The volume's entry in a sandbox's spec, or NULL. */
static json_object *find_mount(const struct sandbox_entry *entry, const char *name)
{
    json_object *mounts = json_get(entry->spec, "volumes", json_type_array);

    for (size_t i = 0; i < json_length(mounts); i++) {
        json_object *mount = json_object_array_get_idx(mounts, i);
        if (is_same(json_get_text(mount, "name"), name))
            return mount;
    }
    return NULL;
}

static void append_user(json_object *users, const char *id, enum sandbox_state state,
                        bool read_only)
{
    json_object *user = json_new_object();

    json_set_text(user, "id", id);
    json_set_text(user, "state", sandbox_state_name(state));
    json_set_flag(user, "read_only", read_only);
    json_append(users, user);
}

/* Returns [{id, state, read_only}], and forgets the sandboxes that have gone. Whatever cannot be
 * read might be a paused writer. */
static json_object *list_users(int folder, const char *name, const char *except)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    json_object *users = json_new_array();
    struct error err;

    if (tree_list(folder, &listing) < 0) {
        append_user(users, "(unknown)", SANDBOX_PAUSED, false);
        return users;
    }
    for (int i = 0; i < listing.count; i++) {
        const char *file = listing.entries[i]->d_name;
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

        if (strncmp(file, USER_PREFIX, strlen(USER_PREFIX)) != 0)
            continue;
        const char *id = file + strlen(USER_PREFIX);
        if (is_same(id, except))
            continue;
        const bool opened = store_open(&entry, id, &err) == 0;
        if (opened ? !find_mount(&entry, name) : err.code == ERROR_NOT_FOUND) {
            unlinkat(folder, file, 0);
            continue;
        }
        append_user(users, id, opened ? entry.state : SANDBOX_PAUSED,
                    opened && json_get_flag(find_mount(&entry, name), "read_only"));
    }
    return users;
}

static bool is_paused(json_object *user)
{
    return !strcmp(json_get_text(user, "state"), sandbox_state_name(SANDBOX_PAUSED));
}

bool volume_find_writer(const struct volume *volume, struct sandbox_entry *writer)
{
    SCOPED_JSON json_object *users = list_users(volume->folder, volume->name, NULL);
    struct error ignored;

    for (size_t i = 0; i < json_length(users); i++) {
        json_object *user = json_object_array_get_idx(users, i);

        if (!json_get_flag(user, "read_only") &&
            store_open(writer, json_get_text(user, "id"), &ignored) == 0 && writer->is_session &&
            (writer->state == SANDBOX_RUNNING || writer->wakes) &&
            is_same(json_get_text(find_mount(writer, volume->name), "id"), volume->id))
            return true;
        store_close(writer);
    }
    return false;
}

/* Locks `disk`, unless it is -1. Returns 1, or 0 with the reason in `err` if a process has it. */
static int try_lock(int folder, const char *name, int disk, const struct volume_claim *claim,
                    struct error *err)
{
    const bool locked = disk < 0 || lock_try(disk, 0) == 0;

    if (!locked && errno != EAGAIN && errno != EACCES)
        return fail_errno(err, "cannot lock the volume '%s'", name);
    /* After the lock: a sandbox is marked as paused before its monitor lets go. */
    SCOPED_JSON json_object *users = list_users(folder, name, claim->sandbox);
    error_set(err, ERROR_CONFLICT,
              "the volume '%s' is in use by another sandbox: it has one writer, or many readers",
              name);
    for (size_t i = 0; i < json_length(users); i++) {
        json_object *user = json_object_array_get_idx(users, i);

        if (claim->read_only && json_get_flag(user, "read_only"))
            continue;
        error_set(err, ERROR_CONFLICT,
                  "the volume '%s' is in use by the %s sandbox %s: it has one writer, or many "
                  "readers",
                  name, json_get_text(user, "state"), json_get_text(user, "id"));
        if (is_paused(user) && !(claim->read_only && claim->is_brief))
            return -1;
    }
    return locked;
}

static int format_disk(const struct volume *volume, struct error *err)
{
    unlinkat(volume->folder, UNFINISHED, 0);
    SCOPED_FD int disk = open_in(volume->folder, UNFINISHED, O_RDWR | O_CREAT | O_EXCL);

    if (disk < 0 || scratch_resize(disk, volume->size) < 0)
        return fail_state_write(err, "cannot make the volume's disk");
    if (scratch_format_lasting(disk, volume->size, err) < 0)
        return fail_within(err, "cannot make the volume's disk");
    if (fsync(disk) < 0 || renameat(volume->folder, UNFINISHED, volume->folder, DISK) < 0 ||
        fsync(volume->folder) < 0)
        return fail_state_write(err, "cannot make the volume's disk");
    return 0;
}

/* Under the owner's lock. */
static int open_disk(const struct volume *volume, bool read_only, struct error *err)
{
    struct stat info;

    if (fstatat(volume->folder, RECORD, &info, 0) < 0)
        return fail_not_found(volume->name, err);
    if (fstatat(volume->folder, DISK, &info, AT_SYMLINK_NOFOLLOW) < 0 && errno == ENOENT &&
        format_disk(volume, err) < 0)
        return -1;
    SCOPED_FD int disk = open_in(volume->folder, DISK, read_only ? O_RDONLY : O_RDWR);
    if (disk < 0 || fstat(disk, &info) < 0)
        return fail_errno(err, "cannot open the volume '%s'", volume->name);
    if (!S_ISREG(info.st_mode) || (uint64_t)info.st_size < volume->size)
        return fail(err, ERROR_NOT_SUPPORTED, "the volume '%s' has a disk that was cut short",
                    volume->name);
    /* Only a subverted monitor could have made it longer. */
    if (!read_only && (uint64_t)info.st_size > volume->size &&
        ftruncate(disk, (off_t)volume->size) < 0)
        return fail_errno(err, "cannot open the volume '%s'", volume->name);
    return fd_take(&disk);
}

static int add_user(const struct volume *volume, const char *sandbox, struct error *err)
{
    SCOPED_FREE char *name = text_format(USER_PREFIX "%s", sandbox);
    SCOPED_FD int file =
        store_is_id(sandbox) ? open_in(volume->folder, name, O_RDWR | O_CREAT) : -1;

    if (file < 0 || fsync(volume->folder) < 0)
        return fail_state_write(err, "cannot write to the volume's folder");
    return 0;
}

int volume_claim(const struct volume *volume, const struct volume_claim *claim, struct error *err)
{
    const int64_t deadline = clock_now() + RELEASE_TIMEOUT;

    for (;; poll(NULL, 0, RELEASE_POLL_MS)) {
        SCOPED_FD int lock = volume_lock_owner(volume->key_id, err);
        SCOPED_FD int disk = lock < 0 ? -1 : open_disk(volume, claim->read_only, err);
        const int locked = disk < 0 ? -1 : try_lock(volume->folder, volume->name, disk, claim, err);

        if (locked > 0)
            return claim->sandbox && add_user(volume, claim->sandbox, err) < 0 ? -1
                                                                               : fd_take(&disk);
        if (locked < 0 || clock_now() > deadline)
            return -1;
    }
}

int volume_lock_owner(const char *key_id, struct error *err)
{
    SCOPED_FD int owner = open_owner(key_id, err);

    if (owner < 0)
        return -1;
    SCOPED_FD int file = open_in(owner, ".lock", O_RDWR | O_CREAT);
    if (file < 0 || lock_take(file, 0) < 0)
        return fail_state_write(err, "cannot lock the list of volumes");
    return fd_take(&file);
}

/* Also clears what a crash left of an earlier change. */
static void delete_unfinished(int owner)
{
    SCOPED_FD int folder = open_in(owner, UNFINISHED, O_RDONLY | O_DIRECTORY);
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (folder < 0 || tree_list(folder, &listing) < 0)
        return;
    for (int i = 0; i < listing.count; i++)
        unlinkat(folder, listing.entries[i]->d_name, 0);
    unlinkat(owner, UNFINISHED, AT_REMOVEDIR);
}

int volume_store_add(json_object *record, struct error *err)
{
    SCOPED_FD int owner = open_owner(json_get_text(record, "key_id"), err);
    size_t size;

    if (owner < 0)
        return -1;
    delete_unfinished(owner);
    json_set_int(record, "version", FORMAT_VERSION);
    const char *text = json_format(record, false, &size);
    SCOPED_FD int folder = mkdirat(owner, UNFINISHED, 0700) < 0
                               ? -1
                               : open_in(owner, UNFINISHED, O_RDONLY | O_DIRECTORY);
    SCOPED_FD int file = folder < 0 ? -1 : open_in(folder, RECORD, O_WRONLY | O_CREAT | O_EXCL);
    if (file < 0 || room_write_at(file, text, size, 0, 0) < 0 || fsync(file) < 0 ||
        fsync(folder) < 0 ||
        renameat(owner, UNFINISHED, owner, json_get_text(record, "name")) < 0 || fsync(owner) < 0)
        return fail_state_write(err, "cannot make the volume");
    return 0;
}

int volume_store_check_unused(const char *key_id, const char *name, struct error *err)
{
    const int64_t deadline = clock_now() + RELEASE_TIMEOUT;
    SCOPED_FD int folder = open_folder(key_id, name, err);
    int locked;

    if (folder < 0)
        return -1;
    SCOPED_FD int disk = open_in(folder, DISK, O_RDWR);
    if (disk < 0 && errno != ENOENT)
        return fail_errno(err, "cannot open the volume '%s'", name);
    while (!(locked = try_lock(folder, name, disk, &(struct volume_claim){0}, err)) &&
           clock_now() < deadline)
        poll(NULL, 0, RELEASE_POLL_MS);
    return locked > 0 ? 0 : -1;
}

int volume_store_delete(const char *key_id, const char *name, struct error *err)
{
    SCOPED_FD int owner = open_owner(key_id, err);

    if (owner < 0)
        return -1;
    delete_unfinished(owner);
    if (renameat(owner, name, owner, UNFINISHED) < 0 || fsync(owner) < 0)
        return fail_errno(err, "cannot remove the volume '%s'", name);
    delete_unfinished(owner);
    return 0;
}

static int64_t measure(int folder)
{
    struct stat info;

    return fstatat(folder, DISK, &info, AT_SYMLINK_NOFOLLOW) < 0 ? 0 : info.st_blocks * S_BLKSIZE;
}

static json_object *describe(const struct volume *volume, bool with_users)
{
    json_object *about = json_new_object();

    json_set_text(about, "id", volume->id);
    json_set_text(about, "name", volume->name);
    json_set_text(about, "key", json_get_text(volume->record, "key"));
    json_set_text(about, "key_id", volume->key_id);
    json_set_int(about, "size", (int64_t)volume->size);
    json_set_int(about, "used", measure(volume->folder));
    json_set_text(about, "created", calendar_format(spec_number(volume->record, "created")).text);
    if (!with_users)
        return about;
    SCOPED_FD int disk = open_in(volume->folder, DISK, O_RDONLY);
    json_object *users = list_users(volume->folder, volume->name, NULL);
    json_set_text(about, "state", json_length(users) || lock_is_held(disk, 0) ? "in_use" : "free");
    json_set(about, "sandboxes", users);
    return about;
}

json_object *volume_describe(const struct volume *volume)
{
    return describe(volume, true);
}

static int list_owner(json_object *list, const char *key_id, bool with_users, struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    SCOPED_FD int owner = open_owner(key_id, err);

    if (owner < 0)
        return -1;
    if (tree_list(owner, &listing) < 0)
        return fail_errno(err, "cannot list the volumes");
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        SCOPED_VOLUME struct volume volume = VOLUME_NONE;

        if (volume_open(&volume, key_id, name, err) == 0) {
            json_append(list, describe(&volume, with_users));
        } else if (err->code != ERROR_NOT_FOUND) {
            json_object *about = json_new_object();
            json_set_text(about, "name", name);
            json_set_text(about, "key_id", key_id);
            json_set_int(about, "used", measure(volume.folder));
            json_set_text(about, "state", "unreadable");
            json_append(list, about);
        }
    }
    return 0;
}

json_object *volume_list(const char *key_id, bool everyone, bool with_users, struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing owners = {0};
    SCOPED_JSON json_object *list = json_new_array();

    if (!everyone)
        return list_owner(list, key_id, with_users, err) < 0 ? NULL : TAKE(list);
    SCOPED_FD int all = paths_open_state(VOLUME_FOLDER, err);
    if (all < 0 || (tree_list(all, &owners) < 0 && fail_errno(err, "cannot list the volumes")))
        return NULL;
    for (int i = 0; i < owners.count; i++) {
        const char *owner = owners.entries[i]->d_name;

        if (owners.entries[i]->d_type != DT_REG && volume_check_name(owner, err) == 0 &&
            list_owner(list, strcmp(owner, NO_KEY) ? owner : NULL, with_users, err) < 0)
            return NULL;
    }
    return TAKE(list);
}

json_object *volume_measure_keys(void)
{
    struct error ignored;
    SCOPED_JSON json_object *list = volume_list(NULL, true, false, &ignored);
    json_object *sizes = json_new_object();

    for (size_t i = 0; i < json_length(list); i++) {
        json_object *about = json_object_array_get_idx(list, i);
        const char *owner = json_get_text(about, "key_id");
        SCOPED_FREE char *key_id = owner ? text_copy_n(owner, strcspn(owner, "-")) : NULL;

        if (key_id)
            json_set_int(sizes, key_id, spec_number(sizes, key_id) + spec_number(about, "used"));
    }
    return sizes;
}
