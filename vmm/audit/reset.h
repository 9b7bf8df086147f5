/* Starts a log afresh. */
#pragma once

#include "vmm/audit/archive.h"
#include "vmm/audit/audit.h"

/* Moves the log and its rotated files into a new folder beside it, writes that folder's path to
 * `folder`, and removes the head. The new log gets a "reset" event. The old log need not be valid,
 * or use the key in `settings`. */
MUST_CHECK int audit_reset(const struct audit_settings *settings, struct archive_path *folder,
                           struct error *err);
