#include "vmm/monitor/page_map.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/monitor/saved.h"

/* Linux's Documentation/admin-guide/mm/pagemap.rst */
#define PAGE_PRESENT (UINT64_C(1) << 63)
#define PAGE_SWAPPED (UINT64_C(1) << 62)
#define PAGE_OF_FILE (UINT64_C(1) << 61)

static int page_map = -1;

bool page_map_find_written(const uint8_t *start, size_t count, bool *written)
{
    static uint64_t entries[PAGE_MAP_BATCH];
    const uint64_t first = (uintptr_t)start / (size_t)getpagesize();
    const size_t size = count * sizeof(*entries);
    bool any = false;

    if (page_map < 0 || fd_read_at(page_map, entries, size, first * sizeof(*entries)) < 0) {
        memset(written, true, count);
        return true;
    }
    memset(written, false, count);
    for (size_t i = 0; i < count; i++) {
        if (entries[i] & (PAGE_PRESENT | PAGE_SWAPPED) && !(entries[i] & PAGE_OF_FILE))
            any = written[i] = true;
    }
    return any;
}

/* A /proc of another process id namespace would give another process's map, and a save would then
 * leave pages out. So the map must show a write that this process makes. */
static bool is_own_map(void)
{
    const size_t size = (size_t)getpagesize();
    uint8_t *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool written;

    if (page == MAP_FAILED)
        return false;
    const bool before = page_map_find_written(page, 1, &written);
    *(volatile uint8_t *)page = 1;
    const bool after = page_map_find_written(page, 1, &written);
    munmap(page, size);
    return after && !before;
}

int page_map_receive(struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    char byte = 0;

    if (message_send(MONITOR_FD_CONTROL, &byte, 1, NULL, 0) < 0 ||
        message_receive(MONITOR_FD_CONTROL, &byte, 1, &fds, 0) != 1)
        return fail_errno(err, "cannot reach the supervisor");
    page_map = fds.count ? fd_take(&fds.fds[0]) : -1;
    if (!is_own_map())
        fd_close(&page_map);
    return 0;
}
