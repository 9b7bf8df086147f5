#include "vmm/monitor/saved.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/machine.h"

struct saved_pages saved_disk;
struct saved_pages saved_memory;
struct saved_pages saved_root;

/* The bounds are checked again, since the file could have changed after the engine read it. */
static int load_index(struct saved_pages *pages, int fd, struct saved_range index, uint64_t limit)
{
    const size_t count = index.size / sizeof(*pages->extents);
    struct saved_extent *extents = calloc(count + 1, sizeof(*extents));
    uint64_t next = 0;

    *pages = (struct saved_pages){extents, count};
    if (!extents || fd_read_at(fd, extents, count * sizeof(*extents), index.offset) < 0)
        return -1;
    for (const struct saved_extent *each = extents; each < extents + count; each++) {
        if (each->start < next || each->start > limit || each->size > limit - each->start) {
            errno = EBADMSG;
            return -1;
        }
        next = each->start + each->size;
    }
    return 0;
}

int saved_open(const struct monitor_config *config, struct error *err)
{
    if (config->root_index.size &&
        load_index(&saved_root, MONITOR_FD_ROOT, config->root_index, config->root_size) < 0)
        return fail_errno(err, "cannot read the index of the image's layers");
    if (config->has_snapshot &&
        (load_index(&saved_disk, MONITOR_FD_SNAPSHOT, config->disk_index, config->disk) < 0 ||
         load_index(&saved_memory, MONITOR_FD_SNAPSHOT, config->memory_index, config->memory) < 0))
        return fail_errno(err, "cannot read the snapshot's index");
    return 0;
}

int saved_list_disk(int fd, uint64_t size)
{
    struct saved_extent *extents = NULL;

    for (uint64_t at = 0; at < size;) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        const off_t data = lseek(fd, (off_t)at, SEEK_DATA);
        /* cppcheck-suppress invalidFunctionArg ; the same */
        const off_t hole = data < 0 ? -1 : lseek(fd, data, SEEK_HOLE);

        if (hole < 0)
            return errno == ENXIO ? 0 : -1;
        const uint64_t start = MIN((uint64_t)data - (uint64_t)data % SAVE_PAGE, size);
        at = MIN(roundup((uint64_t)hole, SAVE_PAGE), size);
        /* cppcheck-suppress memleakOnRealloc ; saved_disk still has it */
        if (!(extents = reallocarray(extents, saved_disk.count + 1, sizeof(*extents))))
            return -1;
        extents[saved_disk.count++] = (struct saved_extent){start, at - start, start};
        saved_disk.extents = extents;
    }
    return 0;
}

const struct saved_extent *saved_find(const struct saved_pages *pages, uint64_t offset)
{
    size_t low = 0;

    for (size_t high = pages->count; low < high;) {
        const size_t middle = low + (high - low) / 2;

        if (pages->extents[middle].start + pages->extents[middle].size > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low < pages->count ? &pages->extents[low] : NULL;
}

static int read_part(const struct saved_pages *pages, uint64_t offset, uint8_t *data, size_t size)
{
    for (size_t done = 0, run; done < size; done += run) {
        const uint64_t at = offset + done;
        const struct saved_extent *extent = saved_find(pages, at);

        if (!extent || extent->start > at) {
            run = extent ? MIN(size - done, extent->start - at) : size - done;
            memset(data + done, 0, run);
            continue;
        }
        run = MIN(size - done, extent->start + extent->size - at);
        const uint64_t position = extent->position + (at - extent->start);
        const int fd =
            pages == &saved_root ? (int)(position >> EXTENT_FILE_SHIFT) : MONITOR_FD_SNAPSHOT;
        if (fd_read_at(fd, data + done, run, position % (UINT64_C(1) << EXTENT_FILE_SHIFT)) < 0)
            return -1;
    }
    return 0;
}

static int read_span(const struct saved_pages *pages, uint64_t offset, struct virtio_span data)
{
    for (size_t i = 0; i < data.count; offset += data.parts[i++].iov_len) {
        if (read_part(pages, offset, data.parts[i].iov_base, data.parts[i].iov_len) < 0)
            return -1;
    }
    return 0;
}

int saved_read_disk(uint64_t offset, struct virtio_span data)
{
    return read_span(&saved_disk, offset, data);
}

int saved_read_root(uint64_t offset, struct virtio_span data)
{
    return read_span(&saved_root, offset, data);
}

int saved_read_state(const struct monitor_config *config, void *data, size_t size, uint64_t offset,
                     struct error *err)
{
    const bool own = config->has_snapshot;
    const uint64_t start = own ? config->state.offset : config->disk + config->memory;

    if (fd_read_at(own ? MONITOR_FD_SNAPSHOT : MONITOR_FD_TEMPLATE, data, size, start + offset) ==
        0)
        return 0;
    return errno == ENODATA ? fail_template(err)
                            : fail_errno(err, "cannot read the machine's state");
}
