/* Finds out whether a log could be written, without adding to it or making it. */
#pragma once

#include "vmm/audit/audit.h"

/* Fails as the next append would: with ERROR_DISK_FULL or ERROR_AUDIT_ERROR. A torn last line is no
 * failure, since an append accounts for it. It can wait as long as an append can. */
MUST_CHECK int audit_probe(const struct audit_settings *settings, struct error *err);
