/* Applies changes to the file of keys while the server runs. For the main thread only. */
#pragma once

#include "vmm/server/tenant.h"

/* Call it before the keys are first loaded, so that no change is missed. */
void keys_watch_begin(const struct key_sources *sources);
/* Reloads the file if it has changed. If the file cannot be used, that is logged once, the keys
 * stay as they were, and each later call tries again. */
void keys_watch_poll(const struct key_sources *sources);
