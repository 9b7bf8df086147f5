#include "vmm/image/convert/copy.h"

#include <search.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/image/build/file_mode.h"
#include "vmm/image/protocol.h"

#define LINKS_MAX 40 /* as in Linux */
#define NEW_FOLDER (S_IFDIR | 0755)

struct copy {
    struct converter *converter;
    struct rootfs *tree;
    json_object *request;
    json_object *source;        /* the one that is being copied */
    char destination[PATH_MAX]; /* with no link in it */
    uint32_t time;

    bool sets_owner;
    uint32_t uid;
    uint32_t gid;
    bool is_unpacking;
    bool placed_file; /* as the destination itself */
    void *clones;     /* a tsearch() tree of struct clone, for hard links */
};

struct clone {
    const struct node *original;
    struct node *node;
};

static int by_original(const void *first, const void *second)
{
    const uintptr_t left = (uintptr_t)((const struct clone *)first)->original;
    const uintptr_t right = (uintptr_t)((const struct clone *)second)->original;

    return (left > right) - (left < right);
}

static void free_clone(void *clone)
{
    node_release(&((struct clone *)clone)->node);
    free(clone);
}

static int by_text(const void *first, const void *second)
{
    return strcmp(((const struct name *)first)->text, ((const struct name *)second)->text);
}

/* What a folder has under a name, which may be a link. The folder may be NULL. */
static struct node *child_of(const struct node *folder, const char *text)
{
    struct name **found =
        folder ? tfind(&(struct name){.text = text}, &folder->children, by_text) : NULL;

    return found ? (*found)->node : NULL;
}

/* Replaces every link in a folded path, of which any part may be missing. */
static int resolve(const struct rootfs *tree, char path[PATH_MAX], struct error *err)
{
    const struct node *node = tree->root;
    int links = 0;

    for (const char *at = path + 1; node && *at; at += *at == '/') {
        SCOPED_FREE char *name = text_copy_n(at, strcspn(at, "/"));

        node = child_of(node, name);
        if (!node || !S_ISLNK(node->mode)) {
            at += strlen(name);
            continue;
        }
        SCOPED_FREE char *spliced =
            text_format("%.*s%s%s", *node->target == '/' ? 0 : (int)(at - path), path, node->target,
                        at + strlen(name));
        if (++links > LINKS_MAX || !pathname_fold("/", spliced, path))
            return fail(err, ERROR_BAD_IMAGE,
                        "the links on the way to the destination form a loop");
        node = tree->root;
        at = path;
    }
    return 0;
}

/* Makes the missing folders in the first `length` bytes of the destination. */
static int make_folders(struct copy *copy, size_t length, struct error *err)
{
    const struct node *folder = copy->tree->root;

    for (const char *at = copy->destination + 1; at < copy->destination + length; at++) {
        at = strchrnul(at, '/');
        SCOPED_FREE char *path = text_copy_n(copy->destination, (size_t)(at - copy->destination));

        if (!child_of(folder, pathname_last(path))) {
            SCOPED_NODE struct node *made = node_new(NEW_FOLDER);
            made->uid = copy->uid;
            made->gid = copy->gid;
            made->mtime = copy->time;
            if (rootfs_add(copy->tree, path, made, err) < 0)
                return -1;
        }
        folder = child_of(folder, pathname_last(path));
        if (!S_ISDIR(folder->mode))
            return fail(err, ERROR_BAD_IMAGE, "%.600s is not a folder", path);
    }
    return 0;
}

static struct node *clone_node(const struct copy *copy, const struct node *original)
{
    const char *mode = json_get_text(copy->request, "chmod");
    const bool is_upload = !strcmp(json_get_text(copy->source, "kind"), "archive");
    struct node *node = node_clone(original);

