/* Reads a SquashFS file into a tree: a stored layer, or an image that is being imported. */
#include <endian.h>
#include <limits.h>
#include <sqfs/block.h>
#include <sqfs/dir.h>
#include <sqfs/dir_reader.h>
#include <sqfs/error.h>
#include <sqfs/frag_table.h>
#include <sqfs/id_table.h>
#include <sqfs/inode.h>
#include <sqfs/super.h>
#include <sqfs/xattr.h>
#include <sqfs/xattr_reader.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/image/convert/converter.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/limits.h"

struct reader {
    struct converter *converter;
    struct rootfs *tree;
    struct data_file *file;
    enum squash_use use;
    struct squash_file in;
    sqfs_super_t super;
    sqfs_id_table_t *ids;
    sqfs_dir_reader_t *folders;
    sqfs_xattr_reader_t *attributes;
    sqfs_inode_generic_t *root;
    struct node **seen; /* by inode number, for hard links; each holds a link */
    char path[PATH_MAX];
};

static int read_attribute(struct reader *reader, struct node *node, struct error *err)
{
    SCOPED_FREE sqfs_xattr_entry_t *key = NULL;
    SCOPED_FREE sqfs_xattr_value_t *value = NULL;
    SCOPED_BUFFER struct buffer name = {0};

    if (squash_check(sqfs_xattr_reader_read_key(reader->attributes, &key), err) < 0 ||
        squash_check(sqfs_xattr_reader_read_value(reader->attributes, key, &value), err) < 0)
        return -1;
    buffer_printf(&name, "%s", (const char *)key->key);
    const struct attribute attribute = {name.data, value->value, value->size};
    if (reader->use != SQUASH_IMPORTED && strcmp(name.data, OPAQUE_ATTRIBUTE) == 0)
        node->is_opaque = S_ISDIR(node->mode);
    return layer_add_attribute(reader->converter, node, &attribute, err);
}

static int read_attributes(struct reader *reader, const sqfs_inode_generic_t *inode,
                           struct node *node, struct error *err)
{
    uint32_t index = SQUASH_NONE;
    sqfs_xattr_id_t set;

    sqfs_inode_get_xattr_index(inode, &index);
    if (index == SQUASH_NONE)
        return 0;
    if (reader->super.xattr_id_table_start == UINT64_MAX ||
        (reader->super.flags & SQFS_FLAG_NO_XATTRS))
        return squash_check(SQFS_ERROR_CORRUPTED, err);
    if (squash_check(sqfs_xattr_reader_get_desc(reader->attributes, index, &set), err) < 0 ||
        squash_check(sqfs_xattr_reader_seek_kv(reader->attributes, &set), err) < 0)
        return -1;
    for (uint32_t i = 0; i < set.count; i++) {
        if (read_attribute(reader, node, err) < 0)
            return -1;
    }
    return 0;
}

/* An import's contents are read at once. A stored layer's stay where they are. */
static int read_content(struct reader *reader, const sqfs_inode_generic_t *inode,
                        struct content *content, struct error *err)
{
    struct converter *converter = reader->converter;
    const size_t count = sqfs_inode_get_file_block_count(inode);
    const uint64_t block_size = reader->super.block_size;

    content->file = reader->file;
    sqfs_inode_get_file_size(inode, &content->size);
    sqfs_inode_get_file_block_start(inode, &content->start);
    sqfs_inode_get_frag_location(inode, &content->fragment, &content->fragment_offset);
    content->has_fragment = count * block_size < content->size;
    if (count < content->size / block_size ||
        (count > 0 && (count - 1) * block_size >= content->size) ||
        (content->has_fragment && content->fragment >= reader->file->fragment_count))
        return squash_check(SQFS_ERROR_CORRUPTED, err);
    content->block_count = (uint32_t)count;
    if (count > 0)
        content->blocks =
            memcpy(memory_new(count, sizeof(uint32_t)), inode->extra, count * sizeof(uint32_t));
    if (reader->use == SQUASH_IMPORTED)
        return spool_copy(&converter->spool, content, &converter->budget, err);
    return reader->tree == &converter->tree
               ? budget_spend(&converter->budget, content_data_size(content), err)
               : 0;
}

static struct node *read_node(struct reader *reader, const sqfs_inode_generic_t *inode,
                              struct error *err)
{
    SCOPED_NODE struct node *node = node_new(inode->base.mode);
    int status = 0;

