/* The host memory behind the guest's. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"
#include "vmm/monitor/control.h"

/* Anonymous for a boot; the template itself while making one; a private copy of it for a clone,
 * with its snapshot's pages laid over that. */
MUST_CHECK uint8_t *ram_map(const struct monitor_config *config, struct error *err);

/* Whether the template may have anything but zeros at this offset in the memory. */
bool ram_is_in_template(uint64_t offset);
