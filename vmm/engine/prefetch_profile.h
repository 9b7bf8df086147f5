/* Finds the pages that a clone touches, by running `true` and Python in one and throwing it away.
 */
#pragma once

#include "vmm/engine/engine.h"
#include "vmm/engine/monitor.h"

/* `clone` is a monitor that was started to rehearse. Adds its working sets to the template. That
 * fails where this process may not look at another's page tables, and clones then go without. */
void prefetch_profile_record(struct monitor *clone, const struct vm_spec *spec, int template);
