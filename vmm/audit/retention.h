/* Decides which rotated files have expired. Each record states its writer's retention period. */
#pragma once

#include "vmm/audit/archive.h"
#include "vmm/audit/audit.h"

/* Follows "event" in a record whose writer has a retention period. */
#define RETENTION_MEMBER ",\"retention\":\""

/* Counts the archives, from the oldest, whose records are all older than both their own retention
 * period and that of `settings`. If settings->retention is 0, nothing expires. */
size_t retention_count_expired(const struct archives *archives,
                               const struct audit_settings *settings, const struct seal_key *key);
