#include "vmm/monitor/dump.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/monitor/page_map.h"
#include "vmm/monitor/ram.h"
#include "vmm/monitor/saved.h"

static int send_all(int stream, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        const struct iovec rest = {(char *)data + done, size - done};
        /* The same as write(), by a call that the monitor's filter allows for its disk. */
        /* cppcheck-suppress invalidFunctionArg ; -1 is the current position */
        const ssize_t count = TEMP_FAILURE_RETRY(pwritev2(stream, &rest, 1, -1, 0));

        if (count < 0)
            return -1;
        done += (size_t)count;
    }
    return 0;
}

static int send_record(int stream, const uint8_t *data, uint64_t size, uint64_t offset)
{
    const struct save_record record = {.offset = offset, .size = (uint32_t)size};

    return send_all(stream, &record, sizeof(record)) < 0 ? -1 : send_all(stream, data, size);
}

/* Sends each run of the `count` pages at `data` that are `wanted`. */
static int send_pages(int stream, const uint8_t *data, uint64_t offset, size_t page_size,
                      const bool *wanted, size_t count)
{
    for (size_t start = 0, end; start < count; start = MAX(end, start + 1)) {
        const size_t limit = MIN(count, start + SAVE_RECORD_MAX / page_size);

        for (end = start; end < limit && wanted[end];)
            end++;
        if (end > start && send_record(stream, data + start * page_size, (end - start) * page_size,
                                       offset + start * page_size) < 0)
            return -1;
    }
    return 0;
}

static bool is_zeros(const uint8_t *page, size_t size)
{
    return page[0] == 0 && memcmp(page, page + 1, size - 1) == 0;
}

/* Reads the disk wherever it started with data or the guest has written. The overlay's holes are no
 * guide, since a write that the host has lost leaves one. */
int dump_disk(struct virtio_block *disk, int stream)
{
    static uint8_t chunk[128 * KIB];
    bool wanted[sizeof(chunk) / SAVE_PAGE];

    for (uint64_t at = 0; at < disk->size; at += sizeof(chunk)) {
        const struct saved_extent *extent = saved_find(&saved_disk, at);

        at = virtio_block_next_written(disk, at, extent ? MAX(extent->start, at) : disk->size);
        struct iovec part = {chunk, MIN(sizeof(chunk), disk->size - at)};
        const size_t count = part.iov_len / SAVE_PAGE;
        if (virtio_block_read(disk, at, (struct virtio_span){&part, 1, part.iov_len}) < 0)
            return -1;
        for (size_t i = 0; i < count; i++)
            wanted[i] = !is_zeros(chunk + i * SAVE_PAGE, SAVE_PAGE);
        if (send_pages(stream, chunk, at, SAVE_PAGE, wanted, count) < 0)
            return -1;
    }
    return 0;
}

/* A page that cannot be compared counts as different. */
static bool differs_from_template(const struct monitor_config *config, const uint8_t *ram,
                                  uint64_t offset, size_t size)
{
    static uint8_t original[64 * KIB];

    if (!ram_is_in_template(offset))
        return !is_zeros(ram + offset, size);
    return fd_read_at(MONITOR_FD_TEMPLATE, original, size, config->disk + offset) < 0 ||
           memcmp(ram + offset, original, size) != 0;
}

/* Adds the pages that came from a snapshot, so that the new one does not depend on it. Returns
 * whether there are any. */
static bool add_inherited(uint64_t start, size_t page_size, bool *wanted, size_t count)
{
    const uint64_t end = start + count * page_size;
    uint64_t at = start;

    for (const struct saved_extent *extent;
         at < end && (extent = saved_find(&saved_memory, at)) && extent->start < end;) {
        const size_t first = (MAX(extent->start, start) - start) / page_size;

        at = MIN(extent->start + extent->size, end);
        memset(wanted + first, true, (at - start + page_size - 1) / page_size - first);
    }
    return at > start;
}

int dump_memory(const struct machine *machine, const uint8_t *state, size_t size, int stream)
{
    const struct monitor_config *config = machine->config;
    /* The regions of memory are one mapping, in order. */
    const uint8_t *ram = machine->memory.regions[0].host;
    const size_t page_size = (size_t)getpagesize();
    bool wanted[PAGE_MAP_BATCH];

    for (uint64_t at = 0; at < config->memory; at += PAGE_MAP_BATCH * page_size) {
        const size_t count = MIN(PAGE_MAP_BATCH, (config->memory - at) / page_size);
        const bool any_written = page_map_find_written(ram + at, count, wanted);

        if (!add_inherited(at, page_size, wanted, count) && !any_written)
            continue;
        for (size_t i = 0; i < count; i++)
            wanted[i] =
                wanted[i] && differs_from_template(config, ram, at + i * page_size, page_size);
        if (send_pages(stream, ram + at, config->disk + at, page_size, wanted, count) < 0)
            return -1;
    }
    return send_record(stream, state, size, config->disk + config->memory);
}

int dump_end(const struct virtio_block *disk, int stream, bool sent, struct error *err)
{
    const struct save_record end = {.cause = sent ? 0 : errno ? (uint32_t)errno : EIO};
    char byte;

    (void)!send_all(stream, &end, sizeof(end));
    if (virtio_block_check(disk, err) < 0)
        return -1;
    (void)!TEMP_FAILURE_RETRY(message_receive(stream, &byte, 1, NULL, 0));
    return 0;
}
