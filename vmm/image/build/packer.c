#include "vmm/image/build/packer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pax.h"
#include "vmm/base/room.h"
#include "vmm/base/units.h"
#include "vmm/image/limits.h"

#define BATCH_SIZE (256 * KIB)

/* A folder that is being walked. An ignored one is added only once something in it is kept. */
struct open_folder {
    struct open_folder *parent;
    struct stat info;
    size_t path_length;
    bool is_added;
};

struct packer *packer_new(int output, int cancel, uint64_t size_max)
{
    struct packer *packer = memory_new(1, sizeof(*packer));

    packer->output = output;
    packer->cancel = cancel;
    packer->size_max = size_max ? size_max : IMAGE_SIZE_DEFAULT;
    sha256_begin(&packer->content);
    sha256_begin(&packer->stamp);
    return packer;
}

void packer_free(struct packer **freed)
{
    SCOPED_FREE struct packer *packer = TAKE(*freed);

    if (!packer)
        return;
    buffer_free(&packer->pending);
    tree_links_free(&packer->links);
}

static int flush(struct packer *packer, struct error *err)
{
    struct buffer *pending = &packer->pending;

    if (poll(&(struct pollfd){packer->cancel, POLLIN, 0}, 1, 0) > 0)
        return fail(err, ERROR_INTERRUPTED, "the build was interrupted");
    if (packer->size + pending->size > packer->size_max)
        return fail(err, ERROR_TOO_LARGE, "the files are over %s together: see --max-size",
                    units_format_size(packer->size_max).text);
    if (packer->output < 0)
        sha256_add(&packer->content, pending->data, pending->size);
    else if (room_write_at(packer->output, pending->data, pending->size, packer->size,
                           packer->size) < 0)
        return fail_state_write(err, "cannot write to the image store");
    packer->size += pending->size;
    pending->size = 0;
    return 0;
}

static int drain(void *context, struct error *err)
{
    struct packer *packer = context;

    return packer->pending.size < BATCH_SIZE ? 0 : flush(packer, err);
}

static struct pax_entry entry_for(const struct packer *packer, const char *path,
                                  const struct stat *info)
{
    static const struct buffer no_attributes;
    struct pax_entry entry = {path, *info, .attributes = &no_attributes};

    entry.info.st_uid = entry.info.st_gid = 0;
    if (packer->output < 0)
        entry.info.st_mtime = 0;
    return entry;
}

static void stamp(struct packer *packer, const struct stat *info)
{
    const int64_t facts[] = {(int64_t)info->st_ino, info->st_mode, info->st_ctim.tv_sec,
                             info->st_ctim.tv_nsec, info->st_size};

    sha256_add(&packer->stamp, packer->path.text, packer->path.length + 1);
    sha256_add(&packer->stamp, facts, S_ISDIR(info->st_mode) ? 2 * sizeof(*facts) : sizeof(facts));
}

static void add_folders(struct packer *packer, struct open_folder *folder)
{
    if (!folder || folder->is_added)
        return;
    add_folders(packer, folder->parent);
    SCOPED_FREE char *path = text_copy_n(packer->path.text, folder->path_length);
    const struct pax_entry entry = entry_for(packer, path, &folder->info);
    pax_add_entry(&packer->pending, &entry);
    folder->is_added = true;
}

/* The first part of a path only numbers the source. */
static int fail_to_read(const struct packer *packer, struct error *err)
{
    return fail_errno(err, "cannot read %s", strchr(packer->path.text, '/') + 1);
}

