/*
 * Version 1 of the snapshot file. docs/snapshot-format.md describes it, and
 * tests/unit/snapshot_format_test.c pins it. Users keep these files, so a change needs a new
 * version, and the old one must still be read.
 *
 * The file is two copies of the header, then the sections in order, with nothing between or after
 * them. Integers are little-endian. Every checksum is zlib's CRC-32, which finds damage; it proves
 * nothing about who wrote the file.
 */
#pragma once

#include "vmm/engine/monitor.h"
#include "vmm/engine/snapshot.h"

#define SNAPSHOT_MAGIC "mayfly-snapshot"
#define SNAPSHOT_VERSION 1
#define SNAPSHOT_HEADER_SIZE 4096
#define SNAPSHOT_HEADER_COPIES 2
/* Pages of memory start at a multiple of this, the largest page that a host has, so that they can
 * be mapped. The zeros before them belong to their section. */
#define SNAPSHOT_ALIGNMENT (64 * KIB)

/* What a boot from the disk needs comes first, and so survives a truncation. An index is an array
 * of struct saved_extent. With no machine state, the last three are empty. */
enum snapshot_section {
    SECTION_DISK,
    SECTION_DISK_INDEX,
    SECTION_SESSION,
    SECTION_MEMORY,
    SECTION_MEMORY_INDEX,
    SECTION_MACHINE,
    SECTION_COUNT
};

struct snapshot_header {
    /* These three stay where they are in every version. */
    char magic[16];
    uint32_t checksum; /* of all that follows in this copy of the header */
    uint32_t version;

    uint32_t architecture; /* ELF's e_machine */
    uint32_t cpus;
    uint64_t memory;
    uint64_t disk;
    char image_digest[72];
    uint32_t has_base;
    uint32_t base_checksum;
    struct {
        uint64_t size;
        uint32_t checksum;
        uint32_t unused;
    } sections[SECTION_COUNT];
    uint8_t unused[SNAPSHOT_HEADER_SIZE - 224];
};
_Static_assert(sizeof(struct snapshot_header) == SNAPSHOT_HEADER_SIZE, "it has no padding");

#define fail_damaged(err, part)                                                                    \
    fail(err, ERROR_BAD_SNAPSHOT, "the snapshot is damaged, in %s, and was left as it is", part)

/* snapshot_check.c */

uint32_t snapshot_header_checksum(const struct snapshot_header *header);
/* SECTION_COUNT gives the size of the file. */
uint64_t snapshot_section_offset(const struct snapshot_header *header,
                                 enum snapshot_section section);
/* Reads a header whose sizes are within their limits. With `either_copy`, one may be damaged. */
MUST_CHECK int snapshot_read_header(int file, bool either_copy, struct snapshot_header *header,
                                    struct error *err);
MUST_CHECK int snapshot_check_disk_index(int file, const struct snapshot_header *header,
                                         struct error *err);
/* Gives a monitor a snapshot that has been checked. */
MUST_CHECK int snapshot_hand_over(const struct vm_snapshot *snapshot, struct monitor_launch *launch,
                                  struct error *err);

/* snapshot_builder.c: writes a file from front to back. These fail with -1 and errno. */

struct snapshot_builder {
    int file;
    struct snapshot_header header;
    enum snapshot_section section; /* the one that is being written */
    uint64_t written;              /* the offset in the file at which `pending` belongs */
    struct buffer pending;
    struct buffer index;
    const void *session;
    size_t session_size;
};

/* Borrows the session from `source`. The header names no base. */
struct snapshot_builder snapshot_builder_for(int file, const struct snapshot_source *source);
void snapshot_builder_free(struct snapshot_builder *builder);
#define SCOPED_BUILDER SCOPED(snapshot_builder_free)

/* Adds to SECTION_DISK, SECTION_MEMORY or SECTION_MACHINE, in that order. For the first two,
 * `start` is where the pages are in the disk or memory, and ascends. */
MUST_CHECK int snapshot_builder_add(struct snapshot_builder *builder, enum snapshot_section section,
                                    uint64_t start, const void *data, size_t size);
/* Writes the header last, and syncs the file. */
MUST_CHECK int snapshot_builder_finish(struct snapshot_builder *builder);
