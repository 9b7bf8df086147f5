/*
 * The root file system's changes as an OCI layer (image-spec, layer.md). Overlayfs's upper folder
 * says what changed, and the merged view says what it is now.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "guest-agent/files/transfer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pax.h"
#include "vmm/protocol/tree.h"

#define WHITEOUT_PREFIX ".wh."
#define OPAQUE_MARKER ".wh..wh..opq"
#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)

/* Small files gather until there is this much to send. */
#define BATCH_SIZE (64 * KIB)

struct layer {
    struct link *link;
    json_object *omit;
    struct buffer pending;
    struct tree_path path;
    void *links;
    char names[XATTR_LIST_MAX];
    char chunk[XATTR_SIZE_MAX];
};

/* One folder, in both views. */
struct folder {
    int upper; /* or -1, if it is sent whole and has no changes of its own */
    int merged;
    bool is_whole; /* all that it holds is sent, and not only the changes */
};

static int add_children(struct layer *layer, const struct folder *folder, struct error *err);

static int fail_at(const struct layer *layer, struct error *err)
{
    return fail_errno(err, "cannot read /%s", layer->path.text);
}

static int send_pending(struct layer *layer, size_t threshold, struct error *err)
{
    struct buffer *pending = &layer->pending;

    if (pending->size < threshold)
        return 0;
    for (size_t sent = 0; sent < pending->size; sent += FRAME_DATA_MAX) {
        size_t size = MIN(pending->size - sent, FRAME_DATA_MAX);
        if (link_send(layer->link, FRAME_DATA, pending->data + sent, size, err) < 0)
            return -1;
    }
    pending->size = 0;
    return 0;
}

/* An empty file in the current folder. */
static int add_marker(struct layer *layer, const char *prefix, const char *name, struct error *err)
{
    char marker[NAME_MAX + sizeof(WHITEOUT_PREFIX)];
    const struct pax_entry entry = {
        .path = layer->path.text, .info.st_mode = S_IFREG, .attributes = &(struct buffer){0}};

    snprintf(marker, sizeof(marker), "%s%s", prefix, name);
    if (!tree_path_enter(&layer->path, marker, err))
        return -1;
    pax_add_entry(&layer->pending, &entry);
    tree_path_leave(&layer->path);
    return send_pending(layer, BATCH_SIZE, err);
}

static int read_attributes(struct layer *layer, int folder, const char *name,
                           struct buffer *attributes, struct error *err)
{
    /* There is no llistxattrat(), so change to the folder. */
    ssize_t length = fchdir(folder) < 0 ? -1 : llistxattr(name, layer->names, sizeof(layer->names));

    if (length < 0)
        return errno == EOPNOTSUPP ? 0 : fail_at(layer, err);
    for (const char *key = layer->names; key < layer->names + length; key += strlen(key) + 1) {
        ssize_t size = lgetxattr(name, key, layer->chunk, sizeof(layer->chunk));
        if (size < 0)
            return fail_at(layer, err);
        if (pax_add_attribute(attributes, key, layer->chunk, (size_t)size, err) < 0)
            return -1;
    }
    return 0;
}

static int drain(void *layer, struct error *err)
{
    return send_pending(layer, BATCH_SIZE, err);
}

static int add_file(struct layer *layer, int folder, const char *name,
                    const struct pax_entry *entry, struct error *err)
{
    SCOPED_FD int file = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

    if (file < 0)
        return fail_at(layer, err);
    return pax_add_file(&layer->pending, entry, file, drain, layer, err);
}

/* Whether a folder took the place of whatever the image had under its name. */
static bool is_replacement(int upper)
{
    char opaque = 0;

    return fgetxattr(upper, "trusted.overlay.redirect", NULL, 0) >= 0 ||
           (fgetxattr(upper, "trusted.overlay.opaque", &opaque, 1) == 1 && opaque == 'y');
}

static int descend(struct layer *layer, const struct folder *parent, const char *name,
                   struct error *err)
{
    SCOPED_FD int merged = openat(parent->merged, name, FOLDER_FLAGS);
    SCOPED_FD int upper = parent->upper < 0 ? -1 : openat(parent->upper, name, FOLDER_FLAGS);
    struct folder folder = {upper, merged, parent->is_whole};

    if (merged < 0 || (upper < 0 && !folder.is_whole))
        return fail_at(layer, err);
    /* A layer cannot express a rename, so such a folder is marked opaque and sent in full. */
    if (!folder.is_whole && is_replacement(upper)) {
        folder.is_whole = true;
        if (add_marker(layer, "", OPAQUE_MARKER, err) < 0)
            return -1;
    }
    return add_children(layer, &folder, err);
}

