/* Byte-range file locks. A lock is released when its descriptor closes, even after SIGKILL. */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

/* Locks one byte of a file, shared if `fd` is read-only. A holder that has been stopped must not
 * hang everyone else, so after 30 seconds this fails with ETIMEDOUT. */
MUST_CHECK int lock_take(int fd, uint64_t byte);
/* The same, failing at once with EAGAIN. */
MUST_CHECK int lock_try(int fd, uint64_t byte);
void lock_release(int fd, uint64_t byte);
/* Whether another descriptor holds the lock. */
bool lock_is_held(int fd, uint64_t byte);
