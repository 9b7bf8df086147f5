/* Locks that are named by text, among the threads of this process. */
#pragma once

#include "vmm/base/error.h"

/* All zeros is one that is not held. */
struct keyed_lock {
    const char *key;
    struct keyed_lock *next;
};

/* Waits until no other thread holds `key`, which is borrowed. Fails with ERROR_INTERRUPTED if it
 * has to wait and `cancel` becomes readable. */
MUST_CHECK int keyed_lock_take(struct keyed_lock *lock, const char *key, int cancel,
                               struct error *err);
void keyed_lock_release(struct keyed_lock *lock);
#define SCOPED_KEYED_LOCK SCOPED(keyed_lock_release)
