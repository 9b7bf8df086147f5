#include "vmm/monitor/prefetch.h"

#include <sys/ioctl.h>
#include <sys/uio.h>

#include "vmm/monitor/pre_fault.h"
#include "vmm/monitor/saved.h"

static uint64_t offset_of(uint32_t page)
{
    return (uint64_t)(page & ~WORKING_PAGE_WRITTEN) * WORKING_PAGE;
}

/* Where the host can, gives the guest's page tables the entries that it would have faulted for. */
static void map_pages(const struct machine *machine, const uint32_t *pages, const uint32_t *end)
{
    const struct guest_region *region = machine->memory.regions;
    const uint8_t *ram = region->host;

    while (pages < end) {
        uint64_t start = offset_of(*pages++);
        uint64_t stop = start + WORKING_PAGE;

        while (pages < end && offset_of(*pages) == stop)
            stop = offset_of(*pages++) + WORKING_PAGE;
        while (ram + start >= region->host + region->size)
            region++;
        uint64_t within = (uint64_t)(ram + start - region->host);
        struct pre_fault range = {.address = region->start.value + within,
                                  .size = MIN(stop - start, region->size - within)};
        if (ioctl(machine->vcpus[0].fd, PRE_FAULT_MEMORY, &range) < 0)
            return;
    }
}

void prefetch(const struct machine *machine)
{
    const struct monitor_config *config = machine->config;
    struct working_set set;
    const uint64_t at = config->disk + config->memory + WORKING_SET_OFFSET(config->working_set);

    if (!has_template(config))
        return;
    ssize_t size = preadv(MONITOR_FD_TEMPLATE, &(struct iovec){&set, sizeof(set)}, 1, (off_t)at);

    if (size < (ssize_t)sizeof(set.count) ||
        set.count > ((size_t)size - sizeof(set.count)) / sizeof(*set.pages))
        return;
    const uint32_t *end = set.pages + set.count;
    for (const uint32_t *page = set.pages; page < end; page++) {
        if (offset_of(*page) >= config->memory ||
            (page > set.pages && offset_of(*page) <= offset_of(page[-1])))
            return;
        /* A write that changes nothing makes the clone its own copy. */
        if (*page & WORKING_PAGE_WRITTEN)
            __atomic_fetch_or(machine->memory.regions[0].host + offset_of(*page), 0,
                              __ATOMIC_RELAXED);
    }
    map_pages(machine, set.pages, end);
}
