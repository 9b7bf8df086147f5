/*
 * The reserve: a file in the state folder that only holds space. mayfly's large files leave room
 * free (see room.h), but another program, or the audit log itself, can still fill the file system.
 * The small files that must not fail then take their space from the reserve.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

#define RESERVE_FILE "reserve"
#define RESERVE_SIZE (2 * MIB)

enum reserve_use {
    RESERVE_FOR_RECORDS, /* the audit log, task histories and approvals: may take half */
    RESERVE_FOR_KEYS,    /* may take all, so a key can be revoked after records took half */
};

/* Makes the reserve in the open state folder, or refills it, if there is room. */
void reserve_fill(int state);

/* To be called when a file operation has failed. If errno says that space ran out, and the reserve
 * has some for this use, frees a part and returns true: try again. Keeps errno. */
bool reserve_release(enum reserve_use use);

/* fd_write_all(), which draws on the reserve when space runs out. */
MUST_CHECK int reserve_write_all(int fd, const void *data, size_t size, enum reserve_use use);
