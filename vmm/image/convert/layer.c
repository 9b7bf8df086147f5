/* Turns the entries of a tar into changes to the tree. */
#include <limits.h>
#include <sqfs/xattr.h>

#include "vmm/base/memory.h"
#include "vmm/image/convert/converter.h"
#include "vmm/image/convert/tar.h"

#define OVERLAY_PREFIX "trusted.overlay."

struct layer {
    struct converter *converter;
    struct rootfs *tree;
    struct stream *stream;
    enum tar_kind kind;
    struct tar tar;
    bool ended; /* the stream has no more */
    bool read_failed;
    struct error cause; /* why, if read_failed */
};

/* libarchive's read callback. Pads the end with zeros, because some tools end a layer right after
 * its last file's last byte. */
static la_ssize_t feed(struct archive *tar, void *context, const void **data)
{
    static const char padding[3 * TAR_BLOCK];
    struct layer *layer = context;

    (void)tar;
    if (layer->ended || layer->read_failed)
        return layer->read_failed ? ARCHIVE_FATAL : 0;
    ssize_t count = stream_next(layer->stream, data, &layer->cause);
    layer->read_failed = count < 0;
    layer->ended = count == 0;
    if (!layer->ended)
        return layer->read_failed ? ARCHIVE_FATAL : count;
    *data = padding;
    return sizeof(padding);
}

/* Fails if the tar, without feed()'s padding, ends before `position`. */
static int check_not_truncated(const struct layer *layer, uint64_t position, struct error *err)
{
    return position > layer->stream->done ? fail(err, ERROR_BAD_IMAGE, "the tar is cut short") : 0;
}

int layer_add_attribute(struct converter *converter, struct node *node,
                        const struct attribute *attribute, struct error *err)
{
    if (strlen(attribute->name) > XATTR_NAME_MAX || attribute->size > XATTR_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "its attribute %.100s is larger than Linux allows",
                    attribute->name);
    /* Drop these: they would control the overlayfs that the guest mounts on the image. */
    if (strncmp(attribute->name, OVERLAY_PREFIX, strlen(OVERLAY_PREFIX)) == 0)
        return 0;
    if (sqfs_get_xattr_prefix_id(attribute->name) >= 0)
        return node_add_attribute(node, attribute, err);
    converter->dropped_attributes++;
    return 0;
}

static int read_metadata(struct converter *converter, struct archive_entry *entry,
                         struct node *node, struct error *err)
{
    uint64_t uid = (uint64_t)archive_entry_uid(entry);
    uint64_t gid = (uint64_t)archive_entry_gid(entry);
    struct attribute attribute;

    if (uid >= UINT32_MAX || gid >= UINT32_MAX)
        return fail(err, ERROR_BAD_IMAGE, "its owner or group is out of range");
    node->uid = (uint32_t)uid;
    node->gid = (uint32_t)gid;
    node->mtime = (uint32_t)MIN(MAX(archive_entry_mtime(entry), 0), UINT32_MAX);
    if (archive_entry_acl_types(entry) != 0)
        converter->dropped_attributes++;
    archive_entry_xattr_reset(entry);
    while (archive_entry_xattr_next(entry, &attribute.name, &attribute.value, &attribute.size) ==
           ARCHIVE_OK) {
        if (layer_add_attribute(converter, node, &attribute, err) < 0)
            return -1;
    }
    return 0;
}

static int read_content(struct layer *layer, struct archive_entry *entry, struct node *node,
                        struct error *err)
{
    struct spool *spool = &layer->converter->spool;
    uint64_t position = tar_position(&layer->tar);
    const void *data;
    size_t size;
    la_int64_t offset;
    int status;

    node->content.size = (uint64_t)archive_entry_size(entry);
    /* Up to a chunk of this file has been counted already. */
    if (archive_entry_sparse_count(entry) == 0 && node->content.size > STREAM_CHUNK &&
        budget_check(&layer->converter->budget, node->content.size - STREAM_CHUNK,
                     blob_unread(layer->stream->blob), err) < 0)
        return -1;
    spool_begin(spool, &node->content);
    while ((status = archive_read_data_block(layer->tar.archive, &data, &size, &offset)) ==
           ARCHIVE_OK) {
        position += size;
        if (check_not_truncated(layer, position, err) < 0 ||
            spool_write(spool, (uint64_t)offset, data, size, err) < 0)
            return -1;
    }
    return status == ARCHIVE_EOF ? spool_end(spool, err) : tar_failure(&layer->tar, err);
}

