/* File calls within one volume. Its root stands for "/", in paths and in links, so nothing else of
 * the guest can be reached. They run in a child of the agent, and fail with errno. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "guest-agent/files/file_call.h"
#include "guest-agent/volumes/volumes.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/random.h"
#include "vmm/protocol/tree.h"

/* The owner of what is made without one: "user", in the images that ship. */
#define USUAL_OWNER 1000
#define WALK_DESCRIPTORS 32

struct call {
    struct link *link;
    json_object *request;
    bool force;
    int root;
    char path[PATH_MAX];
    int parent;
    const char *name; /* in `parent`; "." for the root */
};

static int open_within(int root, const char *path, int flags)
{
    struct open_how how = {.flags = (unsigned)(flags | O_CLOEXEC),
                           .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_XDEV};

    return (int)syscall(SYS_openat2, root, path, &how, sizeof(how));
}

static int send_frame(struct call *call, uint32_t type, const void *data, size_t size)
{
    struct error ignored;

    errno = EIO;
    return link_send(call->link, type, data, size, &ignored);
}

static int send_entry(struct call *call, int folder, const char *name, const char *path)
{
    SCOPED_JSON json_object *entry = json_new_object();
    char target[PATH_MAX] = "";
    struct stat info;
    size_t size;

    if (fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    const struct timespec *times[] = {&info.st_atim, &info.st_mtim, &info.st_ctim};
    for (size_t i = 0; i < ARRAY_LEN(times); i++)
        json_set_int(entry, ((const char *[]){"atime", "mtime", "ctime"})[i],
                     times[i]->tv_sec * 1000 + times[i]->tv_nsec / MILLISECOND);
    json_set_text(entry, "path", path);
    json_set_int(entry, "mode", info.st_mode);
    json_set_int(entry, "size", info.st_size);
    json_set_int(entry, "uid", info.st_uid);
    json_set_int(entry, "gid", info.st_gid);
    if (S_ISLNK(info.st_mode) && readlinkat(folder, name, target, sizeof(target) - 1) > 0)
        json_set_text(entry, "target", target);
    const char *text = json_format(entry, false, &size);
    return send_frame(call, FRAME_ITEM, text, size);
}

static int64_t number_or(const struct call *call, const char *key, int64_t otherwise)
{
    int64_t number;

    return json_get_int(call->request, key, 0, UINT32_MAX - 1, &number) ? number : otherwise;
}

/* Sets the owner and the mode that the request has, or else those of `usual`. */
static int set_attributes(const struct call *call, int fd, const struct stat *usual)
{
    if (fchownat(fd, "", (uid_t)number_or(call, "uid", usual->st_uid),
                 (gid_t)number_or(call, "gid", usual->st_gid), AT_EMPTY_PATH) < 0)
        return -1;
    return chmod(fd_path(fd).text, (mode_t)number_or(call, "mode", usual->st_mode) & ALLPERMS);
}

/* Opens the folder that holds `path`. With `makes`, makes those that are missing. */
static int open_parent(const struct call *call, const char *path, bool makes)
{
    SCOPED_FREE char *above = text_copy_n(path, MAX((size_t)(pathname_last(path) - path - 1), 1));
    const int parent = open_within(call->root, above, O_RDONLY | O_DIRECTORY);

    if (parent >= 0 || errno != ENOENT || !makes || !above[1])
        return parent;
    SCOPED_FD int next = open_parent(call, above, true);
    if (next < 0 || mkdirat(next, pathname_last(above), 0755) < 0 ||
        fchownat(next, pathname_last(above), (uid_t)number_or(call, "uid", USUAL_OWNER),
                 (gid_t)number_or(call, "gid", USUAL_OWNER), AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    return open_within(call->root, above, O_RDONLY | O_DIRECTORY);
}

static int stat_path(struct call *call)
{
    return send_entry(call, call->parent, call->name, call->path);
}

/* What is removed meanwhile is left out. */
static int list_folder(struct call *call, int folder, const char *path, int64_t depth)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (tree_list(folder, &listing) < 0)
        return -1;
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        SCOPED_FREE char *below = text_format("%s/%s", path[1] ? path : "", name);

        errno = ENAMETOOLONG;
        if ((strlen(below) >= PATH_MAX || send_entry(call, folder, name, below) < 0) &&
            errno != ENOENT)
            return -1;
        SCOPED_FD int inner =
            depth > 1 ? open_within(folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW) : -1;
        if (inner >= 0 && list_folder(call, inner, below, depth - 1) < 0)
            return -1;
    }
    return 0;
}

static int list(struct call *call)
{
    SCOPED_FD int folder = open_within(call->root, call->path, O_RDONLY | O_DIRECTORY);

    return folder < 0 ? -1 : list_folder(call, folder, call->path, number_or(call, "depth", 1));
}

static int read_file(struct call *call)
{
    SCOPED_FD int fd = open_within(call->root, call->path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    SCOPED_FREE char *piece = memory_new(FRAME_DATA_MAX, 1);
    struct stat info;
    ssize_t size;

    if (fd < 0 || fstat(fd, &info) < 0)
        return -1;
    errno = S_ISDIR(info.st_mode) ? EISDIR : EINVAL;
    if (!S_ISREG(info.st_mode))
        return -1;
    while ((size = read(fd, piece, FRAME_DATA_MAX)) > 0) {
        if (send_frame(call, FRAME_DATA, piece, (size_t)size) < 0)
            return -1;
    }
    return (int)size;
}

static int receive_content(struct call *call, int fd)
{
    struct error ignored;
    struct frame frame;

    while (link_receive(call->link, &frame, &ignored) == 0) {
        if (frame.type != FRAME_DATA)
            return fsync(fd);
        if (fd_write_all(fd, frame.data, frame.size) < 0)
            return -1;
    }
    errno = EIO;
    return -1;
}

/* The file gets its name only once it is whole. One that it replaces gives it its attributes. */
static int write_file(struct call *call)
{
    struct stat old = {.st_uid = USUAL_OWNER, .st_gid = USUAL_OWNER, .st_mode = 0644};
    struct stat found;
    char staged[18] = ".";

    if (fstatat(call->parent, call->name, &found, AT_SYMLINK_NOFOLLOW) == 0) {
        errno = EEXIST;
        if (!call->force || S_ISDIR(found.st_mode))
            return -1;
        old = S_ISREG(found.st_mode) ? found : old;
    }
    SCOPED_FD int fd = openat(call->parent, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    random_hex(staged + 1, sizeof(staged) - 2);
    if (fd < 0 || receive_content(call, fd) < 0 || set_attributes(call, fd, &old) < 0 ||
        linkat(fd, "", call->parent, call->force ? staged : call->name, AT_EMPTY_PATH) < 0)
        return -1;
    if (!call->force || renameat(call->parent, staged, call->parent, call->name) == 0)
        return 0;
    const int cause = errno;
    unlinkat(call->parent, staged, 0);
    errno = cause;
    return -1;
}

static int make_folder(struct call *call)
{
    const struct stat usual = {.st_uid = USUAL_OWNER, .st_gid = USUAL_OWNER, .st_mode = 0755};
    const bool made = mkdirat(call->parent, call->name, 0700) == 0;

    if (!made && (errno != EEXIST || !call->force))
        return -1;
    SCOPED_FD int folder = open_within(call->root, call->path, O_PATH | O_DIRECTORY);
    if (folder < 0)
        errno = EEXIST;
    return folder < 0 ? -1 : made ? set_attributes(call, folder, &usual) : 0;
}

static int change(struct call *call)
{
    SCOPED_FD int fd = open_within(call->root, call->path, O_PATH);
    struct stat info;

    return fd < 0 || fstat(fd, &info) < 0 ? -1 : set_attributes(call, fd, &info);
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *position)
{
    (void)info, (void)kind, (void)position;
    return remove(path);
}

static int remove_tree(struct call *call)
{
    errno = EBUSY;
    if (!call->path[1] || fchdir(call->parent) < 0)
        return -1;
    return nftw(call->name, remove_one, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static const struct kind {
    const char *name;
    int (*serve)(struct call *call);
    bool writes;
    bool has_entry; /* the entry is sent after `serve` */
} kinds[] = {
    {"stat", stat_path, false, false},    {"list", list, false, false},
    {"read", read_file, false, false},    {"write", write_file, true, true},
    {"change", change, true, true},       {"make_folder", make_folder, true, true},
    {"remove", remove_tree, true, false},
};

int volume_file_serve(struct link *link, json_object *request, struct error *err)
{
    struct call call = {link, request, json_get_flag(request, "force"),
                        .root = volumes_root(json_get_text(request, "volume"))};
    const char *name = json_get_text(request, "call");
    const char *path = json_get_text(request, "path");
    const struct kind *kind = kinds;

    while (kind < kinds + ARRAY_LEN(kinds) && (!name || strcmp(name, kind->name) != 0))
        kind++;
    if (kind == kinds + ARRAY_LEN(kinds) || call.root < 0)
        return fail(err, ERROR_BAD_REQUEST, "there is no such file call or volume");
    if (!path || !pathname_fold("/", path, call.path))
        return fail(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
    SCOPED_FD int parent = call.parent = open_parent(&call, call.path, call.force);
    call.name = call.path[1] ? pathname_last(call.path) : ".";
    if (parent < 0 || kind->serve(&call) < 0 || (kind->writes && syncfs(call.root) < 0) ||
        (kind->has_entry && stat_path(&call) < 0)) {
        errno = errno == ENOTDIR ? ENOENT : errno;
        return file_call_fail(err, kind->writes ? "change" : "read", call.path);
    }
    return link_send(link, FRAME_DONE, NULL, 0, err);
}
