/* Rewrites snapshots, above all to merge one with its base. */
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/engine/snapshot_base.h"
#include "vmm/engine/snapshot_format.h"

#define CHUNK_SIZE (256 * KIB)

struct flattening {
    const struct vm_snapshot *from;
    struct snapshot_header header; /* of that */
    struct snapshot_builder *to;
    uint8_t *chunk;
};

static int copy_extent(const struct flattening *job, enum snapshot_section section,
                       const struct saved_extent *extent)
{
    for (uint64_t done = 0; done < extent->size; done += CHUNK_SIZE) {
        const size_t size = MIN(CHUNK_SIZE, extent->size - done);

        if (fd_read_at(job->from->file, job->chunk, size, extent->position + done) < 0 ||
            snapshot_builder_add(job->to, section, extent->start + done, job->chunk, size) < 0)
            return -1;
    }
    return 0;
}

static int add_base_page(void *builder, uint64_t offset, const uint8_t *page, size_t size)
{
    return snapshot_builder_add(builder, SECTION_MEMORY, offset, page, size);
}

/* `pages` is SECTION_DISK or SECTION_MEMORY. The base fills the gaps between the memory's extents.
 */
static int copy_pages(const struct flattening *job, enum snapshot_section pages)
{
    const struct snapshot_header *header = &job->header;
    const bool has_base = pages == SECTION_MEMORY && header->has_base;
    const struct base_walk base = {job->from->base, header->disk, (size_t)getpagesize(),
                                   add_base_page, job->to};
    const uint64_t end = snapshot_section_offset(header, pages + 2);
    struct saved_extent extent = {0};

    for (uint64_t at = snapshot_section_offset(header, pages + 1); at < end; at += sizeof(extent)) {
        const uint64_t gap = extent.start + extent.size;

        if (fd_read_at(job->from->file, &extent, sizeof(extent), at) < 0 ||
            (has_base && base_walk(&base, gap, extent.start) < 0) ||
            copy_extent(job, pages, &extent) < 0)
            return -1;
    }
    return has_base ? base_walk(&base, extent.start + extent.size, header->memory) : 0;
}

static int copy_sections(const struct flattening *job)
{
    const struct saved_extent state = {.size = job->header.sections[SECTION_MACHINE].size,
                                       .position =
                                           snapshot_section_offset(&job->header, SECTION_MACHINE)};

    if (copy_pages(job, SECTION_DISK) < 0)
        return -1;
    if (!job->from->disk_only &&
        (copy_pages(job, SECTION_MEMORY) < 0 || copy_extent(job, SECTION_MACHINE, &state) < 0))
        return -1;
    return snapshot_builder_finish(job->to);
}

/* The caller has checked the indexes that this follows. */
static int flatten(const struct vm_snapshot *snapshot, bool keeps_session, int file,
                   struct error *err)
{
    SCOPED_FREE uint8_t *chunk = memory_new(CHUNK_SIZE, 1);
    SCOPED_BUFFER struct buffer session = {0};
    struct flattening job = {.from = snapshot, .chunk = chunk};
    const struct snapshot_header *header = &job.header;

    if (snapshot_read_header(snapshot->file, true, &job.header, err) < 0)
        return -1;
    /* With `disk_only`, the check lets this be damaged. The disk is of use without it. */
    if (keeps_session && snapshot_read_session(snapshot->file, &session, err) < 0) {
        if (!snapshot->disk_only)
            return -1;
        buffer_free(&session);
    }
    const struct snapshot_source source = {.vm_size = {header->memory, header->disk, header->cpus},
                                           .image_digest = header->image_digest,
                                           .session = session.data,
                                           .session_size = session.size};
    SCOPED_BUILDER struct snapshot_builder builder = snapshot_builder_for(file, &source);
    builder.header.architecture = header->architecture;
    job.to = &builder;
    return copy_sections(&job) < 0 ? fail_state_write(err, "cannot copy the snapshot") : 0;
}

int snapshot_flatten(const struct vm_snapshot *snapshot, bool keeps_session, int file,
                     struct error *err)
{
    return snapshot_check(snapshot, err) < 0 ? -1 : flatten(snapshot, keeps_session, file, err);
}

int snapshot_salvage(int damaged, int file, struct error *err)
{
    struct snapshot_header header;

    if (snapshot_read_header(damaged, true, &header, err) < 0 ||
        snapshot_check_disk_index(damaged, &header, err) < 0)
        return -1;
    return flatten(&(struct vm_snapshot){damaged, -1, true}, true, file, err);
}

int snapshot_set_image(int file, const char *digest, struct error *err)
{
    struct snapshot_header header;

    if (snapshot_read_header(file, false, &header, err) < 0)
        return -1;
    snprintf(header.image_digest, sizeof(header.image_digest), "%s", digest);
    header.checksum = snapshot_header_checksum(&header);
    for (size_t i = 0; i < SNAPSHOT_HEADER_COPIES; i++) {
        if (fd_write_at(file, &header, sizeof(header), i * sizeof(header)) < 0)
            return fail_state_write(err, "cannot write a snapshot");
    }
    return 0;
}