    if (copy->sets_owner || (is_upload && !copy->is_unpacking)) {
        node->uid = copy->uid;
        node->gid = copy->gid;
    }
    if (mode && !S_ISLNK(node->mode) && !copy->is_unpacking)
        file_mode_apply(mode, &node->mode);
    return node;
}

static int place_file(struct copy *copy, const struct node *original, const char *path,
                      struct error *err)
{
    struct clone **known = tfind(&(struct clone){.original = original}, &copy->clones, by_original);

    if (known)
        return rootfs_add(copy->tree, path, (*known)->node, err);
    SCOPED_NODE struct node *node = clone_node(copy, original);
    if (rootfs_add(copy->tree, path, node, err) < 0)
        return -1;
    if (original->links > 1) {
        struct clone *clone = memory_new(1, sizeof(*clone));
        *clone = (struct clone){original, TAKE(node)};
        memory_require(tsearch(clone, &copy->clones, by_original));
    }
    return 0;
}

/* A tar need not list its folders. Those that it only implies must not change the image's. */
static bool is_implied(const struct node *folder)
{
    return folder->mode == NEW_FOLDER && folder->mtime == 0 && folder->uid == 0 && folder->gid == 0;
}

static int place_children(struct copy *copy, const struct node *original, const char *path,
                          struct error *err);

/* A folder merges with one that is there, or that a link leads to, as /lib does to /usr/lib. */
static int place(struct copy *copy, const struct node *original, const struct node *existing,
                 const char *path, struct error *err)
{
    const bool is_there = existing && S_ISDIR(existing->mode);

    if (!S_ISDIR(original->mode))
        return is_there && !copy->is_unpacking
                   ? fail(err, ERROR_BAD_IMAGE, "a file cannot replace the folder %.600s", path)
                   : place_file(copy, original, path, err);
    const struct node *target =
        existing && S_ISLNK(existing->mode) ? rootfs_find(copy->tree, path) : NULL;
    if (!(target && S_ISDIR(target->mode)) && !(is_there && is_implied(original))) {
        SCOPED_NODE struct node *node = clone_node(copy, original);

        node->mtime = is_implied(original) ? copy->time : node->mtime;
        if (rootfs_add(copy->tree, path, node, err) < 0)
            return -1;
    }
    return place_children(copy, original, path, err);
}

static int place_children(struct copy *copy, const struct node *original, const char *path,
                          struct error *err)
{
    SCOPED_FREE struct name **names = node_list(original);

    for (size_t i = 0; names[i]; i++) {
        SCOPED_FREE char *inner = text_format("%s/%s", path[1] ? path : "", names[i]->text);

        /* The folder is looked up each time, since a file may have replaced a link on the way. */
        if (place(copy, names[i]->node, child_of(rootfs_find(copy->tree, path), names[i]->text),
                  inner, err) < 0)
            return -1;
    }
    return 0;
}

static int place_archive(struct copy *copy, const struct node *file, const char *name,
                         struct error *err)
{
    SCOPED_ROOTFS struct rootfs unpacked;

    rootfs_init(&unpacked);
    const int found = copy_unpack(copy->converter, file, &unpacked, err);
    if (found <= 0)
        return found < 0 ? fail_within(err, "cannot unpack %.200s", name) : 0;
    copy->is_unpacking = true;
    const bool failed = make_folders(copy, strlen(copy->destination), err) < 0 ||
                        place_children(copy, unpacked.root, copy->destination, err) < 0;
    copy->is_unpacking = false;
    tdestroy(TAKE(copy->clones), free_clone);
    return failed ? -1 : 1;
}

/* A folder gives its content, and not itself. A file goes into the destination if that is a folder
 * or is written as one, and otherwise becomes it. */
