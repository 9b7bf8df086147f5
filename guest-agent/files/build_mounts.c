#include "guest-agent/files/build_mounts.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/protocol.h"

#define OWN_FOLDER "/dev/.mayfly-build"
/* The root file system with nothing mounted on it, so that BUILD_SOURCES shows. */
#define BARE_ROOT OWN_FOLDER "/root"
/* What to undo: a letter, a path and a NUL for each. Another process reads it. */
#define JOURNAL OWN_FOLDER "/journal"
#define JOURNAL_SIZE_MAX (64 * MIB)

enum undo {
    UNDO_FOLDER = 'd',
    UNDO_FILE = 'f',
    UNDO_MOUNT = 'm',
};

static int note(struct buffer *journal, enum undo undo, const char *path)
{
    char real[PATH_MAX];

    if (!realpath(path, real))
        return -1;
    buffer_printf(journal, "%c%s%c", undo, real, '\0');
    return 0;
}

static int make_mount_point(const char *path, bool is_folder, struct buffer *journal)
{
    SCOPED_FREE char *prefix = text_copy(path);

    for (char *end = prefix; *end;) {
        end = strchrnul(end + 1, '/');
        const char kept = *end;
        const bool is_file = !kept && !is_folder;

        *end = '\0';
        if ((is_file ? mknod(prefix, S_IFREG | 0644, 0) : mkdir(prefix, 0755)) == 0
                ? note(journal, is_file ? UNDO_FILE : UNDO_FOLDER, prefix) < 0
                : errno != EEXIST)
            return -1;
        *end = kept;
    }
    return 0;
}

static int bind_to(const char *source, const char *target, struct buffer *journal)
{
    struct stat info;

    if (stat(source, &info) < 0 || make_mount_point(target, S_ISDIR(info.st_mode), journal) < 0)
        return -1;
    return mount(source, target, NULL, MS_BIND, NULL);
}

static int64_t number_of(json_object *wanted, const char *key)
{
    return json_object_get_int64(json_get(wanted, key, json_type_int));
}

static int set_owner_and_mode(const char *path, json_object *wanted)
{
    if (chown(path, (uid_t)number_of(wanted, "uid"), (gid_t)number_of(wanted, "gid")) < 0)
        return -1;
    return chmod(path, (mode_t)number_of(wanted, "mode"));
}

static int mount_file(json_object *wanted, size_t index, const char *target, struct buffer *journal)
{
    const char *content = json_get_text(wanted, "content") ?: "";
    SCOPED_FREE char *path = text_format(OWN_FOLDER "/%zu", index);
    SCOPED_FD int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    if (file < 0 || fd_write_all(file, content, strlen(content)) < 0 ||
        set_owner_and_mode(path, wanted) < 0)
        return -1;
    return bind_to(path, target, journal);
}

/* With no volume, it is an empty folder on the scratch disk. */
static int mount_cache(json_object *wanted, size_t index, const char *target,
                       struct buffer *journal)
{
    const char *volume = json_get_text(wanted, "source");
    SCOPED_FREE char *path =
        volume ? text_format("%s/cache", volume) : text_format(BARE_ROOT "/dev/.cache-%zu", index);

    if (mkdir(path, 0700) == 0 ? set_owner_and_mode(path, wanted) < 0 : errno != EEXIST)
        return -1;
    return bind_to(path, target, journal);
}

static int mount_tmpfs(json_object *wanted, const char *target, struct buffer *journal)
{
    const int64_t size = number_of(wanted, "size");
    SCOPED_FREE char *options = size ? text_format("size=%" PRId64, size) : NULL;

    if (make_mount_point(target, true, journal) < 0)
        return -1;
    return mount("tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, options);
}

static int mount_one(json_object *wanted, size_t index, struct buffer *journal)
{
    const char *type = json_get_text(wanted, "type") ?: "";
    const char *target = json_get_text(wanted, "target") ?: "";
    SCOPED_FREE char *source = text_format(BARE_ROOT "%s", json_get_text(wanted, "source") ?: "");
    const int status = !strcmp(type, "file")    ? mount_file(wanted, index, target, journal)
                       : !strcmp(type, "cache") ? mount_cache(wanted, index, target, journal)
                       : !strcmp(type, "tmpfs") ? mount_tmpfs(wanted, target, journal)
                                                : bind_to(source, target, journal);

    return status < 0 ? -1 : note(journal, UNDO_MOUNT, target);
}

/* This comes last, since a mount point may have to be made inside a read-only mount. */
static int finish_one(json_object *wanted)
{
    const char *type = json_get_text(wanted, "type") ?: "";
    const char *volume = strcmp(type, "cache") ? NULL : json_get_text(wanted, "source");

    /* Two mounts may share a volume. The agent's descriptor keeps it, to write it back. */
    if (volume && umount2(volume, MNT_DETACH) == 0 && rmdir(volume) < 0)
        return -1;
    if (!json_get_flag(wanted, "read_only"))
        return 0;
    return mount(NULL, json_get_text(wanted, "target"), NULL, MS_REMOUNT | MS_BIND | MS_RDONLY,
                 NULL);
}

static int fail_to_mount(json_object *wanted, struct error *err)
{
    return fail(err, ERROR_BAD_PATH, "cannot mount %.600s: %s",
                json_get_text(wanted, "target") ?: "", strerror(errno));
}

int build_mounts_add(json_object *request, struct error *err)
{
    json_object *mounts = json_get(request, "mounts", json_type_array);
    SCOPED_BUFFER struct buffer journal = {0};

    if (mkdir(OWN_FOLDER, 0700) < 0 || mkdir(BARE_ROOT, 0700) < 0 ||
        mount("/", BARE_ROOT, NULL, MS_BIND, NULL) < 0 ||
        mount(NULL, BARE_ROOT, NULL, MS_PRIVATE, NULL) < 0)
        return fail_errno(err, "cannot prepare the mounts");
    for (size_t i = 0; i < json_length(mounts); i++) {
        if (mount_one(json_object_array_get_idx(mounts, i), i, &journal) < 0)
            return fail_to_mount(json_object_array_get_idx(mounts, i), err);
    }
    for (size_t i = 0; i < json_length(mounts); i++) {
        if (finish_one(json_object_array_get_idx(mounts, i)) < 0)
            return fail_to_mount(json_object_array_get_idx(mounts, i), err);
    }
    SCOPED_FD int file = open(JOURNAL, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0 || fd_write_all(file, journal.data, journal.size) < 0 ||
        umount2(BARE_ROOT, MNT_DETACH) < 0)
        return fail_errno(err, "cannot finish the mounts");
    return 0;
}

/* Failures are ignored: a folder stays if the command has put something in it. */
bool build_mounts_remove(void)
{
    SCOPED_BUFFER struct buffer journal = {0};
    struct error ignored;

    if (buffer_read_file(&journal, JOURNAL, JOURNAL_SIZE_MAX, &ignored) < 0)
        return false;
    for (size_t end = journal.size; end > 1;) {
        const char *before = memrchr(journal.data, '\0', end - 1);
        const char *entry = before ? before + 1 : journal.data;

        if (*entry == UNDO_MOUNT)
            umount2(entry + 1, MNT_DETACH);
        else
            unlinkat(AT_FDCWD, entry + 1, *entry == UNDO_FOLDER ? AT_REMOVEDIR : 0);
        end = (size_t)(entry - journal.data);
    }
    return true;
}
