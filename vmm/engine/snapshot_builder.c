#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/base/room.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/check_stamp.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot_format.h"

struct snapshot_builder snapshot_builder_for(int file, const struct snapshot_source *source)
{
    struct snapshot_builder builder = {
        .file = file,
        .header = {.magic = SNAPSHOT_MAGIC,
                   .version = SNAPSHOT_VERSION,
                   .architecture = arch_elf_machine,
                   .cpus = source->vm_size.cpus,
                   .memory = roundup(source->vm_size.memory, MIB),
                   .disk = roundup(source->vm_size.disk, MIB)},
        .written = SNAPSHOT_HEADER_COPIES * sizeof(builder.header),
        .session = source->session,
        .session_size = source->session_size,
    };

    snprintf(builder.header.image_digest, sizeof(builder.header.image_digest), "%s",
             source->image_digest);
    return builder;
}

void snapshot_builder_free(struct snapshot_builder *builder)
{
    buffer_free(&builder->pending);
    buffer_free(&builder->index);
}

static int flush(struct snapshot_builder *builder)
{
    struct buffer *pending = &builder->pending;

    /* The resize fails where the write would raise SIGXFSZ. */
    if (scratch_resize(builder->file, builder->written + pending->size) < 0 ||
        room_write_at(builder->file, pending->data, pending->size, builder->written,
                      builder->written) < 0)
        return -1;
    builder->written += pending->size;
    pending->size = 0;
    return 0;
}

static int append(struct snapshot_builder *builder, const void *data, size_t size)
{
    uint32_t *checksum = &builder->header.sections[builder->section].checksum;

    if (size == 0)
        return 0;
    *checksum = (uint32_t)crc32_z(*checksum, data, size);
    builder->header.sections[builder->section].size += size;
    buffer_append(&builder->pending, data, size);
    return builder->pending.size < ROOM_STEP / 2 ? 0 : flush(builder);
}

/* Moves on to a later section, and writes the indexes and the session on the way. */
static int advance(struct snapshot_builder *builder, enum snapshot_section section)
{
    while (builder->section < section) {
        const enum snapshot_section next = ++builder->section;

        if (next == SECTION_SESSION && append(builder, builder->session, builder->session_size) < 0)
            return -1;
        if (next != SECTION_DISK_INDEX && next != SECTION_MEMORY_INDEX)
            continue;
        if (append(builder, builder->index.data, builder->index.size) < 0)
            return -1;
        builder->index.size = 0;
    }
    return 0;
}

static uint64_t position(const struct snapshot_builder *builder)
{
    return builder->written + builder->pending.size;
}

static void note_extent(struct snapshot_builder *builder, uint64_t start, size_t size)
{
    struct saved_extent *extents = (void *)builder->index.data;
    const size_t count = builder->index.size / sizeof(*extents);

    if (count && extents[count - 1].start + extents[count - 1].size == start)
        extents[count - 1].size += size;
    else
        buffer_append(&builder->index, &(struct saved_extent){start, size, position(builder)},
                      sizeof(*extents));
}

int snapshot_builder_add(struct snapshot_builder *builder, enum snapshot_section section,
                         uint64_t start, const void *data, size_t size)
{
    static uint8_t zeros[SNAPSHOT_ALIGNMENT];

    if (advance(builder, section) < 0)
        return -1;
    if (section == SECTION_MEMORY && builder->index.size == 0 &&
        append(builder, zeros, roundup(position(builder), sizeof(zeros)) - position(builder)) < 0)
        return -1;
    if (section != SECTION_MACHINE)
        note_extent(builder, start, size);
    return append(builder, data, size);
}

int snapshot_builder_finish(struct snapshot_builder *builder)
{
    struct snapshot_header *header = &builder->header;

    if (advance(builder, SECTION_MACHINE) < 0 || flush(builder) < 0)
        return -1;
    header->checksum = snapshot_header_checksum(header);
    for (size_t i = 0; i < SNAPSHOT_HEADER_COPIES; i++) {
        if (fd_write_at(builder->file, header, sizeof(*header), i * sizeof(*header)) < 0)
            return -1;
    }
    /* The sync also reports a write that the host failed in the background. */
    if (fsync(builder->file) < 0)
        return -1;
    check_stamp_set(builder->file, header->checksum);
    return 0;
}
