/*
 * /var/lib, as a plain folder of the scratch disk. Container engines keep their overlays' upper
 * folders there, and the kernel refuses an upper folder that is itself on overlayfs, as / is.
 *
 * Nothing large is copied. Of the image's entries in /var/lib, links, small files and trees of
 * empty folders are made again. Every other entry is mounted in from the root file system.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/tree.h"

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
#define PLAIN_FOLDER "lib"
/* With more entries than this, /var/lib stays part of the root file system. */
#define ENTRIES_MAX 128
/* Limits on copying one entry. They keep the copies within the smallest scratch disk. */
#define COPIED_BYTES_MAX (16 * KIB)
#define COPIED_FOLDERS_MAX 8
/* Marks a placeholder on the scratch disk, so that a later boot from that disk covers it again. */
#define MOUNT_MARK "trusted.mayfly.mount"

/* Set while the plain folder is mounted. */
static bool is_mounted;

static bool holds_only_folders(int parent, const char *name, int *folders_left)
{
    SCOPED_FD int folder = openat(parent, name, FOLDER_FLAGS);
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (folder < 0 || --*folders_left < 0 || flistxattr(folder, NULL, 0) > 0 ||
        tree_list(folder, &listing) < 0)
        return false;
    for (int i = 0; i < listing.count; i++) {
        if (!holds_only_folders(folder, listing.entries[i]->d_name, folders_left))
            return false;
    }
    return true;
}

static bool is_copied(int parent, const char *name, const struct stat *info)
{
    int folders_left = COPIED_FOLDERS_MAX;

    if (!S_ISREG(info->st_mode))
        return !S_ISDIR(info->st_mode) || holds_only_folders(parent, name, &folders_left);
    SCOPED_FD int file = openat(parent, name, O_RDONLY | O_CLOEXEC);
    return info->st_size <= (off_t)COPIED_BYTES_MAX && info->st_nlink == 1 &&
           flistxattr(file, NULL, 0) <= 0;
}

static int copy_metadata(int parent, const char *name, const struct stat *info)
{
    const struct timespec times[] = {info->st_atim, info->st_mtim};

    if (fchownat(parent, name, info->st_uid, info->st_gid, AT_SYMLINK_NOFOLLOW) < 0 ||
        (!S_ISLNK(info->st_mode) && fchmodat(parent, name, info->st_mode & ALLPERMS, 0) < 0))
        return -1;
    return utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
}

static int make_empty(int parent, const char *name, const struct stat *info)
{
    return S_ISDIR(info->st_mode) ? mkdirat(parent, name, 0700)
                                  : mknodat(parent, name, info->st_mode, info->st_rdev);
}

static int make_placeholder(int parent, const char *name, const struct stat *info)
{
    SCOPED_FD int fd =
        make_empty(parent, name, info) < 0 ? -1 : openat(parent, name, O_RDONLY | O_CLOEXEC);

    return fd < 0 ? -1 : fsetxattr(fd, MOUNT_MARK, "", 0, 0);
}

static int copy_entries(int from, int to);

static int copy_entry(int from, int to, const char *name, const struct stat *info)
{
    if (S_ISLNK(info->st_mode)) {
        char target[PATH_MAX] = "";
        return readlinkat(from, name, target, sizeof(target) - 1) < 0 ? -1
                                                                      : symlinkat(target, to, name);
    }
    if (make_empty(to, name, info) < 0)
        return -1;
    if (!S_ISDIR(info->st_mode) && !S_ISREG(info->st_mode))
        return 0;
    SCOPED_FD int source = openat(from, name, O_RDONLY | O_CLOEXEC);
    SCOPED_FD int copy = openat(to, name, O_CLOEXEC | (S_ISDIR(info->st_mode) ? 0 : O_WRONLY));
    if (S_ISDIR(info->st_mode))
        return copy_entries(source, copy);
    return sendfile(copy, source, NULL, COPIED_BYTES_MAX) == info->st_size ? 0 : -1;
}

/* Gives each entry of the folder `from` a copy or a placeholder in `to`. */
static int copy_entries(int from, int to)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (tree_list(from, &listing) < 0)
        return -1;
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        struct stat info;

        if (fstatat(from, name, &info, AT_SYMLINK_NOFOLLOW) < 0 ||
            (is_copied(from, name, &info) ? copy_entry(from, to, name, &info)
                                          : make_placeholder(to, name, &info)) < 0 ||
            copy_metadata(to, name, &info) < 0)
            return -1;
    }
    return 0;
}

static int make_plain_folder(int scratch, int original)
{
    struct stat info;

    if (mkdirat(scratch, PLAIN_FOLDER, 0700) < 0)
        return -1;
    SCOPED_FD int folder = openat(scratch, PLAIN_FOLDER, FOLDER_FLAGS);
    if (fstat(original, &info) < 0 || copy_entries(original, folder) < 0)
        return -1;
    return copy_metadata(scratch, PLAIN_FOLDER, &info);
}

/* Mounts the entry `name` of `from` on the descriptor `target`. Returns the new mount. */
static int bind_on(int from, const char *name, int target)
{
    SCOPED_FD int tree = open_tree(from, name, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);

    if (tree < 0 ||
        move_mount(tree, "", target, "", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH) < 0)
        return -1;
    return fd_take(&tree);
}

static int cover_placeholder(int original, int plain, const char *name)
{
    struct stat info;

    if (fstatat(plain, name, &info, AT_SYMLINK_NOFOLLOW) < 0 ||
        (!S_ISDIR(info.st_mode) && !S_ISREG(info.st_mode)))
        return 0;
    SCOPED_FD int entry = openat(plain, name, O_RDONLY | O_CLOEXEC);
    if (fgetxattr(entry, MOUNT_MARK, NULL, 0) < 0)
        return 0;
    SCOPED_FD int mounted = bind_on(original, name, entry);
    return mounted < 0 ? -1 : 0;
}

int var_lib_mount(int scratch, bool is_new, struct error *err)
{
    if (!is_new && faccessat(scratch, PLAIN_FOLDER, F_OK, 0) < 0)
        return 0;
    /* Since the first boot, the sandbox may have moved /var and left a link to it. */
    const struct open_how how = {.flags = is_new ? FOLDER_FLAGS : FOLDER_FLAGS & ~O_NOFOLLOW,
                                 .resolve = is_new ? RESOLVE_NO_SYMLINKS : 0};
    SCOPED_FD int original = (int)syscall(SYS_openat2, AT_FDCWD, "/var/lib", &how, sizeof(how));
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (original < 0 || tree_list(original, &listing) < 0 ||
        (is_new && listing.count > ENTRIES_MAX))
        return 0;
    SCOPED_FD int plain = is_new && make_plain_folder(scratch, original) < 0
                              ? -1
                              : bind_on(scratch, PLAIN_FOLDER, original);
    if (plain < 0)
        return fail_errno(err, "cannot put /var/lib on the scratch disk");
    is_mounted = true;
    for (int i = 0; i < listing.count; i++) {
        if (cover_placeholder(original, plain, listing.entries[i]->d_name) < 0)
            return fail_errno(err, "cannot mount the image's part of /var/lib");
    }
    return 0;
}

int var_lib_unmount(struct error *err)
{
    if (is_mounted && umount2("/var/lib", MNT_DETACH) < 0)
        return fail_errno(err, "cannot return /var/lib to the root file system");
    is_mounted = false;
    return 0;
}
