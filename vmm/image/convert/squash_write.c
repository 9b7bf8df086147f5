/* Writes the tree's changes as SquashFS 4.0: data in the order of names, then the tables. */
#include <search.h>
#include <sqfs/block.h>
#include <sqfs/dir_writer.h>
#include <sqfs/error.h>
#include <sqfs/frag_table.h>
#include <sqfs/id_table.h>
#include <sqfs/inode.h>
#include <sqfs/meta_writer.h>
#include <sqfs/super.h>
#include <sqfs/xattr.h>
#include <sqfs/xattr_writer.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/image/convert/converter.h"
#include "vmm/image/limits.h"

/* Functions here that take no error return a libsquashfs status. */
struct writer {
    struct spool *spool;
    struct data_file *layer;
    struct squash_file out;
    sqfs_super_t super;
    sqfs_meta_writer_t *inodes;
    sqfs_meta_writer_t *listings;
    sqfs_dir_writer_t *folder;
    sqfs_frag_table_t *fragments;
    sqfs_id_table_t *ids;
    sqfs_xattr_writer_t *attributes;
    uint32_t attribute_sets;
    struct attribute sorted[IMAGE_ATTRIBUTES_MAX + 2];
    void *known_ids; /* a tsearch() tree of struct known_id */

    size_t filled; /* of `fragment`, where small files are packed together */
    unsigned char fragment[SQUASH_BLOCK_SIZE];
    unsigned char scratch[SQUASH_BLOCK_SIZE];
};

static int append(struct writer *writer, const void *data, size_t size)
{
    return writer->out.file.write_at(&writer->out.file, writer->out.size, data, size);
}

static int flush_fragment(struct writer *writer)
{
    const void *stored;

    if (writer->filled == 0)
        return 0;
    uint32_t word = squash_pack(writer->spool->compressor, writer->fragment, writer->filled,
                                writer->scratch, &stored);
    int status = sqfs_frag_table_append(writer->fragments, writer->out.size, word, NULL);
    writer->filled = 0;
    return status ? status : append(writer, stored, SQFS_ON_DISK_BLOCK_SIZE(word));
}

static int write_small(struct writer *writer, const struct content *content,
                       sqfs_inode_file_ext_t *file)
{
    int status =
        content->size > writer->layer->block_size - writer->filled ? flush_fragment(writer) : 0;

    if (status)
        return status;
    file->fragment_idx = (uint32_t)sqfs_frag_table_get_size(writer->fragments);
    file->fragment_offset = (uint32_t)writer->filled;
    writer->filled += content->size;
    if (fd_read_at(writer->spool->file.fd, writer->fragment + file->fragment_offset, content->size,
                   content->start) < 0)
        return SQFS_ERROR_IO;
    return 0;
}

static int write_blocks(struct writer *writer, const struct content *content,
                        sqfs_inode_file_ext_t *file)
{
    uint64_t from = content->start;
    int status = 0;

    file->blocks_start = writer->out.size;
    file->sparse = content->size - content_data_size(content);
    for (uint32_t i = 0; i < content->block_count && status == 0; i++) {
        size_t size = SQFS_ON_DISK_BLOCK_SIZE(content->blocks[i]);

        if (size == 0)
            continue;
        if (fd_read_at(writer->spool->file.fd, writer->scratch, size, from) < 0)
            status = SQFS_ERROR_IO;
        else
            status = append(writer, writer->scratch, size);
        from += size;
    }
    return status;
}

static int end_attributes(struct writer *writer, uint32_t *index)
{
    int status = sqfs_xattr_writer_end(writer->attributes, index);

    if (status == 0)
        writer->attribute_sets = MAX(writer->attribute_sets, *index + 1);
    return status;
}

/* A stable order: two attributes with the same name keep their original order. */
static int by_name(const void *first, const void *second)
{
    const char *one = ((const struct attribute *)first)->name;
    const char *other = ((const struct attribute *)second)->name;
    int order = strcmp(one, other);

    return order ? order : (one > other) - (one < other);
}

static int index_attributes(struct writer *writer, const struct node *node, uint32_t *index)
{
    struct attribute *sorted = writer->sorted;
    size_t count = 0;

    *index = SQUASH_NONE;
    for (size_t cursor = 0; node_next_attribute(node, &cursor, &sorted[count]);)
        count++;
    if (node->is_opaque)
        sorted[count++] = (struct attribute){OPAQUE_ATTRIBUTE, "y", 1};
    if (count == 0)
        return 0;
    qsort(sorted, count, sizeof(*sorted), by_name);
    int status = sqfs_xattr_writer_begin(writer->attributes, 0);
    for (size_t i = 0; status == 0 && i < count; i++)
        status = sqfs_xattr_writer_add(writer->attributes, sorted[i].name, sorted[i].value,
                                       sorted[i].size);
    return status ? status : end_attributes(writer, index);
}

struct known_id {
    uint32_t id;
    uint16_t index;
};

static int by_id(const void *first, const void *second)
{
    return memcmp(first, second, sizeof(uint32_t));
}

