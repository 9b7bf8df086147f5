#include "vmm/image/convert/layer_tar.h"

#include <inttypes.h>
#include <sqfs/block.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "vmm/base/json.h"
#include "vmm/base/memory.h"

/* Not every tool can push a layer that has a sparse file. So smaller holes are written as zeros. */
#define HOLES_WRITTEN_MAX (64 * MIB)

struct walk {
    const struct layer_tar *tar;
    struct buffer path;
    json_object *first_names; /* of the inodes that have several, by inode number */
};

/* A regular file that is being written. */
struct file {
    const struct layer_tar *tar;
    uint64_t zeros_from; /* holes before this offset are skipped, and later ones are written */
    uint64_t at;
    uint64_t written;
};

static int add_bytes(struct file *file, const void *data, size_t size, struct error *err)
{
    buffer_append(file->tar->out, data, size);
    file->at += size;
    file->written += size;
    return file->tar->drain(file->tar->context, err);
}

static int pass_hole(struct file *file, uint64_t end, struct error *err)
{
    static const char zeros[16 * KIB];

    for (file->at = MAX(file->at, MIN(end, file->zeros_from)); file->at < end;) {
        if (add_bytes(file, zeros, MIN(sizeof(zeros), end - file->at), err) < 0)
            return -1;
    }
    return 0;
}

static int add_piece(void *file, uint64_t offset, const void *data, size_t size, struct error *err)
{
    return pass_hole(file, offset, err) < 0 ? -1 : add_bytes(file, data, size, err);
}

/* Lists the runs of data. The last one reaches the end of the file, from file->zeros_from. */
static void map_data(struct file *file, const struct content *content, struct pax_map *map)
{
    const uint64_t block_size = content->file->block_size;
    uint64_t start = 0;

    for (uint64_t i = 0; i < content->block_count && map->count + 1 < PAX_EXTENTS_MAX; i++) {
        if (!SQFS_IS_SPARSE_BLOCK(content->blocks[i]))
            continue;
        if (i * block_size > start)
            pax_map_add(map, start, i * block_size);
        start = MIN((i + 1) * block_size, content->size);
    }
    pax_map_add(map, start, content->size);
    file->zeros_from = start;
}

static int add_file(const struct layer_tar *tar, const struct pax_entry *entry,
                    const struct content *content, struct error *err)
{
    SCOPED_PAX_MAP struct pax_map map = {0};
    struct file file = {.tar = tar};

    if (content->size - content_data_size(content) > HOLES_WRITTEN_MAX)
        map_data(&file, content, &map);
    else
        pax_map_add(&map, 0, content->size);
    pax_begin_file(tar->out, entry, &map);
    if (content_read(content, add_piece, &file, err) < 0 ||
        pass_hole(&file, content->size, err) < 0)
        return -1;
    if (file.written != map.size)
        return fail(err, ERROR_BAD_IMAGE, "its blocks are damaged");
    pax_end_file(tar->out, map.size);
    return 0;
}

/* Returns the inode's earlier path, or notes this one as its first. */
static const char *find_first_name(struct walk *walk, const struct node *node)
{
    if (node->links == 1)
        return NULL;
    SCOPED_FREE char *key = text_format("%" PRIu32, node->number);
    const char *first = json_get_text(walk->first_names, key);

    if (!first)
        json_set_text(walk->first_names, key, walk->path.data);
    return first;
}

static int add_node(struct walk *walk, const struct node *node, struct error *err)
{
    SCOPED_BUFFER struct buffer attributes = {0};
    struct attribute attribute;
    const struct pax_entry entry = {
        .path = walk->path.data,
        .info = {.st_mode = node->mode,
                 .st_uid = node->uid,
                 .st_gid = node->gid,
                 .st_mtime = node->mtime,
                 .st_size = (off_t)node->content.size,
                 /* As the kernel's new_decode_dev() */
                 .st_rdev = makedev(node->device >> 8 & 0xfff,
                                    (node->device & 0xff) | (node->device >> 12 & ~0xffU))},
        .target = node->target,
        .hard_link = find_first_name(walk, node),
        .attributes = &attributes,
    };

    for (size_t cursor = 0; !entry.hard_link && node_next_attribute(node, &cursor, &attribute);) {
        if (pax_add_attribute(&attributes, attribute.name, attribute.value, attribute.size, err) <
            0)
            return -1;
    }
    if (S_ISREG(node->mode) && !entry.hard_link)
        return add_file(walk->tar, &entry, &node->content, err);
    pax_add_entry(walk->tar->out, &entry);
    return 0;
}

/* Adds a whiteout to the folder at walk->path, which ends with a slash unless it is the root. */
static void add_whiteout(struct walk *walk, const char *prefix, const char *name)
{
    static const struct buffer none;
    SCOPED_FREE char *path = text_format("%s%s%s", walk->path.data, prefix, name);

    pax_add_entry(walk->tar->out,
                  &(struct pax_entry){.path = path, .info.st_mode = S_IFREG, .attributes = &none});
}

static bool is_left_out(const struct walk *walk, const struct node *node)
{
    const struct buffer *live = walk->tar->live;

    if (S_ISREG(node->mode))
        return node->number >= live->size || !live->data[node->number];
    return S_ISSOCK(node->mode);
}

static int add_children(struct walk *walk, const struct node *folder, struct error *err);

static int add_name(struct walk *walk, const struct name *name, struct error *err)
{
    const struct node *node = name->node;

    if (node_is_whiteout(node)) {
        add_whiteout(walk, WHITEOUT, name->text);
        return 0;
    }
    buffer_printf(&walk->path, "%s%s", name->text, S_ISDIR(node->mode) ? "/" : "");
    if (strncmp(name->text, WHITEOUT, strlen(WHITEOUT)) == 0)
        return fail(err, ERROR_BAD_IMAGE,
                    "%.300s: an OCI layer would take this name for a whiteout", walk->path.data);
    if (add_node(walk, node, err) < 0)
        return fail_within(err, "%.300s", walk->path.data);
    if (node->is_opaque)
        add_whiteout(walk, OPAQUE_WHITEOUT, "");
    return S_ISDIR(node->mode) ? add_children(walk, node, err) : 0;
}

static int add_children(struct walk *walk, const struct node *folder, struct error *err)
{
    SCOPED_FREE struct name **names = node_list(folder);
    const size_t length = walk->path.size;

    for (size_t i = 0; names[i]; i++) {
        if (is_left_out(walk, names[i]->node))
            continue;
        if (add_name(walk, names[i], err) < 0 || walk->tar->drain(walk->tar->context, err) < 0)
            return -1;
        walk->path.data[walk->path.size = length] = '\0';
    }
    return 0;
}

int layer_tar_write(const struct layer_tar *tar, struct error *err)
{
    struct walk walk = {.tar = tar, .first_names = json_new_object()};

    buffer_append(&walk.path, "", 0);
    const int status = add_children(&walk, tar->root, err);
    buffer_free(&walk.path);
    json_release(&walk.first_names);
    pax_end(tar->out);
    return status;
}
