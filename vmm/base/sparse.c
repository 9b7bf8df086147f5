#include "vmm/base/sparse.h"

#include <linux/magic.h>
#include <string.h>
#include <sys/vfs.h>

#include "vmm/base/room.h"

static bool is_zeros(const uint8_t *data, size_t size)
{
    return data[0] == 0 && memcmp(data, data + 1, size - 1) == 0;
}

int sparse_write(struct sparse_writer *writer, const uint8_t *data, uint64_t size, uint64_t offset,
                 uint64_t unit)
{
    for (uint64_t start = 0, end; start < size; start = end + unit) {
        for (end = start; end < size && !is_zeros(data + end, MIN(unit, size - end));)
            end = MIN(end + unit, size);
        if (room_write_at(writer->fd, data + start, end - start, offset + start, writer->held) < 0)
            return -1;
        writer->held += end - start;
    }
    return 0;
}

uint64_t sparse_unit_for_mapping(const struct sparse_writer *writer, uint64_t piece)
{
    struct statfs info;

    /* A memfd is on a tmpfs that has no limit, and reports no blocks. */
    return fstatfs(writer->fd, &info) == 0 && info.f_type == TMPFS_MAGIC && info.f_blocks > 0
               ? piece
               : SPARSE_PAGE;
}