    if (read_attributes(reader, inode, node, err) < 0 ||
        squash_check(sqfs_id_table_index_to_id(reader->ids, inode->base.uid_idx, &node->uid), err) <
            0 ||
        squash_check(sqfs_id_table_index_to_id(reader->ids, inode->base.gid_idx, &node->gid), err) <
            0)
        return NULL;
    node->mtime = inode->base.mod_time;
    node->layer = reader->use == SQUASH_KEPT ? reader->file : NULL;
    node->number =
        reader->use == SQUASH_KEPT || reader->use == SQUASH_VERBATIM ? inode->base.inode_number : 0;
    if (S_ISREG(node->mode)) {
        status = read_content(reader, inode, &node->content, err);
    } else if (S_ISLNK(node->mode)) {
        node->target = text_copy_n((const char *)inode->extra, inode->data.slink.target_size);
    } else if (S_ISCHR(node->mode) || S_ISBLK(node->mode)) {
        node->device = inode->data.dev.devno;
    }
    return status < 0 ? NULL : TAKE(node);
}

/* Puts a node at reader->path. Whiteouts and opaque folders act as under overlayfs. */
static int place(struct reader *reader, struct node *node, struct error *err)
{
    const bool is_whiteout = node_is_whiteout(node);

    if (reader->use == SQUASH_VERBATIM)
        return rootfs_add(reader->tree, reader->path, node, err);
    if ((is_whiteout || node->is_opaque) && rootfs_hide(reader->tree, reader->path, err) < 0)
        return -1;
    return is_whiteout ? 0 : rootfs_add(reader->tree, reader->path, node, err);
}

/* Adds the inode at reader->path. A folder may have only one name, or else a small image could
 * describe a vast tree. */
static int add_inode(struct reader *reader, const sqfs_inode_generic_t *inode, struct error *err)
{
    uint32_t number = inode->base.inode_number;

    if (number > reader->super.inode_count ||
        (reader->seen[number] &&
         (S_ISDIR(reader->seen[number]->mode) || S_ISDIR(inode->base.mode))))
        return squash_check(SQFS_ERROR_CORRUPTED, err);
    /* Each of a file's names has its list of blocks read again. */
    if (budget_spend(&reader->converter->budget, inode->payload_bytes_used, err) < 0)
        return -1;
    if (!reader->seen[number] && !(reader->seen[number] = read_node(reader, inode, err)))
        return -1;
    return place(reader, reader->seen[number], err);
}

/* A folder that waits for its parent's listing to end, since only one can be open. */
struct subfolder {
    struct subfolder *next;
    sqfs_dir_entry_t *entry;
    sqfs_inode_generic_t *inode;
};

static void subfolders_free(struct subfolder **list)
{
    while (*list) {
        struct subfolder *first = *list;

        *list = first->next;
        free(first->entry);
        free(first->inode);
        free(first);
    }
}

/* Puts the entry's name after the first `length` bytes of reader->path. */
static int extend_path(struct reader *reader, size_t length, const sqfs_dir_entry_t *entry,
                       struct error *err)
{
    const char *name = (const char *)entry->name;
    size_t room = sizeof(reader->path) - length;

    if (strcspn(name, "/") != entry->size + 1U || !strcmp(name, ".") || !strcmp(name, ".."))
        return squash_check(SQFS_ERROR_CORRUPTED, err);
    if (snprintf(reader->path + length, room, "%s%s", length ? "/" : "", name) >= (int)room)
        return fail(err, ERROR_TOO_LARGE, "a path is longer than %d bytes", PATH_MAX - 2);
    return 0;
}

/* Returns 1 after adding the open listing's next entry, and 0 at its end. */
static int add_next(struct reader *reader, size_t length, struct subfolder **waiting,
                    struct error *err)
{
    SCOPED_FREE sqfs_dir_entry_t *entry = NULL;
    SCOPED_FREE sqfs_inode_generic_t *inode = NULL;
    int status = squash_check(sqfs_dir_reader_read(reader->folders, &entry), err);

    if (status != 0)
        return MIN(status, 0);
    if (extend_path(reader, length, entry, err) < 0)
        return -1;
    if (squash_check(sqfs_dir_reader_get_inode(reader->folders, &inode), err) < 0 ||
        add_inode(reader, inode, err) < 0)
        return fail_within(err, "%.300s", reader->path);
    if (!S_ISDIR(inode->base.mode))
        return 1;
    struct subfolder *added = memory_new(1, sizeof(*added));
    *added = (struct subfolder){*waiting, TAKE(entry), TAKE(inode)};
    *waiting = added;
    return 1;
}

static int add_children(struct reader *reader, const sqfs_inode_generic_t *folder,
                        struct error *err)
{
    SCOPED(subfolders_free) struct subfolder *waiting = NULL;
    size_t length = strlen(reader->path);
    int status;

