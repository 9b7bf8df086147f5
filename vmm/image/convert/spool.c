#include "vmm/image/convert/spool.h"

#include <elf.h>
#include <sqfs/block.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/base/units.h"
#include "vmm/image/limits.h"

int spool_init(struct spool *spool, int fd, struct budget *budget, struct error *err)
{
    spool->file = (struct data_file){
        .fd = fd,
        .block_size = SQUASH_BLOCK_SIZE,
        .decompressor = squash_decompressor(SQFS_COMP_LZ4, SQUASH_BLOCK_SIZE, err),
    };
    spool->budget = budget;
    spool->compressor = squash_compressor(err);
    return spool->file.decompressor && spool->compressor ? 0 : -1;
}

void spool_begin(struct spool *spool, struct content *content)
{
    content->file = &spool->file;
    content->start = spool->file.size;
    spool->content = content;
    spool->done = spool->filled = spool->capacity = 0;
}

static int store(struct spool *spool, const void *data, size_t size, struct error *err)
{
    const uint64_t quota = spool->budget->quota;

    /* The store checks the quota only once the image has been made. */
    if (quota && spool->file.size + size > IMAGE_SPOOL_QUOTA_FACTOR * quota)
        return fail(err, ERROR_TOO_LARGE, "the files are far over the key's quota of %s",
                    units_format_size(quota).text);
    if (room_write_at(spool->file.fd, data, size, spool->file.size, spool->file.size) < 0)
        return fail_state_write(err, "cannot write to the image store");
    spool->file.size += size;
    return 0;
}

/* Records the block that ends at spool->done. */
static void add_word(struct spool *spool, uint32_t word)
{
    struct content *content = spool->content;
    size_t index = (spool->done - 1) / spool->file.block_size;

    if (index >= spool->capacity) {
        spool->capacity = MAX(4, 2 * spool->capacity);
        content->blocks = memory_resize(content->blocks, spool->capacity, sizeof(*content->blocks));
    }
    content->blocks[index] = word;
    content->block_count = (uint32_t)index + 1;
}

static void note_machine(struct spool *spool)
{
    const unsigned char *machine = spool->block + offsetof(Elf64_Ehdr, e_machine);

    if (spool->filled < sizeof(Elf32_Ehdr) || memcmp(spool->block, ELFMAG, SELFMAG) != 0)
        return;
    int low = spool->block[EI_DATA] == ELFDATA2MSB;
    spool->content->machine = (uint16_t)(machine[low] | machine[!low] << 8);
}

static int flush(struct spool *spool, struct error *err)
{
    size_t size = spool->filled;
    const void *stored;

    if (spool->done == size)
        note_machine(spool);
    spool->filled = 0;
    if (spool->content->size < spool->file.block_size)
        return store(spool, spool->block, size, err);
    if (is_all_zeros(spool->block, size)) {
        add_word(spool, 0);
        return 0;
    }
    uint32_t word = squash_pack(spool->compressor, spool->block, size, spool->packed, &stored);
    add_word(spool, word);
    return store(spool, stored, SQFS_ON_DISK_BLOCK_SIZE(word), err);
}

/* NULL `data` is a hole. */
static int append(struct spool *spool, const char *data, uint64_t size, struct error *err)
{
    for (uint64_t taken = 0, count; taken < size; taken += count) {
        count = MIN(size - taken, spool->file.block_size - spool->filled);
        spool->done += count;
        if (!data && count == spool->file.block_size) {
            add_word(spool, 0);
        } else {
            if (data)
                memcpy(spool->block + spool->filled, data + taken, count);
            else if (budget_spend(spool->budget, count, err) == 0)
                memset(spool->block + spool->filled, 0, count);
            else
                return -1;
            spool->filled += count;
            const bool is_complete =
                spool->filled == spool->file.block_size || spool->done == spool->content->size;
            if (is_complete && flush(spool, err) < 0)
                return -1;
        }
    }
    return 0;
}

int spool_write(struct spool *spool, uint64_t offset, const void *data, size_t size,
                struct error *err)
{
    uint64_t total = spool->content->size;

    if (offset < spool->done || offset > total || size > total - offset)
        return fail(err, ERROR_BAD_IMAGE, "its parts overlap, or go past its size");
    uint64_t hole = offset - spool->done;
    if (hole > IMAGE_HOLES_MAX - spool->holes)
        return fail(err, ERROR_TOO_LARGE, "the image's sparse files have over 1 TiB of holes");
    spool->holes += hole;
    return append(spool, NULL, hole, err) < 0 ? -1 : append(spool, data, size, err);
}

int spool_end(struct spool *spool, struct error *err)
{
    return spool_write(spool, spool->content->size, NULL, 0, err);
}

struct copy {
    struct spool *spool;
    struct budget *budget;
};

static int copy_piece(void *context, uint64_t offset, const void *data, size_t size,
                      struct error *err)
{
    const struct copy *copy = context;

    if (copy->budget && budget_spend(copy->budget, size, err) < 0)
        return -1;
    return spool_write(copy->spool, offset, data, size, err);
}

int spool_copy(struct spool *spool, struct content *content, struct budget *budget,
               struct error *err)
{
    const struct content from = *content;

    *content = (struct content){.size = from.size};
    spool_begin(spool, content);
    const int status = content_read(&from, copy_piece, &(struct copy){spool, budget}, err);
    free(from.blocks);
    return status < 0 ? -1 : spool_end(spool, err);
}
