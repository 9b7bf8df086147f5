/*
 * Lets one caller at a time pull an image name, across threads and processes.
 *
 * The lock is on the file images/pulling-HEX. Its holder removes the file before releasing it, and
 * after a failure writes the error into it. So only the callers that already had the file open, and
 * were waiting, see that error. A later caller makes a new file, and pulls again.
 */
#pragma once

#include "vmm/base/error.h"

struct pull_lock {
    int folder;
    int file; /* -1 unless the lock is held */
    char name[80];
};
#define PULL_LOCK_NONE ((struct pull_lock){.folder = -1, .file = -1})

/* Waits while another caller pulls `image_name`, and fails with that caller's error if its pull
 * failed. Fails with ERROR_INTERRUPTED when `cancel` (or -1) becomes readable. */
MUST_CHECK int pull_lock_take(struct pull_lock *lock, const char *image_name, int cancel,
                              struct error *err);
/* Releases the lock, and passes `failure` to the callers that are waiting. */
void pull_lock_fail(struct pull_lock *lock, const struct error *failure);
void pull_lock_release(struct pull_lock *lock);
#define SCOPED_PULL_LOCK SCOPED(pull_lock_release)
