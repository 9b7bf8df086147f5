/*
 * A file tree in memory, to which layers are applied in order (OCI image specification,
 * "Applying Changesets"). Paths never leave it: links resolve as they would in the guest.
 */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

#include "vmm/base/buffer.h"

/* Where a regular file's bytes are stored, in the spool or in an archive. */
struct content {
    uint64_t size;
    uint64_t start;
    uint32_t *blocks; /* SquashFS size words; NULL if the bytes are stored as they are */
    uint16_t machine; /* of an ELF file, or 0 */
};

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

    /* Folders only */
    void *children; /* a tsearch() tree of struct name */
    struct node *parent;
    uint32_t depth;
    uint32_t cleared; /* the last layer that hid all earlier children */

    /* For the writer */
    uint32_t number;
    uint64_t reference;
};

struct name {
    const char *text;
    struct node *node;
    uint32_t layer; /* the last that added this, or anything under it */
};

struct rootfs {
    struct node *root;
    uint32_t layer;
    uint64_t entries; /* ever added */
    uint64_t detours; /* bytes of link targets ever followed */
    bool has_aufs_names;
};

MUST_CHECK struct node *node_new(mode_t mode);
/* Drops one link. */
void node_release(struct node **node);
#define SCOPED_NODE SCOPED(node_release)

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

void rootfs_init(struct rootfs *tree);
void rootfs_destroy(struct rootfs *tree);
#define SCOPED_ROOTFS SCOPED(rootfs_destroy)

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
