/*
 * The file of `mayfly snapshot export`. docs/snapshot-format.md describes it, and later releases
 * must still read it. It can be written and read as a stream:
 *
 *   a line   "mayfly snapshot 1", or "mayfly snapshot 2" if the image has layers
 *   a line   the header, as JSON
 *   a line   the SHA-256 of that, in hex
 *   each part in turn, and then each layer, followed by its SHA-256
 *
 * What is read is hostile. Only the members of struct archive_header are taken from it, so that it
 * cannot name an owner, a grant, a secret, a volume, a port or a host's file.
 */
#pragma once

#include "vmm/engine/engine.h"
#include "vmm/image/image.h"
#include "vmm/sandbox/hashed_copy.h"

enum archive_part {
    PART_SNAPSHOT, /* as from snapshot_flatten() */
    PART_IMAGE,    /* its root */
    PART_BASELINE, /* may be empty */
    PART_COUNT,
};

struct archive_header {
    struct vm_size vm_size;
    const char *image_name;
    json_object *image_record;
    const char
        *source_digest; /* or NULL: what the image's digest was before its mask was applied */
    const char *user;   /* these two may be NULL */
    const char *workdir;
    uint64_t sizes[PART_COUNT];
    size_t layer_count;
    uint64_t layer_sizes[LAYERS_MAX];

    json_object *storage; /* what the members borrow from, once it has been read */
};
void archive_header_free(struct archive_header *header);

struct origin_vm;
/* Writes the whole file (archive_write.c). `flat` is the origin's VM, from snapshot_flatten(), and
 * may be changed. */
MUST_CHECK int archive_write(int file, const struct origin_vm *origin, int flat, struct error *err);
MUST_CHECK int archive_write_header(int file, const struct archive_header *header,
                                    struct error *err);
/* The size of the image's root and layers together. */
uint64_t archive_image_size(const struct archive_header *header);
/* Reads no further than the header's end. Fails with ERROR_BAD_SNAPSHOT, or for a later version
 * with ERROR_INCOMPATIBLE_SNAPSHOT. */
MUST_CHECK int archive_read_header(int file, struct archive_header *header, struct error *err);

/* These copy one part, to or from the archive, and write or check its checksum. */
MUST_CHECK int archive_write_part(struct hashed_copy *copy, uint64_t size, struct error *err);
MUST_CHECK int archive_read_part(struct hashed_copy *copy, uint64_t size, struct error *err);
/* Fails if anything follows the last part. */
MUST_CHECK int archive_read_end(int file, struct error *err);