static int place_source(void *context, struct node *node, const char *name, struct error *err)
{
    struct copy *copy = context;
    const char *destination = copy->destination;
    const int unpacked = S_ISREG(node->mode) && json_get_flag(copy->source, "unpack")
                             ? place_archive(copy, node, name, err)
                             : 0;

    if (unpacked != 0)
        return MIN(unpacked, 0);
    const struct node *existing = rootfs_find(copy->tree, destination);
    const bool is_folder =
        json_get_flag(copy->request, "into_folder") || (existing && S_ISDIR(existing->mode));
    if (!is_folder && copy->placed_file)
        return fail(err, ERROR_BAD_IMAGE,
                    "there are several sources, so the destination must end with a slash");
    const bool fills = is_folder || (existing && S_ISDIR(node->mode));
    if (make_folders(
            copy, fills ? strlen(destination) : (size_t)(strrchr(destination, '/') - destination),
            err) < 0)
        return -1;
    if (!fills) {
        copy->placed_file = !S_ISDIR(node->mode);
        return place(copy, node, existing, destination, err);
    }
    if (S_ISDIR(node->mode))
        return place_children(copy, node, destination, err);
    SCOPED_FREE char *path = text_format("%s/%s", destination[1] ? destination : "", name);
    return place(copy, node, child_of(rootfs_find(copy->tree, destination), name), path, err);
}

static int read_input(struct converter *converter, struct rootfs *tree, struct error *err)
{
    const off_t size = lseek(CONVERTER_INPUT, 0, SEEK_END);
    struct blob blob = {CONVERTER_INPUT, .part = true, .length = (uint64_t)size,
                        .size = SIZE_UNKNOWN};

    if (size < 0)
        return fail_errno(err, "cannot read the files to copy");
    return layer_read(converter, tree, &blob, NULL, TAR_ROOT, err);
}

static int place_sources(struct copy *copy, struct error *err)
{
    json_object *sources = json_get(copy->request, "sources", json_type_array);
    SCOPED_ROOTFS struct rootfs input;
    SCOPED_ROOTFS struct rootfs image;
    uint64_t steps = 0;

    rootfs_init(&input);
    rootfs_init(&image);
    if (converter_load_source(copy->converter, &image, err) < 0 ||
        (json_get_flag(copy->converter->request, "has_input") &&
         read_input(copy->converter, &input, err) < 0))
        return -1;
    for (size_t i = 0; i < json_length(sources); i++) {
        copy->source = json_object_array_get_idx(sources, i);
        const char *kind = json_get_text(copy->source, "kind");
        const char *path = json_get_text(copy->source, "path");
        struct node *packed = strcmp(kind, "packed") ? NULL : rootfs_find(&input, path);

        if ((packed ? place_source(copy, packed, pathname_last(path), err)
                    : copy_match(strcmp(kind, "image") ? &input : &image, path, place_source, copy,
                                 &steps, err)) < 0)
            return -1;
    }
    return 0;
}

int copy_apply(struct converter *converter, json_object *request, struct error *err)
{
    struct copy copy = {converter, &converter->tree, .request = request};
    const char *owner = json_get_text(request, "chown");
    const bool makes_folder = json_get_flag(request, "makes_folder");
    int64_t time;

    if (!pathname_fold("/", json_get_text(request, "destination") ?: "", copy.destination))
        return fail(err, ERROR_TOO_LARGE, "the destination is over %d bytes long", PATH_MAX - 1);
    if (resolve(copy.tree, copy.destination, err) < 0)
        return -1;
    copy.time = json_get_int(request, "time", 0, UINT32_MAX, &time) ? (uint32_t)time : 0;
    /* A WORKDIR that exists needs no owner, and its USER need not exist yet. */
    copy.sets_owner = owner && !(makes_folder && rootfs_find(copy.tree, copy.destination));
    if (copy.sets_owner && copy_find_owner(copy.tree, owner, &copy.uid, &copy.gid, err) < 0)
        return -1;
    if (makes_folder)
        return make_folders(&copy, strlen(copy.destination), err);
    const int status = place_sources(&copy, err);
    tdestroy(copy.clones, free_clone);
    return status;
}