static int read_target(struct archive_entry *entry, struct node *node, struct error *err)
{
    const char *target = archive_entry_symlink(entry);

    if (!target || !*target || strlen(target) >= PATH_MAX)
        return fail(err, ERROR_BAD_IMAGE,
                    "it is a symbolic link whose target is empty or too long");
    node->mode |= ACCESSPERMS;
    node->target = text_copy(target);
    return 0;
}

/* As the kernel's new_encode_dev(). */
static uint32_t device_number(struct archive_entry *entry)
{
    uint32_t major = (uint32_t)archive_entry_rdevmajor(entry);
    uint32_t minor = (uint32_t)archive_entry_rdevminor(entry);

    return (minor & 0xff) | (major & 0xfff) << 8 | (minor & ~0xffU) << 12;
}

static int apply_entry(struct layer *layer, struct archive_entry *entry, struct error *err)
{
    struct rootfs *tree = layer->tree;
    const char *path = archive_entry_pathname(entry);
    int status = layer->kind == TAR_ROOT ? 0 : rootfs_whiteout(tree, path, err);

    if (status != 0)
        return MIN(status, 0);
    if (archive_entry_hardlink(entry))
        return rootfs_link(tree, path, archive_entry_hardlink(entry), err);

    SCOPED_NODE struct node *node = node_new(archive_entry_mode(entry) & (S_IFMT | ALLPERMS));
    if (read_metadata(layer->converter, entry, node, err) < 0)
        return -1;
    if (S_ISREG(node->mode))
        status = read_content(layer, entry, node, err);
    else if (S_ISLNK(node->mode))
        status = read_target(entry, node, err);
    else if (S_ISCHR(node->mode) || S_ISBLK(node->mode))
        node->device = device_number(entry);
    else if (!S_ISDIR(node->mode) && !S_ISFIFO(node->mode))
        return fail(err, ERROR_BAD_IMAGE, "it is of an unknown type");

    /* Overlayfs's own whiteout acts as one under Docker too. */
    if (node_is_whiteout(node))
        return rootfs_hide(tree, path, err);
    return status < 0 ? -1 : rootfs_add(tree, path, node, err);
}

static int apply_entries(struct layer *layer, struct error *err)
{
    struct tar *tar = &layer->tar;
    struct archive_entry *entry;
    int status;

    /* Without a digest, a block of zeros may be damage, or the join of two tars. Read past it, so
     * that no file is silently lost. */
    *tar = (struct tar){.context = layer, .read = feed, .whole = layer->kind != TAR_SEALED};
    if (tar_open(tar, err) < 0)
        return -1;
    while ((status = tar_next(tar, &entry, err)) > 0) {
        if (check_not_truncated(layer, tar_position(tar), err) < 0 ||
            apply_entry(layer, entry, err) < 0)
            return fail_within(err, "%.300s", archive_entry_pathname(entry));
    }
    if (status < 0 || layer->kind == TAR_SEALED)
        return status;
    /* Without a digest, only the end marker shows that nothing is missing. */
    return check_not_truncated(layer, tar_header_position(tar) + TAR_BLOCK, err);
}

static void note_layer(struct converter *converter, const char *digest)
{
    converter->budget.repeating = digest && json_get_flag(converter->layers_read, digest);
    if (digest)
        json_set_flag(converter->layers_read, digest, true);
}

int layer_read(struct converter *converter, struct rootfs *tree, struct blob *blob,
               const char *digest, enum tar_kind kind, struct error *err)
{
    note_layer(converter, digest ? digest : blob->digest);
    SCOPED_STREAM struct stream *stream = stream_open(blob, digest, &converter->budget, err);
    struct layer layer = {.converter = converter, .tree = tree, .stream = stream, .kind = kind};

    if (!stream)
        return -1;
    int status = apply_entries(&layer, err);
    tar_close(&layer.tar);
    if (status == 0 && !layer.read_failed && stream_finish(stream, err) == 0) {
        rootfs_seal(tree);
        return 0;
    }
    if (layer.read_failed)
        *err = layer.cause;

    /* If the blob fails verification, report that: the parse error is only a symptom. */
    struct error corruption;
    if (err->code == ERROR_BAD_IMAGE && blob_verify(blob, &corruption) < 0)
        *err = corruption;
    return -1;
}

int layer_apply(struct converter *converter, struct blob *blob, const char *digest,
                enum tar_kind kind, struct error *err)
{
    return layer_read(converter, &converter->tree, blob, digest, kind, err);
}
