#include "vmm/monitor/ram.h"

#include <errno.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/saved.h"

/* Each split adds two mappings, and a process may have about 65,000. */
#define SPLITS_MAX 16384
/* A snapshot's extent that is smaller than this is quicker to copy than to map. */
#define MAPPED_SIZE_MIN (16 * KIB)

static uint8_t template_grains[MONITOR_MEMORY_MAX / TEMPLATE_GRAIN / 8];

bool ram_is_in_template(uint64_t offset)
{
    return template_grains[offset / TEMPLATE_GRAIN / 8] >> offset / TEMPLATE_GRAIN % 8 & 1;
}

static bool map_template(const struct monitor_config *config, uint8_t *ram, uint64_t start,
                         uint64_t end, int sharing)
{
    /* cppcheck-suppress leakReturnValNotUsed ; the address is fixed */
    return mmap(ram + start, end - start, PROT_READ | PROT_WRITE,
                sharing | MAP_FIXED | MAP_NORESERVE, MONITOR_FD_TEMPLATE,
                (off_t)(config->disk + start)) != MAP_FAILED;
}

/* The next data or hole in the template's memory, or the end of that memory. */
static uint64_t seek(const struct monitor_config *config, uint64_t from, int whence)
{
    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    off_t found = lseek(MONITOR_FD_TEMPLATE, (off_t)(config->disk + from), whence);

    if (found < 0)
        return whence == SEEK_DATA && errno != ENXIO ? from : config->memory;
    return MIN((uint64_t)found - config->disk, config->memory);
}

/* Linux maps a file's neighbouring pages along with one that is read, but only within one mapping.
 * With small mappings, the page tables show little more than what was touched. */
static void split_mapping(uint8_t *start, const uint8_t *end, int *splits_left)
{
    const size_t piece = MAX(4 * WORKING_PAGE, (size_t)getpagesize());

    while (start < end && (*splits_left)-- > 0 && madvise(start, piece, MADV_RANDOM) == 0)
        start += 2 * piece;
}

/* Only what the template's guest touched comes from the file. Reading the file's holes would fill
 * the host's page cache with zeros, and so double the cost of each new page. */
static bool map_clone(const struct monitor_config *config, uint8_t *ram)
{
    uint64_t data = seek(config, 0, SEEK_DATA);
    int splits_left = SPLITS_MAX;

    while (data < config->memory) {
        uint64_t start = data - data % TEMPLATE_GRAIN;
        uint64_t end;

        do {
            end = MIN(roundup(seek(config, data, SEEK_HOLE), TEMPLATE_GRAIN), config->memory);
            data = seek(config, end, SEEK_DATA);
        } while (data < MIN(end + TEMPLATE_GRAIN, config->memory));
        /* cppcheck-suppress leakReturnValNotUsed ; the address is fixed */
        if (!map_template(config, ram, start, end, MAP_PRIVATE))
            return false;
        for (uint64_t grain = start / TEMPLATE_GRAIN; grain * TEMPLATE_GRAIN < end; grain++)
            template_grains[grain / 8] |= (uint8_t)(1U << grain % 8);
        if (config->profile)
            split_mapping(ram + start, ram + end, &splits_left);
    }
    return true;
}

/* A host with larger pages than the one that saved it may have to copy an extent of any size. */
static bool is_mapped(const struct saved_extent *extent, uint64_t size_min)
{
    return extent->size >= size_min &&
           (extent->start | extent->size | extent->position) % (size_t)getpagesize() == 0;
}

/* The least size at which there are few enough extents to map them all. */
static uint64_t choose_mapped_size(void)
{
    for (uint64_t size_min = MAPPED_SIZE_MIN;; size_min *= 2) {
        size_t count = 0;

        for (size_t i = 0; i < saved_memory.count; i++)
            count += is_mapped(&saved_memory.extents[i], size_min);
        if (count <= SPLITS_MAX)
            return size_min;
    }
}

/* What is mapped is read only when it is touched, and is shared by all copies of the snapshot. The
 * copies come second, or one could fault in a huge page where mappings are about to go. */
static bool map_snapshot(uint8_t *ram)
{
    const struct saved_extent *end = saved_memory.extents + saved_memory.count;
    const uint64_t size_min = choose_mapped_size();

    for (const struct saved_extent *each = saved_memory.extents; each < end; each++) {
        if (is_mapped(each, size_min) &&
            /* cppcheck-suppress leakReturnValNotUsed ; the address is fixed */
            mmap(ram + each->start, each->size, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, MONITOR_FD_SNAPSHOT,
                 (off_t)each->position) == MAP_FAILED)
            return false;
    }
    for (const struct saved_extent *each = saved_memory.extents; each < end; each++) {
        if (!is_mapped(each, size_min) &&
            fd_read_at(MONITOR_FD_SNAPSHOT, ram + each->start, each->size, each->position) < 0)
            return false;
    }
    return true;
}

uint8_t *ram_map(const struct monitor_config *config, struct error *err)
{
    /* Aligned, so that the host can back the guest with huge pages. */
    uint8_t *space = mmap(NULL, config->memory + TEMPLATE_GRAIN, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    bool mapped = space != MAP_FAILED;
    uint8_t *ram =
        mapped ? space + (TEMPLATE_GRAIN - (uintptr_t)space % TEMPLATE_GRAIN) % TEMPLATE_GRAIN
               : NULL;

    if (mapped && config->profile)
        madvise(ram, config->memory, MADV_NOHUGEPAGE);
    if (mapped && config->mode == MONITOR_TEMPLATE)
        mapped = map_template(config, ram, 0, config->memory, MAP_SHARED);
    if (mapped && has_template(config))
        mapped = map_clone(config, ram);
    if (mapped && saved_memory.count)
        mapped = map_snapshot(ram);
    if (!mapped) {
        error_set_errno(err, "cannot map the guest's memory");
        return NULL;
    }
    return ram;
}
