/*
 * A file tree in memory, to which layers are applied in order (OCI image specification,
 * "Applying Changesets"). Paths never leave it: links resolve as they would in the guest.
 */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

#include "vmm/base/buffer.h"
#include "vmm/image/convert/content.h"

/* The names of whiteouts in an OCI layer */
#define WHITEOUT ".wh."
#define OPAQUE_WHITEOUT ".wh..wh..opq"

/* An inode. It owns its pointers. */
struct node {
    mode_t mode;
    uint32_t uid;
    uint32_t gid;
    uint32_t mtime;
    uint32_t device;
    uint32_t links;
    uint32_t attribute_count;
    struct buffer attributes; /* see node_add_attribute() */
    char *target;
    struct content content;

    /* The stored layer that has this inode, or NULL if it is new. See stack.h. */
    struct data_file *layer;
    uint32_t stored_links;

    /* Folders only */
    void *children; /* a tsearch() tree of struct name */
    void *removed;  /* another, of whiteouts for the names that stored layers still show */
    struct node *parent;
    uint32_t depth;
    uint32_t cleared; /* the last layer that hid all earlier children */
    bool is_opaque;   /* in its layer, it hides what lower layers have at its path */

    /* As in the SquashFS file that is being read or written */
    uint32_t number;
    uint64_t reference;
};

struct name {
    const char *text;
    struct node *node;
    uint32_t layer;  /* the last that added this, or anything under it */
    bool is_below;   /* the stored layers show something by this name */
    bool is_changed; /* since the last layer was stored */
};

struct rootfs {
    struct node *root;
    uint32_t layer;
    uint64_t entries; /* ever added */
    uint64_t detours; /* bytes of link targets ever followed */
    bool has_aufs_names;
};

MUST_CHECK struct node *node_new(mode_t mode);
/* A new inode like `node`, with no children. Its content stays where it is until it is stored. */
MUST_CHECK struct node *node_clone(const struct node *node);
/* Drops one link. */
void node_release(struct node **node);
#define SCOPED_NODE SCOPED(node_release)

/* Device 0:0 is overlayfs's own whiteout. */
static inline bool node_is_whiteout(const struct node *node)
{
    return S_ISCHR(node->mode) && node->device == 0;
}

struct attribute {
    const char *name;
    const void *value;
    size_t size;
};
MUST_CHECK int node_add_attribute(struct node *node, const struct attribute *attribute,
                                  struct error *err);
/* Start with *cursor at 0. Returns false after the last. */
bool node_next_attribute(const struct node *node, size_t *cursor, struct attribute *attribute);

/* A folder's names in byte order, ending with NULL. The caller frees the array. */
MUST_CHECK struct name **node_list(const struct node *folder);
/* The same, for the names that have changed and the whiteouts. */
MUST_CHECK struct name **node_list_changes(const struct node *folder);
/* Calls `visit` for every name under the folder, parents first. It must add or remove none. */
void node_visit(const struct node *folder, void (*visit)(struct name *name, void *context),
                void *context);
void node_forget_removed(struct node *folder);

void rootfs_init(struct rootfs *tree);
void rootfs_destroy(struct rootfs *tree);
#define SCOPED_ROOTFS SCOPED(rootfs_destroy)

/* A node in the tree is changed only through these functions, which note what the next layer needs.
 */

/* Gives `node` one more name, making missing parents and replacing what had that name. If both are
 * folders, the existing one stays, and takes the new one's owner, mode, time and attributes. */
MUST_CHECK int rootfs_add(struct rootfs *tree, const char *path, struct node *node,
                          struct error *err);
MUST_CHECK int rootfs_link(struct rootfs *tree, const char *path, const char *target,
                           struct error *err);
/* Hides what earlier layers put at `path`. */
MUST_CHECK int rootfs_hide(struct rootfs *tree, const char *path, struct error *err);
/* If `path` names a whiteout, applies it and returns 1. */
MUST_CHECK int rootfs_whiteout(struct rootfs *tree, const char *path, struct error *err);
/* Ends a layer. */
void rootfs_seal(struct rootfs *tree);

/* Follows every link. NULL if there is nothing there. */
struct node *rootfs_find(struct rootfs *tree, const char *path);
