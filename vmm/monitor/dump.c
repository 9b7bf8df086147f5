#include "vmm/monitor/dump.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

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

static bool is_zero_page(const uint8_t *page)
{
    return page[0] == 0 && memcmp(page, page + 1, SAVE_PAGE - 1) == 0;
}

/* Sends each run of pages that are not all zeros. `size` is whole pages. */
static int send_pages(int stream, const uint8_t *data, uint64_t size, uint64_t offset)
{
    for (uint64_t start = 0, end; start < size; start = MAX(end, start + SAVE_PAGE)) {
        const uint64_t limit = MIN(size, start + SAVE_RECORD_MAX);

        for (end = start; end < limit && !is_zero_page(data + end);)
            end += SAVE_PAGE;
        if (end > start && send_record(stream, data + start, end - start, offset + start) < 0)
            return -1;
    }
    return 0;
}

/* Reads the disk wherever its base has data or the guest has written. The overlay's holes are no
 * guide, since a write that the host has lost leaves one. */
static int send_disk(struct virtio_block *disk, int stream)
{
    static uint8_t chunk[256 * KIB];

    for (uint64_t at = 0; at < disk->size; at += sizeof(chunk)) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        const off_t found = lseek(disk->base, (off_t)at, SEEK_DATA);

        if (found < 0 && errno != ENXIO)
            return -1;
        const uint64_t data = found < 0 ? disk->size : MIN((uint64_t)found, disk->size);
        at = virtio_block_next_written(disk, at, data - data % VIRTIO_BLOCK_SIZE);
        struct iovec part = {chunk, MIN(sizeof(chunk), disk->size - at)};
        if (virtio_block_read(disk, at, (struct virtio_span){&part, 1, part.iov_len}) < 0 ||
            send_pages(stream, chunk, part.iov_len, at) < 0)
            return -1;
    }
    return 0;
}

int dump_guest(struct machine *machine, const uint8_t *state, size_t size, int stream)
{
    const struct monitor_config *config = machine->config;

    /* The regions of memory are one mapping, in order. */
    if (send_disk(&machine->scratch, stream) < 0 ||
        send_pages(stream, machine->memory.regions[0].host, config->memory, config->disk) < 0)
        return -1;
    return send_record(stream, state, size, config->disk + config->memory);
}

int dump_end(int stream, int cause)
{
    const struct save_record end = {.cause = (uint32_t)cause};

    return send_all(stream, &end, sizeof(end));
}
