/* Reads a tree from a file system. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/tree.h"

struct walk {
    const struct tree_filter *filter;
    struct tree_sink *sink;
    void *links;
    struct tree_path path;
    char target[PATH_MAX];
    char chunk[FRAME_DATA_MAX];
};

static int visit_child(struct walk *walk, int folder, const char *name, struct error *err);

static int fail_to_read(const struct walk *walk, struct error *err)
{
    return fail_errno(err, "cannot read %s", walk->path.length ? walk->path.text : "it");
}

/* Passes on the hole at *offset, if there is one, and sets *end to where the next begins. */
static int pass_hole(struct walk *walk, int file, off_t size, off_t *offset, off_t *end,
                     struct error *err)
{
    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    off_t data = lseek(file, *offset, SEEK_DATA);

    if (data < 0)
        data = errno == ENXIO ? MAX(size, *offset) : *offset;
    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    off_t hole = lseek(file, data, SEEK_HOLE);
    uint64_t skipped = (uint64_t)(data - *offset);

    *offset = data;
    *end = hole > data ? hole : INT64_MAX;
    return skipped ? walk->sink->data(walk->sink, NULL, skipped, err) : 0;
}

/* Reads to the end, whatever st_size says: files in /proc report 0. */
static int read_file(struct walk *walk, int file, const struct stat *info, struct error *err)
{
    bool sparse = info->st_blocks < info->st_size / 512;
    off_t end = sparse ? 0 : INT64_MAX;

    for (off_t offset = 0;;) {
        if (offset == end && pass_hole(walk, file, info->st_size, &offset, &end, err) < 0)
            return -1;
        size_t wanted = MIN(sizeof(walk->chunk), (size_t)(end - offset));
        ssize_t count = TEMP_FAILURE_RETRY(pread(file, walk->chunk, wanted, offset));
        if (count <= 0)
            return count < 0 ? fail_to_read(walk, err) : 0;
        if (walk->sink->data(walk->sink, walk->chunk, (uint64_t)count, err) < 0)
            return -1;
        offset += count;
    }
}

static int read_folder(struct walk *walk, int folder, struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (tree_list(folder, &listing) < 0)
        return fail_to_read(walk, err);
    for (int i = 0; i < listing.count; i++) {
        const char *name = tree_path_enter(&walk->path, listing.entries[i]->d_name, err);
        if (!name || visit_child(walk, folder, name, err) < 0)
            return -1;
        tree_path_leave(&walk->path);
    }
    return 0;
}

static struct tree_entry describe(const struct walk *walk, const char *name,
                                  const struct stat *info)
{
    return (struct tree_entry){
        .kind = S_ISREG(info->st_mode)   ? ENTRY_FILE
                : S_ISDIR(info->st_mode) ? ENTRY_FOLDER
                : S_ISLNK(info->st_mode) ? ENTRY_SYMLINK
                                         : ENTRY_SPECIAL,
        .path = walk->path.text,
        .name = name,
        .target = "",
        .mode = info->st_mode & ACCESSPERMS,
        .mtime = info->st_mtim,
        .size = S_ISREG(info->st_mode) ? (uint64_t)info->st_size : 0,
    };
}

static int emit(struct walk *walk, const struct tree_entry *entry, int fd, const struct stat *info,
                struct error *err)
{
    if (walk->sink->begin(walk->sink, entry, err) < 0 ||
        (entry->kind == ENTRY_FILE && read_file(walk, fd, info, err) < 0) ||
        (entry->kind == ENTRY_FOLDER && read_folder(walk, fd, err) < 0))
        return -1;
    return walk->sink->end(walk->sink, entry, err) < 0 ? -1 : 0;
}

static int visit_child(struct walk *walk, int folder, const char *name, struct error *err)
{
    SCOPED_FD int fd = -1;
    const char *first = NULL;
    struct stat info;

    if (fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : fail_to_read(walk, err);
    struct tree_entry entry = describe(walk, name, &info);
    if (tree_excludes(walk->filter, &entry))
        return 0;
    if (walk->filter->skip_git && !strcasecmp(name, ".git"))
        entry.kind = ENTRY_GIT;
    if (walk->filter->omits && walk->filter->omits(walk->filter->context, folder, &entry))
        return 0;
    if (tree_entry_is_name_only(&entry))
        return emit(walk, &entry, -1, &info, err);
    if (!walk->filter->split_links)
        tree_links_find(&walk->links, &info, entry.path, &first);

    if (first) {
        entry.kind = ENTRY_HARD_LINK;
        entry.target = first;
    } else if (entry.kind == ENTRY_SYMLINK) {
        ssize_t length = readlinkat(folder, name, walk->target, sizeof(walk->target) - 1);
        if (length < 0)
            return fail_to_read(walk, err);
        walk->target[length] = '\0';
        entry.target = walk->target;
    } else {
        fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
        if (fd < 0)
            return fail_to_read(walk, err);
    }
    return emit(walk, &entry, fd, &info, err);
}

int tree_walk(int root, const struct tree_filter *filter, struct tree_sink *sink, struct error *err)
{
    SCOPED_FREE struct walk *walk = memory_new(1, sizeof(*walk));
    struct stat info;

    walk->filter = filter;
    walk->sink = sink;
    if (fstat(root, &info) < 0)
        return fail_to_read(walk, err);
    struct tree_entry entry = describe(walk, "", &info);
    if (entry.kind != ENTRY_FILE && entry.kind != ENTRY_FOLDER)
        return fail(err, ERROR_BAD_PATH, "it is neither a file nor a folder");

    int status = emit(walk, &entry, root, &info, err);
    tree_links_free(&walk->links);
    return status;
}
