#include "vmm/protocol/tree_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/protocol/symlink_check.h"

#define NEW_FILE (O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC)

struct link_folder {
    char *path;
    mode_t mode;
    struct timespec mtime;
};

/* The static functions here fail with errno. */

static int innermost(const struct tree_writer *writer)
{
    return writer->depth ? writer->folders[writer->depth - 1].fd : writer->to.parent;
}

static bool in_new_folder(const struct tree_writer *writer)
{
    return writer->depth > 0 && writer->folders[writer->depth - 1].made;
}

static const char *name_of(const struct tree_writer *writer, const struct tree_entry *entry)
{
    return *entry->path ? entry->name : writer->to.name;
}

static int skip_entry(struct tree_writer *writer, const struct tree_entry *entry,
                      enum skip_reason reason)
{
    skip_list_add(writer->to.skipped, entry->path, reason);
    return TREE_LEFT_OUT;
}

static void set_failure(struct tree_writer *writer, const char *path, const char *cause)
{
    if (!writer->failure.code)
        error_set(&writer->failure, room_ran_out(errno) ? ERROR_DISK_FULL : ERROR_WRITE_FAILED,
                  "cannot write %s: %s", *path ? path : "it", cause);
}

/* The failure of the root is that of the whole copy, so it is not listed as skipped too. */
static void note_failure(struct tree_writer *writer, const struct tree_entry *entry)
{
    set_failure(writer, entry->path,
                errno == EISDIR    ? "a folder is in the way"
                : errno == ENOTDIR ? "a file or a link is in the way"
                                   : strerror(errno));
    if (*entry->path)
        skip_entry(writer, entry, SKIP_WRITE_FAILED);
}

static bool entry_exists(int folder, const char *name, struct stat *info)
{
    return fstatat(folder, name, info, AT_SYMLINK_NOFOLLOW) == 0;
}

int tree_open_parent(int folder, const char *path, bool make, const char **name)
{
    SCOPED_FD int parent = openat(folder, ".", O_PATH | O_CLOEXEC);
    const char *slash;

    while (parent >= 0 && (slash = strchr(path, '/'))) {
        SCOPED_FREE char *part = text_copy_n(path, (size_t)(slash - path));
        SCOPED_FD int outer = fd_take(&parent);

        if (make && mkdirat(outer, part, ACCESSPERMS) < 0 && errno != EEXIST)
            return -1;
        parent = openat(outer, part, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        path = slash + 1;
    }
    *name = path;
    return fd_take(&parent);
}

static int choose_temporary(struct tree_writer *writer)
{
    uint64_t random;

    if (getrandom(&random, sizeof(random), 0) != sizeof(random))
        return -1;
    snprintf(writer->temporary, sizeof(writer->temporary), ".mayfly-%016" PRIx64, random);
    return 0;
}

static void drop_unfinished(struct tree_writer *writer)
{
    fd_close(&writer->file);
    if (*writer->temporary)
        unlinkat(innermost(writer), writer->temporary, 0);
    *writer->temporary = '\0';
}

static int rename_temporary(struct tree_writer *writer, const char *name)
{
    if (renameat(innermost(writer), writer->temporary, innermost(writer), name) < 0)
        return -1;
    *writer->temporary = '\0';
    return 0;
}

static int apply_metadata(const struct tree_writer *writer, int fd, const struct tree_entry *entry)
{
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, entry->mtime};
    mode_t mode = writer->to.guarded ? entry->mode & ~(mode_t)S_IWOTH : entry->mode;

    if (writer->to.set_owner && fchown(fd, writer->to.uid, writer->to.gid) < 0)
        return -1;
    /* Some file systems have no modes to set. */
    if (fchmod(fd, mode) < 0 && errno != EPERM && errno != EOPNOTSUPP)
        return -1;
    return futimens(fd, times);
}

static int open_folder(struct tree_writer *writer, const char *name)
{
    int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC | (writer->to.guarded ? O_NOFOLLOW : 0);
    bool made = mkdirat(innermost(writer), name, S_IRWXU) == 0;
    int fd = made || errno == EEXIST ? openat(innermost(writer), name, flags) : -1;

    if (fd >= 0)
        writer->folders[writer->depth++] = (struct open_folder){fd, made, writer->links.size};
    return fd < 0 ? -1 : 0;
}

