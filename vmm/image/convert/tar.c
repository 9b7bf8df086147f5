#include "vmm/image/convert/tar.h"

#include <string.h>

void tar_close(struct tar *tar)
{
    archive_read_free(TAKE(tar->archive));
}

int tar_failure(const struct tar *tar, struct error *err)
{
    const char *cause = archive_error_string(tar->archive);

    return fail(err, ERROR_BAD_IMAGE, "the tar is corrupt or cut short (%s)",
                cause ? cause : "no cause given");
}

static la_ssize_t feed(struct archive *archive, void *context, const void **data)
{
    struct tar *tar = context;
    la_ssize_t count = (la_ssize_t)tar->unused;

    (void)archive;
    if (count > 0) {
        *data = tar->chunk_end - count;
        tar->unused = 0;
    } else if ((count = tar->read(NULL, tar->context, data)) > 0) {
        tar->chunk_end = (const char *)*data + count;
        tar->chunk_size = (size_t)count;
        tar->fed += (uint64_t)count;
    }
    return count;
}

static la_int64_t skip(struct archive *archive, void *context, la_int64_t size)
{
    struct tar *tar = context;
    la_int64_t count = tar->skip ? tar->skip(NULL, tar->context, size) : 0;

    (void)archive;
    tar->fed += (uint64_t)count;
    return count;
}

int tar_open(struct tar *tar, struct error *err)
{
    struct archive *archive = tar->archive = archive_read_new();

    if (archive && archive_read_support_format_tar(archive) == ARCHIVE_OK &&
        (!tar->whole ||
         archive_read_set_options(archive, "tar:read_concatenated_archives") == ARCHIVE_OK) &&
        archive_read_open2(archive, tar, NULL, feed, skip, NULL) == ARCHIVE_OK)
        return 0;
    return fail(err, ERROR_BAD_IMAGE, "it is not a tar, plain or under gzip, zstd, xz or bzip2");
}

/* In Go's tar reader, which container runtimes use, only a regular file has content. After a pax
 * header, libarchive also honours the size of a link or a folder, and would skip entries. So this
 * starts a new reader at the current position. */
static int restart(struct tar *tar, struct error *err)
{
    tar->base = tar_position(tar);
    tar->unused = tar->fed - tar->base;
    tar->false_size = false;
    tar_close(tar);
    if (tar->unused > tar->chunk_size || tar_open(tar, err) < 0)
        return fail(err, ERROR_BAD_IMAGE,
                    "the tar is corrupt after a link or folder that has a size");
    return 0;
}

int tar_next(struct tar *tar, struct archive_entry **entry, struct error *err)
{
    if (tar->false_size && restart(tar, err) < 0)
        return -1;
    int status = archive_read_next_header(tar->archive, entry);
    const char *warning = status == ARCHIVE_WARN ? archive_error_string(tar->archive) : NULL;

    if (status == ARCHIVE_EOF)
        return 0;
    /* In the C locale, libarchive warns of a name that is not ASCII and keeps its bytes, as we
     * want. In a UTF-8 one it would normalise the name. */
    if (status != ARCHIVE_OK && !(warning && strstr(warning, "can't be converted")))
        return tar_failure(tar, err);
    bool regular = archive_entry_filetype(*entry) == AE_IFREG && !archive_entry_hardlink(*entry);
    tar->false_size = !regular && archive_entry_size(*entry) > 0;
    return archive_entry_pathname(*entry) ? 1 : fail(err, ERROR_BAD_IMAGE, "an entry has no name");
}

uint64_t tar_position(const struct tar *tar)
{
    return tar->base + (uint64_t)archive_filter_bytes(tar->archive, 0);
}

uint64_t tar_header_position(const struct tar *tar)
{
    return tar->base + (uint64_t)archive_read_header_position(tar->archive);
}