static int add_regular(struct packer *packer, int fd, struct pax_entry *entry, struct error *err)
{
    tree_links_find(&packer->links, &entry->info, entry->path, &entry->hard_link);
    if (entry->hard_link) {
        pax_add_entry(&packer->pending, entry);
        return 0;
    }
    SCOPED_FD int file = open(fd_path(fd).text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return fail_to_read(packer, err);
    return pax_add_file(&packer->pending, entry, file, drain, packer, err);
}

/* The hash is stamped before the file is read, and the tar afterwards. */
static int add_leaf(struct packer *packer, int fd, struct stat *info, struct error *err)
{
    struct pax_entry entry = entry_for(packer, packer->path.text, info);
    char target[PATH_MAX] = "";

    if (S_ISLNK(info->st_mode) && readlinkat(fd, "", target, sizeof(target) - 1) < 0)
        return fail_to_read(packer, err);
    entry.target = *target ? target : NULL;
    if (!S_ISREG(info->st_mode))
        pax_add_entry(&packer->pending, &entry);
    else if (add_regular(packer, fd, &entry, err) < 0)
        return -1;
    if (packer->output >= 0 && fstat(fd, info) < 0)
        return fail_to_read(packer, err);
    stamp(packer, info);
    return drain(packer, err);
}

static int add_entry(struct packer *packer, const struct dockerignore *ignore,
                     const struct context_entry *entry, struct open_folder *parent,
                     struct error *err);

/* What is ignored counts too, or many sources could list one large folder without end. */
static int count_entry(struct packer *packer, struct error *err)
{
    if (++packer->entries > IMAGE_ENTRIES_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are more than %d files", IMAGE_ENTRIES_MAX);
    return 0;
}

static int add_children(struct packer *packer, const struct dockerignore *ignore,
                        const struct context_entry *entry, struct open_folder *folder,
                        struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (tree_list(entry->fd, &listing) < 0)
        return fail_to_read(packer, err);
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        SCOPED_CONTEXT_ENTRY struct context_entry child = {
            .fd = -1, .state = dockerignore_enter(ignore, entry->state, name)};

        if (count_entry(packer, err) < 0)
            return -1;
        if (child.state->is_ignored && !child.state->may_keep_below)
            continue;
        if (!tree_path_enter(&packer->path, name, err))
            return -1;
        child.fd = openat(entry->fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (child.fd < 0 && errno != ENOENT)
            return fail_to_read(packer, err);
        if (child.fd >= 0 && add_entry(packer, ignore, &child, folder, err) < 0)
            return -1;
        tree_path_leave(&packer->path);
    }
    return 0;
}

static int add_entry(struct packer *packer, const struct dockerignore *ignore,
                     const struct context_entry *entry, struct open_folder *parent,
                     struct error *err)
{
    struct open_folder self = {parent, .path_length = packer->path.length};

    if (fstat(entry->fd, &self.info) < 0)
        return fail_to_read(packer, err);
    const mode_t mode = self.info.st_mode;
    if (S_ISSOCK(mode) || S_ISCHR(mode) || S_ISBLK(mode))
        return parent ? 0
                      : fail(err, ERROR_BAD_PATH, "%s is a socket or a device",
                             strchr(packer->path.text, '/') + 1);
    if (!S_ISDIR(mode) && entry->state->is_ignored)
        return 0;
    if (!S_ISDIR(mode)) {
        add_folders(packer, parent);
        return add_leaf(packer, entry->fd, &self.info, err);
    }
    /* The context itself is often private, which says nothing about the files in it. */
    if (!parent && packer->is_whole_context)
        self.info.st_mode = S_IFDIR | 0755;
    if (!parent || !entry->state->is_ignored) {
        add_folders(packer, &self);
        stamp(packer, &self.info);
    }
    return drain(packer, err) < 0 ? -1 : add_children(packer, ignore, entry, &self, err);
}

int packer_add_context(struct packer *packer, const char *name, const struct build_context *context,
                       const char *path, struct error *err)
{
    SCOPED_CONTEXT_ENTRY struct context_entry entry = CONTEXT_ENTRY_NONE;
    const int found = context_find(context, path, &entry, err);

    if (found <= 0)
        return found < 0 ? -1 : fail(err, ERROR_BAD_PATH, "%.600s has left the context", path + 1);
    packer->path = (struct tree_path){0};
    if (!tree_path_enter(&packer->path, name, err))
        return -1;
    packer->is_whole_context = !path[1];
    return add_entry(packer, &context->ignore, &entry, NULL, err);
}

int packer_add_file(struct packer *packer, const char *name, int file, mode_t mode,
                    struct error *err)
{
    struct stat info;

    if (fstat(file, &info) < 0)
        return fail_errno(err, "cannot read %s", name);
    info.st_mode = S_IFREG | mode;
    const struct pax_entry entry = entry_for(packer, name, &info);
    return pax_add_file(&packer->pending, &entry, file, drain, packer, err);
}

int packer_finish(struct packer *packer, struct error *err)
{
    pax_end(&packer->pending);
    return flush(packer, err);
}