static int close_folder(struct tree_writer *writer, const struct tree_entry *entry)
{
    struct open_folder folder = writer->folders[--writer->depth];
    SCOPED_FD int fd = folder.fd;

    if (!folder.made)
        return 0;
    if (writer->links.size > folder.links_before) {
        const struct link_folder deferred = {text_copy(entry->path), entry->mode, entry->mtime};

        buffer_append(&writer->link_folders, &deferred, sizeof(deferred));
        return 0;
    }
    if (entry->unwanted && unlinkat(innermost(writer), name_of(writer, entry), AT_REMOVEDIR) == 0)
        return TREE_LEFT_OUT;
    return apply_metadata(writer, fd, entry);
}

static int open_file(struct tree_writer *writer, const struct tree_entry *entry)
{
    const mode_t mode = S_IRUSR | S_IWUSR;
    const char *name = name_of(writer, entry);
    int folder = innermost(writer);

    writer->current = entry;
    writer->offset = 0;
    writer->ends_in_hole = false;
    if (!strcmp(name, ".")) {
        errno = EISDIR;
    } else if (writer->to.guarded) {
        if (choose_temporary(writer) == 0)
            writer->file = openat(folder, writer->temporary, NEW_FILE, mode);
    } else {
        writer->file = openat(folder, name, NEW_FILE, mode);
        if (writer->file < 0 && errno == EEXIST && unlinkat(folder, name, 0) == 0)
            writer->file = openat(folder, name, NEW_FILE, mode);
    }
    return writer->file < 0 ? -1 : 0;
}

/* Creates a hard or symbolic link as `name`. Fails if that name exists. */
static int make_link(struct tree_writer *writer, const struct tree_entry *entry, const char *name)
{
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, entry->mtime};
    int folder = innermost(writer);

    if (entry->kind == ENTRY_HARD_LINK) {
        const char *first;
        SCOPED_FD int parent =
            tree_open_parent(writer->folders[0].fd, entry->target, false, &first);
        return parent < 0 ? -1 : linkat(parent, first, folder, name, 0);
    }
    if (symlinkat(entry->target, folder, name) < 0 ||
        (writer->to.set_owner &&
         fchownat(folder, name, writer->to.uid, writer->to.gid, AT_SYMLINK_NOFOLLOW) < 0))
        return -1;
    return utimensat(folder, name, times, AT_SYMLINK_NOFOLLOW);
}

/* Waits for writeback, since a write can fail long after the call returned. Files within a folder
 * use sync_file_range(): fsync also flushes the disk's cache, which is too slow to repeat for
 * each. */
static int await_writes(const struct tree_writer *writer)
{
    const unsigned flags =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    const int status =
        writer->depth ? sync_file_range(writer->file, 0, 0, flags) : fsync(writer->file);

    return status < 0 && errno != EINVAL && errno != ENOSYS ? -1 : 0;
}

/* Returns 0 if a guarded copy may replace whatever has `entry`'s name. */
static int check_replacement(struct tree_writer *writer, const struct tree_entry *entry)
{
    const struct tree_destination *to = &writer->to;
    struct stat old;

    if (!entry_exists(innermost(writer), name_of(writer, entry), &old))
        return errno == ENOENT ? 0 : -1;
    if (to->is_other_output && to->is_other_output(to->context, entry->path)) {
        errno = EEXIST;
        set_failure(writer, entry->path, "another output went there: give each a place of its own");
        return -1;
    }
    if (to->keep_existing && !S_ISDIR(old.st_mode))
        return skip_entry(writer, entry, SKIP_RUN_FAILED);
    errno = EEXIST;
    if (entry->kind == ENTRY_SYMLINK && !S_ISLNK(old.st_mode))
        return -1;
    return entry->kind == ENTRY_FILE ? await_writes(writer) : 0;
}