    if (squash_check(sqfs_dir_reader_open_dir(reader->folders, folder, 0), err) < 0)
        return -1;
    while ((status = add_next(reader, length, &waiting, err)) > 0)
        continue;
    for (const struct subfolder *each = waiting; each && status == 0; each = each->next) {
        if (extend_path(reader, length, each->entry, err) < 0)
            return -1;
        status = add_children(reader, each->inode, err);
    }
    return status;
}

/* Returns a libsquashfs status. */
static int load_fragments(struct data_file *file, sqfs_file_t *in, const sqfs_super_t *super)
{
    sqfs_frag_table_t *table = sqfs_frag_table_create(0);
    int status =
        table ? sqfs_frag_table_read(table, in, super, file->decompressor) : SQFS_ERROR_ALLOC;

    file->fragment_count = status ? 0 : (uint32_t)sqfs_frag_table_get_size(table);
    file->fragments = memory_new(file->fragment_count, sizeof(*file->fragments));
    for (uint32_t i = 0; i < file->fragment_count && status == 0; i++) {
        sqfs_fragment_t entry = {0};

        status = sqfs_frag_table_lookup(table, i, &entry);
        file->fragments[i] = (struct fragment){.start = entry.start_offset, .word = entry.size};
    }
    sqfs_destroy(table);
    return status;
}

int squash_open(struct data_file *file, const sqfs_super_t *super, struct error *err)
{
    struct squash_file in = squash_file(file->fd, file->offset, file->size);
    uint16_t options;

    file->block_size = super->block_size;
    file->data_start = sizeof(*super);
    file->data_end = MIN(super->inode_table_start, file->size);
    /* The compressor's options come between the superblock and the data, after their size. */
    if (super->flags & SQFS_FLAG_COMPRESSOR_OPTIONS) {
        if (squash_check(in.file.read_at(&in.file, sizeof(*super), &options, sizeof(options)),
                         err) < 0)
            return -1;
        file->data_start += sizeof(options) + (le16toh(options) & INT16_MAX);
    }
    file->decompressor = squash_decompressor(super->compression_id, super->block_size, err);
    return file->decompressor ? squash_check(load_fragments(file, &in.file, super), err) : -1;
}

/* Returns a libsquashfs status. */
static int load_tables(struct reader *reader)
{
    sqfs_file_t *file = &reader->in.file;
    const sqfs_super_t *super = &reader->super;
    sqfs_compressor_t *decompressor = reader->file->decompressor;
    int status;

    if (super->inode_count > IMAGE_ENTRIES_MAX + 1)
        return SQFS_ERROR_OVERFLOW;
    reader->ids = sqfs_id_table_create(0);
    reader->folders = sqfs_dir_reader_create(super, decompressor, file, 0);
    reader->attributes = sqfs_xattr_reader_create(0);
    reader->seen = memory_new(super->inode_count + 1, sizeof(void *));
    if (!reader->ids || !reader->folders || !reader->attributes)
        return SQFS_ERROR_ALLOC;
    if ((status = sqfs_id_table_read(reader->ids, file, super, decompressor)) ||
        (status = sqfs_xattr_reader_load(reader->attributes, super, file, decompressor)))
        return status;
    return sqfs_dir_reader_get_root_inode(reader->folders, &reader->root);
}

static void reader_destroy(struct reader *reader)
{
    for (uint32_t i = 0; reader->seen && i <= reader->super.inode_count; i++)
        node_release(&reader->seen[i]);
    free(reader->seen);
    free(reader->root);
    sqfs_destroy(reader->attributes);
    sqfs_destroy(reader->folders);
    sqfs_destroy(reader->ids);
}

int squash_read(struct converter *converter, struct rootfs *tree, struct data_file *file,
                enum squash_use use, struct error *err)
{
    const off_t size = lseek(file->fd, 0, SEEK_END);
    SCOPED(reader_destroy)
    struct reader reader = {.converter = converter,
                            .tree = tree,
                            .file = file,
                            .use = use,
                            .in = squash_file(file->fd, 0, (uint64_t)size)};

    if (size < 0)
        return fail_errno(err, "cannot read the image");
    file->size = (uint64_t)size;
    file->shows_progress = use == SQUASH_IMPORTED;
    converter->budget.packed += file->size;
    if (file->shows_progress)
        supervisor_expect(file->size);
    if (squash_check(sqfs_super_read(&reader.super, &reader.in.file), err) < 0 ||
        squash_open(file, &reader.super, err) < 0 || squash_check(load_tables(&reader), err) < 0 ||
        add_children(&reader, reader.root, err) < 0)
        return -1;
    rootfs_seal(tree);
    return 0;
}
