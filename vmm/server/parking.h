/* Long waits that need no thread. Every thread on the host slows the start of each jail, since
 * pivot_root() visits them all. */
#pragma once

#include "vmm/base/error.h"

/* Call once, before parking_add(). */
MUST_CHECK int parking_begin(struct error *err);

struct parked {
    int fd; /* borrowed */
    void *(*run)(void *argument);
    void *argument;
};
/* Calls `run` on a new thread, once, when `fd` is readable or has ended. That may be before this
 * returns. `parked` is borrowed until then. Fails with -1 and errno. */
MUST_CHECK int parking_add(struct parked *parked);