static int publish(struct tree_writer *writer, const struct tree_entry *entry)
{
    const char *name = name_of(writer, entry);
    const int status = writer->to.guarded ? check_replacement(writer, entry) : 0;

    if (status != 0)
        return status;
    if (!*writer->temporary) {
        if (make_link(writer, entry, name) == 0)
            return 0;
        if (errno != EEXIST || choose_temporary(writer) < 0 ||
            make_link(writer, entry, writer->temporary) < 0)
            return -1;
    }
    return rename_temporary(writer, name);
}

static int close_file(struct tree_writer *writer, const struct tree_entry *entry)
{
    if ((writer->ends_in_hole && ftruncate(writer->file, (off_t)writer->offset) < 0) ||
        apply_metadata(writer, writer->file, entry) < 0)
        return -1;
    if (!writer->to.guarded)
        return 0;
    /* NFS and FUSE report failed writes at each close, and await_writes() needs the file open. */
    const int copy = fcntl(writer->file, F_DUPFD_CLOEXEC, 0);
    return copy < 0 || close(copy) < 0 ? -1 : publish(writer, entry);
}

static int defer_link(struct tree_writer *writer, const struct tree_entry *entry)
{
    if (writer->root.fd < 0) {
        writer->root = writer->folders[0];
        writer->root.fd = fcntl(writer->root.fd, F_DUPFD_CLOEXEC, 0);
    }
    if (writer->root.fd < 0)
        return -1;
    const struct new_symlink link = {text_copy(entry->path), text_copy(entry->target),
                                     .mtime = entry->mtime};
    buffer_append(&writer->links, &link, sizeof(link));
    return 0;
}

/* No folder is open by now, so the link's parent goes in folders[0]. */
static void make_deferred_link(struct tree_writer *writer, struct new_symlink *link)
{
    struct tree_entry entry = {ENTRY_SYMLINK, link->path, .target = link->target,
                               .mtime = link->mtime};

    if (link->refused) {
        skip_entry(writer, &entry, SKIP_LINK_LEADS_OUT);
        return;
    }
    SCOPED_FD int parent = tree_open_parent(writer->root.fd, link->path, false, &entry.name);
    writer->folders[writer->depth++] = (struct open_folder){.fd = parent};
    const int status = parent < 0 ? -1 : publish(writer, &entry);
    if (status < 0)
        note_failure(writer, &entry);
    link->made = status == 0;
    drop_unfinished(writer);
    writer->depth--;
}

static void remove_made_link(struct tree_writer *writer, const struct new_symlink *link)
{
    const char *name;
    SCOPED_FD int parent = tree_open_parent(writer->root.fd, link->path, false, &name);

    if (parent < 0 || unlinkat(parent, name, 0) < 0)
        set_failure(writer, link->path, strerror(errno));
    else
        skip_list_add(writer->to.skipped, link->path, SKIP_LINK_LEADS_OUT);
}

static void finish_deferred_folder(struct tree_writer *writer, const struct link_folder *folder)
{
    const struct tree_entry entry = {.mode = folder->mode, .mtime = folder->mtime};
    const char *name;
    SCOPED_FD int parent =
        tree_open_parent(writer->root.fd, *folder->path ? folder->path : ".", false, &name);
    SCOPED_FD int fd =
        parent < 0 ? -1 : openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

    if (fd < 0 || apply_metadata(writer, fd, &entry) < 0)
        set_failure(writer, folder->path, strerror(errno));
}

static void make_deferred_links(struct tree_writer *writer)
{
    struct new_symlink *links = (struct new_symlink *)writer->links.data;
    struct link_folder *folders = (struct link_folder *)writer->link_folders.data;
    const size_t count = writer->links.size / sizeof(*links);

    symlinks_check(writer->root.fd, !writer->root.made, links, count);
    for (size_t i = 0; i < count; i++)
        make_deferred_link(writer, &links[i]);
    if (count > 0 && !writer->root.made)
        symlinks_check_made(writer->root.fd, links, count);
    for (size_t i = 0; i < count; i++) {
        if (links[i].made && links[i].refused)
            remove_made_link(writer, &links[i]);
        free(links[i].path);
        free(links[i].target);
    }
    for (size_t i = 0; i < writer->link_folders.size / sizeof(*folders); i++) {
        finish_deferred_folder(writer, &folders[i]);
        free(folders[i].path);
    }
    buffer_free(&writer->links);
    buffer_free(&writer->link_folders);
    fd_close(&writer->root.fd);
}

