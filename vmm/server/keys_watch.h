/* Applies changes to the keys and their policies while the server runs. Any thread may do so. */
#pragma once

#include "vmm/server/tenant.h"

/* Call it before the keys are first loaded, so that no change is missed. `sources` is borrowed for
 * good. */
void keys_watch_begin(const struct key_sources *sources);
const struct key_sources *keys_watch_sources(void);

/* Reloads the file if it has changed. If the file cannot be used, that is logged once, the keys
 * stay as they were, and each later call tries again. */
void keys_watch_poll(const struct key_sources *sources);
/* Reloads the file, and every policy too. */
void keys_watch_reload(void);
