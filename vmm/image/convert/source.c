#include "vmm/image/convert/source.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/convert/tar.h"

/* An archive of images has a few files for each layer. Past this it is a root file system. */
#define MEMBERS_MAX 50000

void source_close(struct source *source)
{
    rootfs_destroy(&source->members);
}

static int copy_archive(struct blob *input, struct budget budget, uint64_t *size, struct error *err)
{
    SCOPED_STREAM struct stream *stream = stream_open(input, NULL, &budget, err);
    const void *data;
    ssize_t count;

    if (!stream)
        return -1;
    /* Zeros are left as holes, so a typical decompression bomb takes no space before it is
     * detected. */
    for (*size = 0; (count = stream_next(stream, &data, err)) > 0; *size += (uint64_t)count) {
        if (!is_all_zeros(data, (size_t)count) &&
            room_write_at(CONVERTER_COPY, data, (size_t)count, *size, *size) < 0)
            return fail_state_write(err, "cannot write to the image store");
    }
    if (count == 0 && ftruncate(CONVERTER_COPY, (off_t)*size) < 0)
        return fail_state_write(err, "cannot write to the image store");
    return count < 0 ? -1 : 0;
}

int source_take_archive(struct source *source, struct converter *converter, int fd,
                        struct error *err)
{
    struct blob *archive = &source->archive;
    unsigned char start[CODEC_SNIFF_SIZE];
    off_t size = lseek(fd, 0, SEEK_END);
    ssize_t count = pread(fd, start, sizeof(start), 0);

    *archive = BLOB_NONE;
    archive->fd = fd;
    archive->part = size >= 0 && count >= 0;
    archive->length = archive->part ? (uint64_t)size : 0;
    if (!archive->part || codec_detect(start, (size_t)count)) {
        struct blob input = *archive;

        supervisor_expect(input.length);
        if (copy_archive(&input, converter->budget, &archive->length, err) < 0)
            return -1;
        /* Compression outside and inside the archive must not each get the whole allowance. */
        converter->budget.scale = (double)input.done / (double)MAX(archive->length, 1);
        archive->fd = CONVERTER_COPY;
        archive->part = true;
    }
    return archive->length ? 0 : fail(err, ERROR_BAD_IMAGE, "it is empty");
}

struct scan {
    struct blob archive;
    char chunk[8 * TAR_BLOCK];
};

static la_ssize_t scan_read(struct archive *tar, void *context, const void **data)
{
    struct scan *scan = context;
    struct blob *archive = &scan->archive;
    size_t size = MIN(sizeof(scan->chunk), archive->length - archive->done);

    (void)tar;
    *data = scan->chunk;
    if (fd_read_at(archive->fd, scan->chunk, size, archive->done) < 0)
        return ARCHIVE_FATAL;
    archive->done += size;
    return (la_ssize_t)size;
}

static la_int64_t scan_skip(struct archive *tar, void *context, la_int64_t size)
{
    struct blob *archive = &((struct scan *)context)->archive;
    uint64_t skipped = MIN((uint64_t)size, archive->length - archive->done);

    (void)tar;
    archive->done += skipped;
    return (la_int64_t)skipped;
}

/* `docker save` writes a layer that repeats as a link. */
static int add_member(struct source *source, const struct tar *tar, struct archive_entry *entry,
                      struct error *err)
{
    const char *path = archive_entry_pathname(entry);
    const char *target = archive_entry_symlink(entry);

    if (archive_entry_hardlink(entry))
        return rootfs_link(&source->members, path, archive_entry_hardlink(entry), err);
    SCOPED_NODE struct node *node = node_new(archive_entry_filetype(entry));
    if (S_ISLNK(node->mode))
        node->target = text_copy(target ? target : "");
    node->content.start = tar_position(tar);
    node->content.size = (uint64_t)archive_entry_size(entry);
    if (rootfs_add(&source->members, path, node, err) < 0)
        return fail_within(err, "%.300s", path);
    return 0;
}

/* An image that was packed together with its own folder has only that at the top. */
static void find_top(struct source *source)
{
    SCOPED_FREE struct name **names = node_list(source->members.root);

    if (names[0] && !names[1] && S_ISDIR(names[0]->node->mode))
        source->top = names[0]->text;
}

int source_list_archive(struct source *source, struct error *err)
{
    struct scan scan = {.archive = source->archive};
    SCOPED_TAR struct tar tar = {.context = &scan, .read = scan_read, .skip = scan_skip};
    struct archive_entry *entry;
    int status;

    source->top = "";
    if (tar_open(&tar, err) < 0) {
        error_prefix(err, "expected an OCI layout, a 'docker save' tar or a root file system");
        return -1;
    }
    rootfs_init(&source->members);
    while ((status = tar_next(&tar, &entry, err)) > 0) {
        if (source->members.entries > MEMBERS_MAX) {
            rootfs_destroy(&source->members);
            rootfs_init(&source->members);
            return 0;
        }
        if (add_member(source, &tar, entry, err) < 0)
            return -1;
    }
    if (status < 0)
        return -1;
    find_top(source);
    return 0;
}

int source_open(struct source *source, const char *name, struct blob *blob, struct error *err)
{
    char path[PATH_MAX];

    *blob = BLOB_NONE;
    if (!source->members.root) {
        blob->owned = true;
        return supervisor_ask(IMAGE_OPEN, name, &blob->fd, err) < 0 ? -1 : blob->fd >= 0;
    }
    if (snprintf(path, sizeof(path), "%s/%s", source->top, name) >= (int)sizeof(path))
        return 0;
    const struct node *member = rootfs_find(&source->members, path);
    if (!member || !S_ISREG(member->mode))
        return 0;
    *blob = source->archive;
    blob->start = member->content.start;
    blob->length = member->content.size;
    return 1;
}

int source_read(struct source *source, const char *name, struct buffer *text, struct error *err)
{
    SCOPED_BLOB struct blob blob = BLOB_NONE;
    int found = source_open(source, name, &blob, err);

    if (found > 0 && blob_read_all(&blob, text, err) < 0)
        return fail_within(err, "%s", name);
    return found;
}
