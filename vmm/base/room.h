/*
 * Keeps room free on the state folder's file system.
 *
 * Whatever can grow large there (scratch disks, templates, snapshots, images) asks before it grows.
 * It is refused, with ENOSPC, unless two amounts would stay free:
 *
 * - 1/16 of the file system, at most 256 MiB. This is for the small files that never ask: the
 *   audit log, the keys, task histories and approvals. See also reserve.h.
 * - A quarter of what the asker holds, at most 1 GiB. So of several writers the largest is refused
 *   first, while the others still have room.
 *
 * No state is shared, so the rule holds across processes. Functions that take no `struct error`
 * fail with -1 and errno.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Writers check at most this much at a time, which bounds how far concurrent writers can
 * overshoot. */
#define ROOM_STEP MIB

/* The free space beyond the first of those amounts. It is negative if even that is not free. */
MUST_CHECK int room_measure(int fd, int64_t *spare);
/* Whether a writer that holds `held` bytes on the file system of `fd` may take `size` more. */
MUST_CHECK int room_check(int fd, uint64_t held, uint64_t size);
/* fd_write_at(), if there is room. */
MUST_CHECK int room_write_at(int fd, const void *data, size_t size, uint64_t offset, uint64_t held);

/* Whether an errno means that a file cannot grow: ENOSPC, EDQUOT or EFBIG. */
bool room_ran_out(int error_number);

/* Like fail_errno(), for a write to the state folder. If room ran out, the code is ERROR_DISK_FULL
 * and the message has the remedy. */
void room_set_error(struct error *err, const char *action);
#define fail_state_write(err, action)                                                              \
    __extension__({                                                                                \
        room_set_error(err, action);                                                               \
        -1;                                                                                        \
    })