/* Caches each id's index, since libsquashfs would search its whole table for each file. */
static int index_id(struct writer *writer, uint32_t id, uint16_t *index)
{
    struct known_id **known = tfind(&id, &writer->known_ids, by_id);

    if (known) {
        *index = (*known)->index;
        return 0;
    }
    int status = sqfs_id_table_id_to_index(writer->ids, id, index);
    /* The superblock counts ids in 16 bits. */
    if (status || *index == UINT16_MAX)
        return status ? status : SQFS_ERROR_OVERFLOW;
    struct known_id *added = memory_new(1, sizeof(*added));
    *added = (struct known_id){id, *index};
    memory_require(tsearch(added, &writer->known_ids, by_id));
    return 0;
}

static int write_inode(struct writer *writer, struct node *node, sqfs_inode_generic_t *inode)
{
    uint64_t block;
    uint32_t offset;
    int status = index_id(writer, node->uid, &inode->base.uid_idx);

    if (status == 0)
        status = index_id(writer, node->gid, &inode->base.gid_idx);
    inode->base.mode = (uint16_t)node->mode;
    inode->base.mod_time = node->mtime;
    inode->base.inode_number = node->number;
    sqfs_meta_writer_get_position(writer->inodes, &block, &offset);
    node->reference = block << 16 | offset;
    return status ? status : sqfs_meta_writer_write_inode(writer->inodes, inode);
}

/* Fills in an inode of the extended type, which can hold anything, and writes a file's data. */
static int describe_leaf(struct writer *writer, const struct node *node, uint32_t attributes,
                         sqfs_inode_generic_t *inode)
{
    const struct content *content = &node->content;

    if (S_ISREG(node->mode)) {
        inode->base.type = SQFS_INODE_EXT_FILE;
        inode->data.file_ext = (sqfs_inode_file_ext_t){
            .file_size = content->size,
            .nlink = node->links,
            .fragment_idx = SQUASH_NONE,
            .xattr_idx = attributes,
        };
        if (content->blocks)
            return write_blocks(writer, content, &inode->data.file_ext);
        return content->size ? write_small(writer, content, &inode->data.file_ext) : 0;
    }
    if (S_ISLNK(node->mode)) {
        inode->base.type = SQFS_INODE_EXT_SLINK;
        inode->data.slink_ext =
            (sqfs_inode_slink_ext_t){node->links, inode->payload_bytes_used, attributes};
    } else if (S_ISCHR(node->mode) || S_ISBLK(node->mode)) {
        inode->base.type = S_ISCHR(node->mode) ? SQFS_INODE_EXT_CDEV : SQFS_INODE_EXT_BDEV;
        inode->data.dev_ext = (sqfs_inode_dev_ext_t){node->links, node->device, attributes};
    } else {
        inode->base.type = S_ISFIFO(node->mode) ? SQFS_INODE_EXT_FIFO : SQFS_INODE_EXT_SOCKET;
        inode->data.ipc_ext = (sqfs_inode_ipc_ext_t){node->links, attributes};
    }
    return 0;
}

/* Points a content at the place in the new layer where it has just been written. */
static void move_content(struct content *content, struct data_file *layer,
                         const sqfs_inode_file_ext_t *file)
{
    content->file = layer;
    content->start = file->blocks_start;
    content->has_fragment = file->fragment_idx != SQUASH_NONE;
    content->fragment = file->fragment_idx;
    content->fragment_offset = file->fragment_offset;
}

static int write_leaf(struct writer *writer, struct node *node)
{
    const void *payload = node->content.blocks;
    size_t size = node->content.block_count * sizeof(uint32_t);
    uint32_t attributes;

    if (node->target) {
        payload = node->target;
        size = strlen(node->target);
    }
    SCOPED_FREE sqfs_inode_generic_t *inode = memory_new(1, sizeof(*inode) + size);
    inode->payload_bytes_available = inode->payload_bytes_used = (uint32_t)size;
    if (payload)
        memcpy(inode->extra, payload, size);

    int status = index_attributes(writer, node, &attributes);
    if (status == 0)
        status = describe_leaf(writer, node, attributes, inode);
    if (status == 0 && S_ISREG(node->mode))
        move_content(&node->content, writer->layer, &inode->data.file_ext);
    return status ? status : write_inode(writer, node, inode);
}

static int write_listing(struct writer *writer, struct node *folder, struct name **names)
{
    uint32_t links = 2;
    uint32_t attributes;
    int status = sqfs_dir_writer_begin(writer->folder, 0);

    for (; *names && status == 0; names++) {
        const struct node *child = (*names)->node;

        links += S_ISDIR(child->mode);
        status = sqfs_dir_writer_add_entry(writer->folder, (*names)->text, child->number,
                                           child->reference, (uint16_t)child->mode);
    }
    if (status || (status = sqfs_dir_writer_end(writer->folder)) ||
        (status = index_attributes(writer, folder, &attributes)))
        return status;

    /* By convention the root's parent is one past the last inode. */
    uint32_t parent = folder->depth ? folder->parent->number : writer->super.inode_count + 1;
    SCOPED_FREE sqfs_inode_generic_t *inode =
        sqfs_dir_writer_create_inode(writer->folder, 0, attributes, parent);
    if (!inode)
        return SQFS_ERROR_ALLOC;
    if (inode->base.type == SQFS_INODE_DIR)
        inode->data.dir.nlink = links;
    else
        inode->data.dir_ext.nlink = links;
    return write_inode(writer, folder, inode);
}

