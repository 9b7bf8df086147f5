#include "vmm/image/convert/rootfs.h"

#include <limits.h>
#include <search.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/image/limits.h"

#define AUFS_PREFIX WHITEOUT WHITEOUT
#define LINKS_MAX 40 /* as in Linux */
#define IMPLIED_FOLDER (S_IFDIR | 0755)

/* A path made relative and free of "." and "..", cut before its last part. */
struct split_path {
    char folder[PATH_MAX];
    char leaf[NAME_MAX + sizeof(WHITEOUT)]; /* empty for the root */
};

enum walk_mode {
    WALK_LOOKUP,
    WALK_CREATE,   /* makes missing folders, and marks the path as this layer's */
    WALK_WHITEOUT, /* stops at this layer's links: a whiteout there is for what they replaced */
};

struct walk {
    struct rootfs *tree;
    enum walk_mode mode;
    int links;
    struct node *at; /* NULL once the path is found not to exist */
};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_part(const char *part, size_t length, const char *text)
{
    return length == strlen(text) && memcmp(part, text, length) == 0;
}

static int name_too_long(struct error *err)
{
    return fail(err, ERROR_BAD_IMAGE, "a name is longer than %d bytes", NAME_MAX);
}

static int parse_path(struct split_path *split, const char *path, struct error *err)
{
    size_t used = 0;
    char *folder = &split->folder[0];

    if (strlen(path) >= PATH_MAX - 1)
        return fail(err, ERROR_TOO_LARGE, "the path is longer than %d bytes", PATH_MAX - 2);
    for (size_t length; (length = strcspn(path += strspn(path, "/"), "/")); path += length) {
        if (length > NAME_MAX + (starts_with(path, WHITEOUT) ? strlen(WHITEOUT) : 0))
            return name_too_long(err);
        if (is_part(path, length, "..")) {
            if (used == 0)
                return fail(err, ERROR_BAD_IMAGE, "the path leads out of the image");
            while (folder[--used] != '/')
                continue;
        } else if (!is_part(path, length, ".")) {
            folder[used++] = '/';
            memcpy(folder + used, path, length);
            used += length;
        }
    }
    folder[used] = '\0';
    char *slash = strrchr(folder, '/');
    stpcpy(split->leaf, slash ? slash + 1 : "");
    if (slash)
        *slash = '\0';
    return 0;
}

static int by_text(const void *first, const void *second)
{
    return strcmp(((const struct name *)first)->text, ((const struct name *)second)->text);
}

static struct name *find_name(const struct node *folder, const char *text)
{
    struct name **found = tfind(&(struct name){.text = text}, &folder->children, by_text);

    return found ? *found : NULL;
}

static void remove_name(struct node *folder, struct name *name)
{
    tdelete(name, &folder->children, by_text);
    node_release(&name->node);
    if (!name->is_below) {
        free(name);
        return;
    }
    name->node = node_new(S_IFCHR); /* device 0:0 */
    name->is_changed = true;
    memory_require(tsearch(name, &folder->removed, by_text));
}

/* Adds a name that the folder lacks. If a whiteout has it, the name is taken from there. */
static struct name *add_name(struct node *folder, const char *text)
{
    struct name **removed = tfind(&(struct name){.text = text}, &folder->removed, by_text);
    const size_t size = strlen(text) + 1;
    struct name *name = removed ? *removed : memory_new(1, sizeof(*name) + size);

    if (removed)
        tdelete(name, &folder->removed, by_text);
    else
        name->text = memcpy(name + 1, text, size);
    memory_require(tsearch(name, &folder->children, by_text));
    return name;
}

static int put_name(struct rootfs *tree, struct node *folder, const char *text, struct node *node,
                    struct error *err)
{
    if (++tree->entries > IMAGE_ENTRIES_MAX)
        return fail(err, ERROR_TOO_LARGE, "the image has more than %d files", IMAGE_ENTRIES_MAX);
    if (folder->depth >= IMAGE_DEPTH_MAX)
        return fail(err, ERROR_TOO_LARGE, "folders nest more than %d deep", IMAGE_DEPTH_MAX);
    if (strlen(text) > NAME_MAX)
        return name_too_long(err);
    tree->has_aufs_names |= starts_with(text, AUFS_PREFIX);

