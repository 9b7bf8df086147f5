#include "vmm/image/convert/content.h"

#include <sqfs/block.h>
#include <sqfs/error.h>
#include <sqfs/super.h>

#include "vmm/image/convert/squash.h"
#include "vmm/image/convert/supervisor.h"

/* The converter has one thread. Only the pages that a file's block size needs are ever touched. */
static unsigned char packed[SQFS_MAX_BLOCK_SIZE];
static unsigned char block[SQFS_MAX_BLOCK_SIZE];

/* The last fragment that was read, since neighbours in a folder usually share one. */
static struct {
    const struct data_file *file;
    uint32_t index;
    size_t size;
    unsigned char data[SQFS_MAX_BLOCK_SIZE];
} cached;

void data_file_destroy(struct data_file *file)
{
    if (cached.file == file)
        cached.file = NULL;
    sqfs_destroy(TAKE(file->decompressor));
    free(TAKE(file->fragments));
}

uint64_t content_stored_size(const struct content *content)
{
    uint64_t size = 0;

    for (uint32_t i = 0; i < content->block_count; i++)
        size += SQFS_ON_DISK_BLOCK_SIZE(content->blocks[i]);
    return size;
}

uint64_t content_data_size(const struct content *content)
{
    uint64_t size = content->size;

    for (uint64_t i = 0; i < content->block_count; i++) {
        const uint64_t block_size = content->file->block_size;

        if (SQFS_IS_SPARSE_BLOCK(content->blocks[i]))
            size -= MIN(block_size, content->size - i * block_size);
    }
    return size;
}

static int read_stored(const struct data_file *file, uint64_t start, void *data, size_t size)
{
    struct squash_file in = squash_file(file->fd, file->offset, file->size);

    if (file->shows_progress)
        supervisor_advance(size);
    return in.file.read_at(&in.file, start, data, size);
}

/* Returns the unpacked size, or a libsquashfs error. */
static int read_block(const struct data_file *file, uint64_t start, uint32_t word, void *out)
{
    const uint32_t size = SQFS_ON_DISK_BLOCK_SIZE(word);
    const bool is_packed = SQFS_IS_BLOCK_COMPRESSED(word);

    if (size > file->block_size)
        return SQFS_ERROR_CORRUPTED;
    int status = read_stored(file, start, is_packed ? packed : out, size);
    if (status || !is_packed)
        return status ? status : (int)size;
    status = file->decompressor->do_block(file->decompressor, packed, size, out, file->block_size);
    return status ? status : SQFS_ERROR_CORRUPTED;
}

/* Points *data at the last `size` bytes of the content. Returns a libsquashfs status. */
static int read_tail(const struct content *content, size_t size, const void **data)
{
    const struct data_file *file = content->file;

    if (!content->has_fragment) {
        *data = block;
        return size > sizeof(block) ? SQFS_ERROR_CORRUPTED
                                    : read_stored(file, content->start, block, size);
    }
    if (cached.file != file || cached.index != content->fragment) {
        const struct fragment *fragment = &file->fragments[content->fragment];
        const int count = read_block(file, fragment->start, fragment->word, cached.data);

        cached.file = count < 0 ? NULL : file;
        if (count < 0)
            return count;
        cached.index = content->fragment;
        cached.size = (size_t)count;
    }
    if (content->fragment_offset > cached.size || size > cached.size - content->fragment_offset)
        return SQFS_ERROR_CORRUPTED;
    *data = cached.data + content->fragment_offset;
    return 0;
}

int content_read(const struct content *content, content_sink *sink, void *context,
                 struct error *err)
{
    uint64_t start = content->start;
    uint64_t offset = 0;
    const void *tail = NULL;

    for (uint32_t i = 0; i < content->block_count; i++) {
        const uint32_t word = content->blocks[i];

        if (!SQFS_IS_SPARSE_BLOCK(word)) {
            int size = read_block(content->file, start, word, block);

            if (size > 0 && (uint64_t)size > content->size - offset)
                size = SQFS_ERROR_CORRUPTED;
            if (squash_check(size, err) < 0 || sink(context, offset, block, (size_t)size, err) < 0)
                return -1;
        }
        start += SQFS_ON_DISK_BLOCK_SIZE(word);
        offset += content->file->block_size;
    }
    if (offset >= content->size)
        return 0;
    if (squash_check(read_tail(content, content->size - offset, &tail), err) < 0)
        return -1;
    return sink(context, offset, tail, content->size - offset, err);
}
