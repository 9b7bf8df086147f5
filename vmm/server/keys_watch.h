/* Applies changes to the file of keys while the server runs. For the main thread only. */
#pragma once

#include "vmm/server/tenant.h"

/* Call it before the keys are first loaded, so that no change is missed. */
void keys_watch_begin(const struct key_sources *sources);
/* Takes the file again if it has changed. One that cannot be used is logged once, leaves the keys
 * as they were, and is tried again at each call. */
void keys_watch_poll(const struct key_sources *sources);