    struct name *name = find_name(folder, text);
    if (!name)
        name = add_name(folder, text);
    node->links++;
    node_release(&name->node);
    name->node = node;
    name->layer = tree->layer;
    name->is_changed = true;
    node->parent = folder;
    node->depth = folder->depth + 1;
    return 0;
}

static int walk_path(struct walk *walk, const char *path, struct error *err);

static int make_folder(struct walk *walk, const char *text, struct error *err)
{
    SCOPED_NODE struct node *made = node_new(IMPLIED_FOLDER);

    if (put_name(walk->tree, walk->at, text, made, err) < 0)
        return -1;
    walk->at = made;
    return 0;
}

/* Making folders on the way replaces no link, so the target outlives the walk. */
static int follow(struct walk *walk, const struct name *link, struct error *err)
{
    const char *target = link->node->target;

    walk->tree->detours += strlen(target);
    if (walk->tree->detours > IMAGE_DETOUR_FLOOR + IMAGE_DETOUR_MAX * walk->tree->entries)
        return fail(err, ERROR_TOO_LARGE, "the image's paths lead through too many symbolic links");
    if (++walk->links > LINKS_MAX && walk->mode == WALK_CREATE)
        return fail(err, ERROR_BAD_IMAGE, "the symbolic links on the way to it form a loop");
    if (walk->links > LINKS_MAX ||
        (walk->mode == WALK_WHITEOUT && link->layer == walk->tree->layer))
        walk->at = NULL;
    else if (*target == '/')
        walk->at = walk->tree->root;
    return walk_path(walk, target, err);
}

static int step(struct walk *walk, const char *text, struct error *err)
{
    struct name *name = find_name(walk->at, text);

    if (name && S_ISLNK(name->node->mode))
        return follow(walk, name, err);
    if (walk->mode != WALK_CREATE) {
        walk->at = name ? name->node : NULL;
        return 0;
    }
    if (name && S_ISDIR(name->node->mode)) {
        name->layer = walk->tree->layer;
        walk->at = name->node;
        return 0;
    }
    if (name && name->layer == walk->tree->layer)
        return fail(err, ERROR_BAD_IMAGE, "'%s' on the way to it is not a folder", text);
    return make_folder(walk, text, err);
}

static int walk_path(struct walk *walk, const char *path, struct error *err)
{
    for (size_t length; walk->at && (length = strcspn(path += strspn(path, "/"), "/"));
         path += length) {
        char text[NAME_MAX + 1] = "";

        if (length > NAME_MAX)
            return name_too_long(err);
        memcpy(text, path, length);
        if (!S_ISDIR(walk->at->mode))
            walk->at = NULL;
        else if (strcmp(text, "..") == 0)
            walk->at = walk->at->parent;
        else if (strcmp(text, ".") != 0 && step(walk, text, err) < 0)
            return -1;
    }
    return 0;
}

/* Sets *folder to the parent folder of `path`, or to NULL if there is none. With WALK_CREATE it is
 * never NULL on success. */
static int resolve_parent(struct rootfs *tree, const char *path, enum walk_mode mode,
                          struct split_path *split, struct node **folder, struct error *err)
{
    struct walk walk = {tree, mode, 0, tree->root};

    if (parse_path(split, path, err) < 0 || walk_path(&walk, split->folder, err) < 0)
        return -1;
    *folder = walk.at;
    return mode == WALK_CREATE && !walk.at ? fail(err, ERROR_BAD_IMAGE, "its folder cannot be made")
                                           : 0;
}

void rootfs_init(struct rootfs *tree)
{
    *tree = (struct rootfs){.root = node_new(IMPLIED_FOLDER), .layer = 1};
    tree->root->parent = tree->root;
}

void rootfs_destroy(struct rootfs *tree)
{
    node_release(&tree->root);
}

