/* Reads a log as it grows, through rotations and resets. */
#pragma once

#include "vmm/audit/reader.h"

struct audit_follower {
    const char *path;
    int live;        /* the live file as it was last seen, or -1 */
    uint64_t size;   /* of that file, then */
    uint64_t offset; /* where its last whole line ended */
    uint64_t lines;  /* before that offset */
    uint64_t last;   /* the number of the last record that was read */
};
#define AUDIT_FOLLOWER_OF(log) ((struct audit_follower){.path = (log), .live = -1})

/* Visits the whole lines that were written since the last call, and does not wait for more. The
 * first call starts at the oldest rotated file. A log that is missing has no lines yet. */
MUST_CHECK int audit_follow(struct audit_follower *follower, audit_visitor *visit, void *context,
                            struct error *err);
void audit_follower_close(struct audit_follower *follower);
