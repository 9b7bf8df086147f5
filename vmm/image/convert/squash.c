#include "vmm/image/convert/squash.h"

#include <errno.h>
#include <sqfs/error.h>

#include "vmm/base/fd.h"
#include "vmm/base/room.h"

static int read_at(sqfs_file_t *file, sqfs_u64 offset, void *data, size_t size)
{
    const struct squash_file *self = (const struct squash_file *)file;

    if (offset > self->size || size > self->size - offset)
        return SQFS_ERROR_OUT_OF_BOUNDS;
    if (fd_read_at(self->fd, data, size, self->start + offset) == 0)
        return 0;
    return errno == ENODATA || errno == EINVAL ? SQFS_ERROR_OUT_OF_BOUNDS : SQFS_ERROR_IO;
}

static int write_at(sqfs_file_t *file, sqfs_u64 offset, const void *data, size_t size)
{
    struct squash_file *self = (struct squash_file *)file;

    self->size = MAX(self->size, offset + size);
    offset += self->start;
    return room_write_at(self->fd, data, size, offset, offset) < 0 ? SQFS_ERROR_IO : 0;
}

static sqfs_u64 get_size(const sqfs_file_t *file)
{
    return ((const struct squash_file *)file)->size;
}

struct squash_file squash_file(int fd, uint64_t start, uint64_t size)
{
    return (struct squash_file){
        {.read_at = read_at, .write_at = write_at, .get_size = get_size}, fd, start, size};
}

static sqfs_s32 (*compress_always)(sqfs_compressor_t *, const sqfs_u8 *, sqfs_u32, sqfs_u8 *,
                                   sqfs_u32);

/* libsquashfs 1.2 keeps an lz4 block that came out larger, which unsquashfs takes for corruption.
 */
static sqfs_s32 compress_if_smaller(sqfs_compressor_t *compressor, const sqfs_u8 *in, sqfs_u32 size,
                                    sqfs_u8 *out, sqfs_u32 room)
{
    sqfs_s32 count = compress_always(compressor, in, size, out, room);

    return count >= (sqfs_s32)size ? 0 : count;
}

sqfs_compressor_t *squash_compressor(struct error *err)
{
    sqfs_compressor_config_t config;
    sqfs_compressor_t *compressor = NULL;
    int status = sqfs_compressor_config_init(&config, SQFS_COMP_LZ4, SQUASH_BLOCK_SIZE, 0);

    if (status == 0)
        status = sqfs_compressor_create(&config, &compressor);
    if (squash_check(status, err) < 0 || !compressor)
        return NULL;
    compress_always = compressor->do_block;
    compressor->do_block = compress_if_smaller;
    return compressor;
}

sqfs_compressor_t *squash_decompressor(SQFS_COMPRESSOR id, size_t block_size, struct error *err)
{
    sqfs_compressor_config_t config;
    sqfs_compressor_t *decompressor = NULL;
    int status = sqfs_compressor_config_init(&config, id, block_size, SQFS_COMP_FLAG_UNCOMPRESS);

    if (status == 0)
        status = sqfs_compressor_create(&config, &decompressor);
    return squash_check(status, err) < 0 ? NULL : decompressor;
}

uint32_t squash_pack(sqfs_compressor_t *compressor, const void *block, size_t size, void *packed,
                     const void **stored)
{
    int32_t count = compressor->do_block(compressor, block, (uint32_t)size, packed, (uint32_t)size);

    if (count > 0) {
        *stored = packed;
        return (uint32_t)count;
    }
    *stored = block;
    return (uint32_t)size | SQUASH_UNCOMPRESSED;
}

int squash_check(int status, struct error *err)
{
    switch (status) {
    case SQFS_ERROR_IO:
        return fail_state_write(err, "cannot use the image store");
    case SQFS_ERROR_ALLOC:
        return fail(err, ERROR_TOO_LARGE, "the converter is out of memory");
    case SQFS_ERROR_UNSUPPORTED:
        return fail(err, ERROR_BAD_IMAGE,
                    "the SquashFS data is corrupt, or is not under gzip, lz4, xz or zstd");
    case SQFS_ERROR_OVERFLOW:
        return fail(err, ERROR_TOO_LARGE,
                    "the image has more owners or files than SquashFS can hold");
    default:
        if (status < 0)
            return fail(err, ERROR_BAD_IMAGE, "the SquashFS data is corrupt (error %d)", -status);
        return status;
    }
}