static int write_node(struct writer *writer, struct node *node, struct error *err)
{
    if (node->number)
        return 0;
    node->number = ++writer->super.inode_count;
    node->layer = writer->layer;
    if (!S_ISDIR(node->mode))
        return squash_check(write_leaf(writer, node), err);

    SCOPED_FREE struct name **names = node_list_changes(node);
    for (size_t i = 0; names[i]; i++) {
        if (write_node(writer, names[i]->node, err) < 0)
            return -1;
    }
    return squash_check(write_listing(writer, node, names), err);
}

/* libsquashfs 1.2 writes past an array if the attribute sets fill their last block exactly. */
static int pad_attributes(struct writer *writer)
{
    const uint32_t per_block = SQFS_META_BLOCK_SIZE / sizeof(sqfs_xattr_id_t);
    int status = 0;

    for (uint32_t unused = 0, index;
         status == 0 && writer->attribute_sets > 0 && writer->attribute_sets % per_block == 0;
         unused++) {
        if ((status = sqfs_xattr_writer_begin(writer->attributes, 0)) == 0 &&
            (status = sqfs_xattr_writer_add(writer->attributes, "user.unused", &unused,
                                            sizeof(unused))) == 0)
            status = end_attributes(writer, &index);
    }
    return status;
}

static int write_table(struct writer *writer, sqfs_meta_writer_t *table, sqfs_u64 *start)
{
    int status = sqfs_meta_writer_flush(table);

    *start = writer->out.size;
    return status ? status : sqfs_meta_write_write_to_file(table);
}

static int write_tables(struct writer *writer)
{
    static const char padding[SQFS_DEVBLK_SIZE];
    sqfs_super_t *super = &writer->super;
    sqfs_file_t *file = &writer->out.file;
    sqfs_compressor_t *compressor = writer->spool->compressor;
    int status;

    if ((status = flush_fragment(writer)) || (status = pad_attributes(writer)) ||
        (status = write_table(writer, writer->inodes, &super->inode_table_start)) ||
        (status = write_table(writer, writer->listings, &super->directory_table_start)) ||
        (status = sqfs_frag_table_write(writer->fragments, file, super, compressor)) ||
        (status = sqfs_id_table_write(writer->ids, file, super, compressor)) ||
        (status = sqfs_xattr_writer_flush(writer->attributes, file, super, compressor)))
        return status;
    super->bytes_used = writer->out.size;
    status = sqfs_super_write(super, file);
    return status ? status : append(writer, padding, -writer->out.size % sizeof(padding));
}

static int begin(struct writer *writer)
{
    sqfs_file_t *file = &writer->out.file;
    sqfs_compressor_t *compressor = writer->spool->compressor;
    int status;

    writer->inodes = sqfs_meta_writer_create(file, compressor, SQFS_META_WRITER_KEEP_IN_MEMORY);
    writer->listings = sqfs_meta_writer_create(file, compressor, SQFS_META_WRITER_KEEP_IN_MEMORY);
    writer->folder = sqfs_dir_writer_create(writer->listings, 0);
    writer->fragments = sqfs_frag_table_create(0);
    writer->ids = sqfs_id_table_create(0);
    writer->attributes = sqfs_xattr_writer_create(0);
    if (!writer->inodes || !writer->listings || !writer->folder || !writer->fragments ||
        !writer->ids || !writer->attributes)
        return SQFS_ERROR_ALLOC;
    if ((status = sqfs_super_init(&writer->super, writer->layer->block_size, 0, SQFS_COMP_LZ4)) ||
        (status = sqfs_super_write(&writer->super, file)))
        return status;
    writer->super.flags |= SQFS_FLAG_COMPRESSOR_OPTIONS;
    return compressor->write_options(compressor, file);
}

static void writer_destroy(struct writer *writer)
{
    tdestroy(writer->known_ids, free);
    sqfs_destroy(writer->attributes);
    sqfs_destroy(writer->ids);
    sqfs_destroy(writer->fragments);
    sqfs_destroy(writer->folder);
    sqfs_destroy(writer->listings);
    sqfs_destroy(writer->inodes);
}

int squash_write(struct converter *converter, struct data_file *layer, struct error *err)
{
    SCOPED(writer_destroy)
    struct writer writer = {.spool = &converter->spool,
                            .layer = layer,
                            .out = squash_file(layer->fd, layer->offset, 0)};
    struct node *root = converter->tree.root;

    if (squash_check(begin(&writer), err) < 0 || write_node(&writer, root, err) < 0)
        return -1;
    writer.super.root_inode_ref = root->reference;
    if (squash_check(write_tables(&writer), err) < 0)
        return -1;
    layer->size = writer.out.size;
    return squash_open(layer, &writer.super, err);
}