bool tree_is_git_data(int folder, const char *name)
{
    struct stat info;
    struct stat git;

    if (!entry_exists(folder, name, &info))
        return false;
    /* Some file systems take other spellings for the same name. */
    if (!strcasecmp(name, ".git") || (entry_exists(folder, ".git", &git) &&
                                      git.st_dev == info.st_dev && git.st_ino == info.st_ino))
        return true;
    SCOPED_FD int inner = openat(folder, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    return inner >= 0 && entry_exists(inner, "HEAD", &info) &&
           entry_exists(inner, "objects", &info) && entry_exists(inner, "refs", &info);
}

/* Fails for an entry that the host must not get, though nothing in the file system prevents it. */
static int check_guards(const struct tree_writer *writer, const struct tree_entry *entry)
{
    struct stat info;

    if (!writer->to.guarded)
        return 0;
    /* Refuse a new .git in an existing subfolder: Git would obey it the next time that the user
     * worked there. */
    errno = EPERM;
    if (writer->depth > 1 && !in_new_folder(writer) && !strcasecmp(entry->name, ".git"))
        return -1;
    if (!in_new_folder(writer) || !entry_exists(innermost(writer), name_of(writer, entry), &info))
        return 0;
    /* The name belongs to an earlier entry of this copy, on a file system that ignores case. */
    errno = EEXIST;
    return -1;
}

static int write_begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct tree_writer *writer = CONTAINER_OF(sink, struct tree_writer, sink);
    const char *name = name_of(writer, entry);

    (void)err;
    if (writer->skipping || tree_entry_is_name_only(entry)) {
        writer->skipping++;
    } else if (writer->to.guarded && !in_new_folder(writer) &&
               tree_is_git_data(innermost(writer), name)) {
        skip_entry(writer, entry, SKIP_GIT_DATA);
        writer->skipping = 1;
    } else if (check_guards(writer, entry) < 0 ||
               (entry->kind == ENTRY_FOLDER && open_folder(writer, name) < 0) ||
               (entry->kind == ENTRY_FILE && open_file(writer, entry) < 0)) {
        note_failure(writer, entry);
        *writer->temporary = '\0';
        writer->skipping = 1;
    }
    return 0;
}

static int write_data(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    struct tree_writer *writer = CONTAINER_OF(sink, struct tree_writer, sink);

    (void)err;
    if (writer->skipping)
        return 0;
    if (data && fd_write_at(writer->file, data, size, writer->offset) < 0) {
        note_failure(writer, writer->current);
        drop_unfinished(writer);
        writer->skipping = 1;
    }
    writer->offset += size;
    writer->ends_in_hole = !data;
    return 0;
}

static int write_end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct tree_writer *writer = CONTAINER_OF(sink, struct tree_writer, sink);
    int status;

    (void)err;
    if (writer->skipping) {
        writer->skipping--;
        return TREE_LEFT_OUT;
    }
    if (entry->kind == ENTRY_FOLDER)
        status = close_folder(writer, entry);
    else if (entry->unwanted)
        status = TREE_LEFT_OUT;
    else if (entry->kind == ENTRY_SYMLINK && writer->to.guarded)
        status = defer_link(writer, entry);
    else
        status = entry->kind == ENTRY_FILE ? close_file(writer, entry) : publish(writer, entry);
    if (status < 0)
        note_failure(writer, entry);
    drop_unfinished(writer);
    return status == 0 ? 0 : TREE_LEFT_OUT;
}

void tree_writer_init(struct tree_writer *writer, const struct tree_destination *to)
{
    *writer = (struct tree_writer){
        .sink = {write_begin, write_data, write_end}, .to = *to, .file = -1, .root.fd = -1};
}

int tree_writer_finish(struct tree_writer *writer, int status, struct error *err)
{
    drop_unfinished(writer);
    while (writer->depth > 0)
        fd_close(&writer->folders[--writer->depth].fd);
    make_deferred_links(writer);
    if (status < 0 || !writer->failure.code)
        return status;
    *err = writer->failure;
    return -1;
}
