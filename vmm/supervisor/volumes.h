/* Gives a VM the volumes in its spec, and sees that they are whole when it pauses or ends. With no
 * volume, each of these returns at once. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

struct supervisor;

struct volumes {
    bool has_writable;
    bool frozen;          /* for a save */
    struct error failure; /* has a code if the guest did not write everything back at its end */
};

/* Locks the volumes, and hands them to the monitor. Call it before this process is confined. */
MUST_CHECK int volumes_attach(struct supervisor *s, struct error *err);
/* Call once the guest has been sent HELLO. Waits until it has mounted them. A guest that was saved
 * with them mounted only checks that they have not changed, and keeps them frozen. */
MUST_CHECK int volumes_mount(struct supervisor *s, struct error *err);

/* These queue a frame for the guest, which has no answer. Freeze before any kind of save, and thaw
 * whenever the guest is to work again. */
void volumes_freeze(struct supervisor *s);
void volumes_thaw(struct supervisor *s);

/* Call before the VM is destroyed. Waits, for a limited time, until the guest has written back what
 * it had not synced. */
void volumes_end(struct supervisor *s);
