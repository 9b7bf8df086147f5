/*
 * Snapshot files (snapshot_format.h): writing, checking and exporting them.
 *
 * A snapshot has the scratch disk and the supervisor's state, and may have the memory and the
 * machine's state. Its memory may rest on a base: the template that the VM was cloned from. A base
 * rests on nothing, so there are never more than these two files. The disk never needs the base.
 *
 * Every snapshot is treated as hostile. Only snapshot_set_image() changes the content of one.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/engine/engine.h"

/* The most that the supervisor's state may take. */
#define SNAPSHOT_SESSION_MAX (40 * MIB)

/* Ends the message of an error that leaves the disk usable. */
#define SNAPSHOT_REMEDY "Its files are not affected: start from its disk alone, with --disk-only"

struct snapshot_info {
    struct vm_size vm_size;
    char image_digest[72]; /* "sha256:..." */
    bool has_memory;
    bool has_base;
};

/* Reads only the header. Fails with ERROR_BAD_SNAPSHOT, or for a later version of the format with
 * ERROR_INCOMPATIBLE_SNAPSHOT. */
MUST_CHECK int snapshot_describe(int file, struct snapshot_info *info, struct error *err);

/*
 * Checks all that a start from the snapshot would use, and fails as snapshot_describe() does.
 * Whether the processor fits is known only to the monitor, at a start.
 *
 * The header, the indexes and the machine's state are always read. The disk and the memory are not,
 * if they were written or checked lately: see check_stamp.h. vm_start() calls this.
 */
MUST_CHECK int snapshot_check(const struct vm_snapshot *snapshot, struct error *err);

/* Appends the supervisor's state, as it was given to snapshot_receive(). */
MUST_CHECK int snapshot_read_session(int file, struct buffer *session, struct error *err);

/* Checks the snapshot, and writes into the empty `file` one that needs no base and has no holes, to
 * be moved to another host. With `disk_only`, the memory is left out. The supervisor's state is
 * kept only with `keeps_session`. */
MUST_CHECK int snapshot_flatten(const struct vm_snapshot *snapshot, bool keeps_session, int file,
                                struct error *err);

/* Makes a snapshot that is not stored yet name another image. That image must give the guest the
 * same root disk. */
MUST_CHECK int snapshot_set_image(int file, const char *digest, struct error *err);

/* Writes into the empty `file` a snapshot of the disk alone, with whatever damage its blocks have.
 * Only the disk's index and one copy of the header must be sound. */
MUST_CHECK int snapshot_salvage(int damaged, int file, struct error *err);

/* What snapshot_receive() is told of the VM. */
struct snapshot_source {
    struct vm_size vm_size;
    const char *image_digest;
    bool disk_only;
    int base; /* vm_base(), or -1 */
    const void *session;
    size_t session_size;
};

/*
 * Reads the `stream` of vm_save_begin() into the empty `file`, and syncs it.
 *
 * Blocks for at most 60 s, plus 30 s for each GiB of memory and disk. Every failure is
 * ERROR_NOT_SAVED.
 */
MUST_CHECK int snapshot_receive(int stream, int file, const struct snapshot_source *source,
                                struct error *err);

/* Gives a base a `name` in `folder`, so that it outlives the template cache: a hard link, or a copy
 * if its last name has gone. Any other file of that name is replaced. */
MUST_CHECK int snapshot_pin_base(int base, int folder, const char *name, struct error *err);
