/* Writes a snapshot or a template from the records that a monitor sends (vmm/monitor/control.h).
 * The guest may have taken that monitor over, so the stream is hostile. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot_base.h"
#include "vmm/engine/snapshot_format.h"

#define TIME_LIMIT(size) ((60 + 30 * (int64_t)((size) / GIB)) * SECOND)

struct receiver {
    int stream;
    bool disk_only;
    struct snapshot_builder *builder; /* NULL for a template */
    int template;

    int64_t deadline;
    uint64_t memory_start; /* as records count */
    uint64_t state_start;
    uint64_t next; /* where the last record ended */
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
        const ssize_t count =
            recv(receiver->stream, (char *)data + done, size - done, MSG_DONTWAIT);
        const bool must_wait = count < 0 && errno == EAGAIN;

        if (clock_now() >= receiver->deadline ||
            (must_wait && fd_wait(receiver->stream, POLLIN, receiver->deadline) < 0))
            return fail_stream("it took too long", err);
        if (count <= 0 && !must_wait)
            return fail_stream("it stopped before the snapshot was complete", err);
        done += (size_t)MAX(count, 0);
    }
    return 0;
}

/* Records ascend and stay within one part of the VM, which bounds their number and total size. */
static bool is_valid(const struct receiver *receiver, const struct save_record *record)
{
    const bool is_disk = record->offset < receiver->memory_start;
    const uint64_t end = is_disk ? receiver->memory_start : receiver->state_start;

    if (record->size > SAVE_RECORD_MAX || record->cause || record->offset < receiver->next ||
        (receiver->disk_only && !is_disk))
        return false;
    return record->offset == receiver->state_start ||
           (record->offset % SAVE_PAGE == 0 && record->size % SAVE_PAGE == 0 &&
            record->offset < end && record->size <= end - record->offset);
}

static int store(struct receiver *receiver, const struct save_record *record, const uint8_t *data)
{
    struct snapshot_builder *builder = receiver->builder;
    const uint64_t offset = record->offset;

    receiver->next = offset + record->size;
    if (!builder)
        return scratch_resize(receiver->template, receiver->next) < 0
                   ? -1
                   : fd_write_at(receiver->template, data, record->size, offset);
    if (offset < receiver->memory_start)
        return snapshot_builder_add(builder, SECTION_DISK, offset, data, record->size);
    return snapshot_builder_add(builder,
                                offset < receiver->state_start ? SECTION_MEMORY : SECTION_MACHINE,
                                offset - receiver->memory_start, data, record->size);
}

static int finish(const struct receiver *receiver, const struct save_record *end, struct error *err)
{
    if (end->cause)
        return fail_stream(strerror(end->cause <= EHWPOISON ? (int)end->cause : EIO), err);
    if (!receiver->disk_only && receiver->next <= receiver->state_start)
        return fail_stream("its monitor sent no machine state", err);
    return receiver->builder && snapshot_builder_finish(receiver->builder) < 0 ? fail_write(err)
                                                                               : 0;
}

static int receive_records(struct receiver *receiver, const struct vm_size *vm_size,
                           struct error *err)
{
    SCOPED_FREE uint8_t *data = memory_new(SAVE_RECORD_MAX, 1);
    struct save_record record;

    receiver->memory_start = roundup(vm_size->disk, MIB);
    receiver->state_start = receiver->memory_start + roundup(vm_size->memory, MIB);
    receiver->deadline = clock_now() + TIME_LIMIT(receiver->state_start);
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

int template_receive(int stream, int file, const struct vm_size *vm_size, struct error *err)
{
    return receive_records(&(struct receiver){.stream = stream, .template = file}, vm_size, err);
}

static int name_base(int base, struct snapshot_header *header, struct error *err)
{
    struct base_seal seal;

    if (base_check(base, &seal) < 0)
        return fail_errno(err, "cannot save the VM: the template that it runs from is damaged");
    header->has_base = true;
    header->base_checksum = seal.checksum;
    return 0;
}

int snapshot_receive(int stream, int file, const struct snapshot_source *source, struct error *err)
{
    SCOPED_BUILDER struct snapshot_builder builder = snapshot_builder_for(file, source);
    struct receiver receiver = {stream, source->disk_only, .builder = &builder};

    if (source->session_size > SNAPSHOT_SESSION_MAX)
        fail_stream("its session has too much state", err);
    else if ((source->disk_only || source->base < 0 ||
              name_base(source->base, &builder.header, err) == 0) &&
             receive_records(&receiver, &source->vm_size, err) == 0)
        return 0;
    /* Lets the guest run again at once, even if a copy of the socket is still open. */
    shutdown(stream, SHUT_RDWR);
    err->code = ERROR_NOT_SAVED;
    return -1;
}
