/* Finds the pages that clones should prefetch, by running `true` and Python in a throwaway
 * clone. */
#pragma once

#include "vmm/engine/engine.h"
#include "vmm/engine/monitor.h"

/* `clone` is a monitor that was started with config.profile. Writes its working sets into the
 * template. If this process may not read the monitor's page map, nothing is written, and clones do
 * not prefetch. */
void prefetch_profile_record(struct monitor *clone, const struct vm_spec *spec, int template);