/* After a link to an image's file, the merged view gives the two names different inode numbers. The
 * upper folder gives them one. */
static void find_hard_link(struct layer *layer, int upper, const char *name,
                           struct pax_entry *entry)
{
    struct stat info;

    if (entry->info.st_nlink < 2 || fstatat(upper, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        info = entry->info;
    tree_links_find(&layer->links, &info, entry->path, &entry->hard_link);
}

static bool is_empty_folder(int parent, const char *name)
{
    SCOPED_FD int fd = openat(parent, name, FOLDER_FLAGS);

    return tree_is_empty(fd);
}

static int add_entry(struct layer *layer, const struct folder *folder, const char *name,
                     struct error *err)
{
    const int merged = folder->merged;
    SCOPED_BUFFER struct buffer attributes = {0};
    struct pax_entry entry = {.path = layer->path.text, .attributes = &attributes};

    if (fstatat(merged, name, &entry.info, AT_SYMLINK_NOFOLLOW) < 0)
        return fail_at(layer, err);
    if (S_ISSOCK(entry.info.st_mode) || boot_supplies(entry.path))
        return 0;
    /* The agent's own edits to trust stores, since undone, may have copied it up. */
    if (!folder->is_whole && boot_supplies_folder(entry.path) &&
        is_empty_folder(folder->upper, name))
        return 0;
    if (!strncmp(name, WHITEOUT_PREFIX, strlen(WHITEOUT_PREFIX)))
        return fail(err, ERROR_GUEST_ERROR, "a layer cannot hold the name /%s", entry.path);
    find_hard_link(layer, folder->upper, name, &entry);
    if (read_attributes(layer, merged, name, &attributes, err) < 0)
        return -1;
    if (S_ISLNK(entry.info.st_mode)) {
        ssize_t length = readlinkat(merged, name, layer->chunk, PATH_MAX);
        if (length < 0)
            return fail_at(layer, err);
        layer->chunk[length] = '\0';
        entry.target = layer->chunk;
    }

    if (drain(layer, err) < 0)
        return -1;
    if (S_ISREG(entry.info.st_mode) && !entry.hard_link)
        return add_file(layer, merged, name, &entry, err);
    pax_add_entry(&layer->pending, &entry);
    return S_ISDIR(entry.info.st_mode) ? descend(layer, folder, name, err) : 0;
}

/* True for a whiteout, and for a socket: a layer cannot hold one, but what it replaced is gone. */
static bool is_deleted(int upper, const char *name)
{
    struct stat info;

    return fstatat(upper, name, &info, AT_SYMLINK_NOFOLLOW) == 0 &&
           (S_ISSOCK(info.st_mode) || (S_ISCHR(info.st_mode) && info.st_rdev == 0));
}

static bool is_omitted(const struct layer *layer)
{
    for (size_t i = 0; i < json_length(layer->omit); i++) {
        const char *path = json_text(json_object_array_get_idx(layer->omit, i));
        if (path && *path == '/' && !strcmp(path + 1, layer->path.text))
            return true;
    }
    return false;
}

static int add_children(struct layer *layer, const struct folder *folder, struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    if (tree_list(folder->is_whole ? folder->merged : folder->upper, &listing) < 0)
        return fail_at(layer, err);
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        const bool deleted = !folder->is_whole && is_deleted(folder->upper, name);

        if (!tree_path_enter(&layer->path, name, err))
            return -1;
        const bool omitted = is_omitted(layer);
        if (!omitted && !deleted && add_entry(layer, folder, name, err) < 0)
            return -1;
        tree_path_leave(&layer->path);
        if (!omitted && deleted && add_marker(layer, WHITEOUT_PREFIX, name, err) < 0)
            return -1;
    }
    return 0;
}

int layer_send(struct link *link, int changes, json_object *omit, struct error *err)
{
    SCOPED_FREE struct layer *layer = memory_new(1, sizeof(*layer));
    /* A view of the root with nothing mounted over any part of it. */
    SCOPED_FD int view = open_tree(AT_FDCWD, "/", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);

    if (view < 0)
        return fail_errno(err, "cannot open the root file system");
    layer->link = link;
    layer->omit = omit;
    int status = add_children(layer, &(struct folder){changes, view, false}, err);
    if (status == 0) {
        pax_end(&layer->pending);
        status = send_pending(layer, 0, err);
    }
    tree_links_free(&layer->links);
    buffer_free(&layer->pending);
    return status;
}
