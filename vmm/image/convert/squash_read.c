/* Reads a SquashFS image into the tree: the base of a build, or an image that a recipe made. */
#include <limits.h>
#include <sqfs/block.h>
#include <sqfs/data_reader.h>
#include <sqfs/dir.h>
#include <sqfs/dir_reader.h>
#include <sqfs/error.h>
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
    struct squash_file in;
    sqfs_super_t super;
    sqfs_compressor_t *decompressor;
    sqfs_id_table_t *ids;
    sqfs_dir_reader_t *folders;
    sqfs_data_reader_t *data;
    sqfs_xattr_reader_t *attributes;
    sqfs_inode_generic_t *root;
    struct node **seen; /* by inode number, for hard links; each holds a link */
    unsigned char *packed;
    unsigned char *block;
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

static int spool_data(struct reader *reader, uint64_t offset, const void *data, size_t size,
                      struct error *err)
{
    struct converter *converter = reader->converter;

    if (budget_spend(&converter->budget, size, err) < 0)
        return -1;
    return spool_write(&converter->spool, offset, data, size, err);
}

/* Reads a block directly, since libsquashfs would sum all earlier blocks' sizes to find each one.
 * Returns the unpacked size. */
static int read_block(struct reader *reader, uint64_t start, uint32_t word)
{
    uint32_t size = SQFS_ON_DISK_BLOCK_SIZE(word);
    bool packed = SQFS_IS_BLOCK_COMPRESSED(word);

    if (size > reader->super.block_size)
        return SQFS_ERROR_CORRUPTED;
    int status = reader->in.file.read_at(&reader->in.file, start,
                                         packed ? reader->packed : reader->block, size);
    supervisor_advance(size);
    if (status || !packed)
        return status ? status : (int)size;
    status = reader->decompressor->do_block(reader->decompressor, reader->packed, size,
                                            reader->block, reader->super.block_size);
    return status ? status : SQFS_ERROR_CORRUPTED;
}

static int read_content(struct reader *reader, const sqfs_inode_generic_t *inode,
                        struct content *content, struct error *err)
{
    uint64_t start = 0;
    uint64_t offset = 0;

    sqfs_inode_get_file_size(inode, &content->size);
    sqfs_inode_get_file_block_start(inode, &start);
    spool_begin(&reader->converter->spool, content);
    for (size_t i = 0; i < sqfs_inode_get_file_block_count(inode); i++) {
        uint32_t word = inode->extra[i];

        if (!SQFS_IS_SPARSE_BLOCK(word)) {
            int size = squash_check(read_block(reader, start, word), err);

            if (size < 0 || spool_data(reader, offset, reader->block, (size_t)size, err) < 0)
                return -1;
        }
        start += SQFS_ON_DISK_BLOCK_SIZE(word);
        offset += reader->super.block_size;
    }
    if (offset < content->size) {
        SCOPED_FREE sqfs_u8 *tail = NULL;
        uint32_t fragment = 0;
        uint32_t fragment_offset = 0;
        size_t size;

        /* libsquashfs 1.2 adds the size to this offset in 32 bits before its bounds check. */
        sqfs_inode_get_frag_location(inode, &fragment, &fragment_offset);
        if (fragment_offset >= reader->super.block_size)
            return squash_check(SQFS_ERROR_CORRUPTED, err);
        if (squash_check(sqfs_data_reader_get_fragment(reader->data, inode, &size, &tail), err) <
                0 ||
            spool_data(reader, offset, tail, size, err) < 0)
            return -1;
    }
    return spool_end(&reader->converter->spool, err);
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
    if (S_ISREG(node->mode)) {
        status = read_content(reader, inode, &node->content, err);
    } else if (S_ISLNK(node->mode)) {
        node->target = text_copy_n((const char *)inode->extra, inode->data.slink.target_size);
    } else if (S_ISCHR(node->mode) || S_ISBLK(node->mode)) {
        node->device = inode->data.dev.devno;
    }
    return status < 0 ? NULL : TAKE(node);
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
    return rootfs_add(&reader->converter->tree, reader->path, reader->seen[number], err);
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
static int load(struct reader *reader)
{
    sqfs_file_t *file = &reader->in.file;
    sqfs_super_t *super = &reader->super;
    sqfs_compressor_config_t config;
    int status;

    if ((status = sqfs_super_read(super, file)) ||
        (status = sqfs_compressor_config_init(&config, super->compression_id, super->block_size,
                                              SQFS_COMP_FLAG_UNCOMPRESS)) ||
        (status = sqfs_compressor_create(&config, &reader->decompressor)))
        return status;
    if (super->inode_count > IMAGE_ENTRIES_MAX + 1)
        return SQFS_ERROR_OVERFLOW;

    sqfs_compressor_t *decompressor = reader->decompressor;
    reader->ids = sqfs_id_table_create(0);
    reader->folders = sqfs_dir_reader_create(super, decompressor, file, 0);
    reader->data = sqfs_data_reader_create(file, super->block_size, decompressor, 0);
    reader->attributes = sqfs_xattr_reader_create(0);
    reader->seen = memory_new(super->inode_count + 1, sizeof(void *));
    reader->packed = memory_new(super->block_size, 1);
    reader->block = memory_new(super->block_size, 1);
    if (!reader->ids || !reader->folders || !reader->data || !reader->attributes)
        return SQFS_ERROR_ALLOC;
    if ((status = sqfs_id_table_read(reader->ids, file, super, decompressor)) ||
        (status = sqfs_data_reader_load_fragment_table(reader->data, super)) ||
        (status = sqfs_xattr_reader_load(reader->attributes, super, file, decompressor)))
        return status;
    return sqfs_dir_reader_get_root_inode(reader->folders, &reader->root);
}

static void reader_destroy(struct reader *reader)
{
    for (uint32_t i = 0; reader->seen && i <= reader->super.inode_count; i++)
        node_release(&reader->seen[i]);
    free(reader->seen);
    free(reader->packed);
    free(reader->block);
    free(reader->root);
    sqfs_destroy(reader->attributes);
    sqfs_destroy(reader->data);
    sqfs_destroy(reader->folders);
    sqfs_destroy(reader->ids);
    sqfs_destroy(reader->decompressor);
}

int squash_read(struct converter *converter, int fd, struct error *err)
{
    off_t size = lseek(fd, 0, SEEK_END);
    SCOPED(reader_destroy)
    struct reader reader = {.converter = converter, .in = squash_file(fd, (uint64_t)size)};

    if (size < 0)
        return fail_errno(err, "cannot read the image");
    converter->budget.packed += (uint64_t)size;
    supervisor_expect((uint64_t)size);
    if (squash_check(load(&reader), err) < 0 || add_children(&reader, reader.root, err) < 0)
        return -1;
    rootfs_seal(&converter->tree);
    return 0;
}
