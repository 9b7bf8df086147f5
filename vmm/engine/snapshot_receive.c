/* Writes a snapshot file from the records that a monitor sends (vmm/monitor/control.h). The guest
 * may have taken that monitor over, so the stream is hostile. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/engine/engine.h"
#include "vmm/engine/scratch.h"
#include "vmm/monitor/control.h"

#define TIME_LIMIT(size) ((60 + 30 * (int64_t)((size) / GIB)) * SECOND)

struct receiver {
    int stream;
    int64_t deadline;
    struct sparse_writer file;
    uint64_t memory_start; /* offsets in the file, which starts with the disk */
    uint64_t state_start;
    uint64_t next;     /* where the last record ended */
    bool whole_grains; /* see sparse_unit_for_mapping() */
    uint64_t filled;   /* where the last whole grain ended */
};

static int fail_write(struct error *err)
{
    return fail_state_write(err, "cannot write a snapshot");
}

static int fail_stream(const char *cause, struct error *err)
{
    return fail(err, ERROR_NOT_SAVED, "cannot save the VM: %s", cause);
}

static int receive(const struct receiver *receiver, void *data, size_t size, struct error *err)
{
    for (size_t done = 0; done < size;) {
        if (clock_now() >= receiver->deadline ||
            fd_wait(receiver->stream, POLLIN, receiver->deadline) < 0)
            return fail_stream("it took too long", err);
        const ssize_t count = read(receiver->stream, (char *)data + done, size - done);
        if (count <= 0)
            return fail_stream("it stopped before the snapshot was complete", err);
        done += (size_t)count;
    }
    return 0;
}

/* Records ascend and stay within one part of the file, which bounds their number and total size. */
static bool is_valid(const struct receiver *receiver, const struct save_record *record)
{
    uint64_t end = receiver->state_start + SNAPSHOT_STATE_MAX;

    if (record->offset < receiver->state_start)
        end = receiver->state_start;
    if (record->offset < receiver->memory_start)
        end = receiver->memory_start;
    return record->size <= SAVE_RECORD_MAX && record->cause == 0 &&
           record->offset % SAVE_PAGE == 0 && record->offset >= receiver->next &&
           record->offset < end && record->size <= end - record->offset;
}

static int grow(struct sparse_writer *file, const void *data, uint64_t size, uint64_t offset)
{
    if (room_write_at(file->fd, data, size, offset, file->held) < 0)
        return -1;
    file->held += size;
    return 0;
}

/* Writes zeros to each new grain of memory that the record touches. */
static int fill_grains(struct receiver *receiver, const struct save_record *record)
{
    static uint8_t zeros[TEMPLATE_GRAIN];
    const uint64_t within = (record->offset - receiver->memory_start) % TEMPLATE_GRAIN;

    receiver->filled = MAX(receiver->filled, record->offset - within);
    while (receiver->filled < record->offset + record->size) {
        const uint64_t size = MIN(sizeof(zeros), receiver->state_start - receiver->filled);

        if (grow(&receiver->file, zeros, size, receiver->filled) < 0)
            return -1;
        receiver->filled += size;
    }
    return 0;
}

static int store(struct receiver *receiver, const struct save_record *record, const uint8_t *data)
{
    const int file = receiver->file.fd;

    receiver->next = record->offset + record->size;
    if (record->offset >= receiver->state_start) {
        if (scratch_resize(file, receiver->next) < 0)
            return -1;
    } else if (record->offset >= receiver->memory_start && receiver->whole_grains) {
        if (fill_grains(receiver, record) < 0)
            return -1;
        return fd_write_at(file, data, record->size, record->offset);
    }
    return grow(&receiver->file, data, record->size, record->offset);
}

static int finish(const struct receiver *receiver, const struct save_record *end, struct error *err)
{
    if (end->cause)
        return fail_stream(strerror(end->cause <= EHWPOISON ? (int)end->cause : EIO), err);
    if (receiver->next <= receiver->state_start)
        return fail_stream("its monitor sent no machine state", err);
    /* The sync reports a write that the host failed in the background, which would read as zeros.
     */
    return fdatasync(receiver->file.fd) < 0 ? fail_write(err) : 0;
}

static int receive_records(struct receiver *receiver, struct error *err)
{
    SCOPED_FREE uint8_t *data = memory_new(SAVE_RECORD_MAX, 1);
    struct save_record record;

    if (scratch_resize(receiver->file.fd, receiver->state_start) < 0)
        return fail_write(err);
    while (receive(receiver, &record, sizeof(record), err) == 0) {
        if (record.size == 0)
            return finish(receiver, &record, err);
        if (!is_valid(receiver, &record))
            return fail_stream("its monitor sent a record that is out of bounds", err);
        if (receive(receiver, data, record.size, err) < 0)
            return -1;
        if (store(receiver, &record, data) < 0)
            return fail_write(err);
    }
    return -1;
}

int snapshot_receive(int stream, int file, const struct vm_size *vm_size, struct error *err)
{
    struct receiver receiver = {.stream = stream, .file.fd = file};

    receiver.memory_start = roundup(vm_size->disk, MIB);
    receiver.state_start = receiver.memory_start + roundup(vm_size->memory, MIB);
    receiver.deadline = clock_now() + TIME_LIMIT(receiver.state_start);
    receiver.whole_grains = sparse_unit_for_mapping(&receiver.file, TEMPLATE_GRAIN) != SPARSE_PAGE;
    if (receive_records(&receiver, err) == 0)
        return 0;
    /* Lets the guest run again at once, even if a copy of the socket is still open. */
    shutdown(stream, SHUT_RDWR);
    err->code = ERROR_NOT_SAVED;
    return -1;
}