int rootfs_add(struct rootfs *tree, const char *path, struct node *node, struct error *err)
{
    struct split_path split;
    struct node *folder;

    if (resolve_parent(tree, path, WALK_CREATE, &split, &folder, err) < 0)
        return -1;
    /* As under Docker, the root is 0755 and root's, whatever the folder that was packed had. */
    if (!*split.leaf)
        return S_ISDIR(node->mode) ? 0 : fail(err, ERROR_BAD_IMAGE, "the root is not a folder");

    struct name *name = find_name(folder, split.leaf);
    if (!name || !S_ISDIR(name->node->mode) || !S_ISDIR(node->mode))
        return put_name(tree, folder, split.leaf, node, err);
    struct node *kept = name->node;
    name->layer = tree->layer;
    name->is_changed |= kept->mode != node->mode || kept->uid != node->uid ||
                        kept->gid != node->gid || kept->mtime != node->mtime ||
                        kept->attribute_count > 0 || node->attribute_count > 0;
    kept->mode = node->mode;
    kept->uid = node->uid;
    kept->gid = node->gid;
    kept->mtime = node->mtime;
    buffer_free(&kept->attributes);
    kept->attributes = node->attributes;
    kept->attribute_count = node->attribute_count;
    node->attributes = (struct buffer){0};
    node->attribute_count = 0;
    return 0;
}

int rootfs_link(struct rootfs *tree, const char *path, const char *target, struct error *err)
{
    struct split_path split;
    struct node *folder;

    if (resolve_parent(tree, target, WALK_LOOKUP, &split, &folder, err) < 0)
        return fail_within(err, "it is a hard link to %.300s", target);
    struct name *name = folder ? find_name(folder, split.leaf) : NULL;
    if (!name || S_ISDIR(name->node->mode))
        return fail(err, ERROR_BAD_IMAGE, "it is a hard link to %.300s, which is %s", target,
                    name ? "a folder" : "not in the image");

    /* Take a reference, since making the new name's parents can remove the old name. */
    SCOPED_NODE struct node *node = name->node;
    node->links++;
    return rootfs_add(tree, path, node, err);
}

static int hide_children(struct rootfs *tree, struct node *folder, struct error *err);

/* A whiteout spares its own layer's files, whether they come before it or after. */
static int hide_name(struct rootfs *tree, struct node *folder, struct name *name, struct error *err)
{
    if (name->layer == tree->layer)
        return S_ISDIR(name->node->mode) ? hide_children(tree, name->node, err) : 0;
    remove_name(folder, name);
    return 0;
}

static int hide_children(struct rootfs *tree, struct node *folder, struct error *err)
{
    if (folder->cleared == tree->layer)
        return 0;
    folder->cleared = tree->layer;

    SCOPED_FREE struct name **names = node_list(folder);
    for (size_t i = 0; names[i]; i++) {
        if (hide_name(tree, folder, names[i], err) < 0)
            return -1;
    }
    return 0;
}

/* Hides the last part of `path`, less its first `skipped` bytes. */
static int hide(struct rootfs *tree, const char *path, size_t skipped, struct error *err)
{
    struct split_path split;
    struct node *folder;

    if (resolve_parent(tree, path, WALK_WHITEOUT, &split, &folder, err) < 0)
        return -1;
    struct name *name = folder ? find_name(folder, split.leaf + skipped) : NULL;
    return name ? hide_name(tree, folder, name, err) : 0;
}

int rootfs_hide(struct rootfs *tree, const char *path, struct error *err)
{
    return hide(tree, path, 0, err);
}

int rootfs_whiteout(struct rootfs *tree, const char *path, struct error *err)
{
    struct split_path split;
    struct node *folder;

    if (!strstr(path, WHITEOUT))
        return 0;
    if (parse_path(&split, path, err) < 0)
        return -1;
    if (strcmp(split.leaf, OPAQUE_WHITEOUT) == 0) {
        if (resolve_parent(tree, path, WALK_CREATE, &split, &folder, err) < 0)
            return -1;
        return hide_children(tree, folder, err) < 0 ? -1 : 1;
    }
    if (!starts_with(split.leaf, WHITEOUT))
        return 0;
    return hide(tree, path, strlen(WHITEOUT), err) < 0 ? -1 : 1;
}

/* Layers made on AUFS keep the targets of hard links in special folders, which are removed here. */
void rootfs_seal(struct rootfs *tree)
{
    tree->layer++;
    if (!tree->has_aufs_names)
        return;
    SCOPED_FREE struct name **names = node_list(tree->root);

    for (size_t i = 0; names[i]; i++) {
        if (starts_with(names[i]->text, AUFS_PREFIX))
            remove_name(tree->root, names[i]);
    }
    tree->has_aufs_names = false;
}

struct node *rootfs_find(struct rootfs *tree, const char *path)
{
    struct walk walk = {tree, WALK_LOOKUP, 0, tree->root};
    struct error ignored;

    return walk_path(&walk, path, &ignored) < 0 ? NULL : walk.at;
}
