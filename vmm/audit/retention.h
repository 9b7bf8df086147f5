/* Which of a log's rotated files may go. Each record states how long its writer keeps it. */
#pragma once

#include "vmm/audit/archive.h"
#include "vmm/audit/audit.h"

/* Follows "event" in a record whose writer has a retention period. */
#define RETENTION_MEMBER ",\"retention\":\""

/* How many, from the oldest, hold only records that have outlived both their own period and that
 * of `settings`. If that is 0, none expires. */
size_t retention_count_expired(const struct archives *archives,
                               const struct audit_settings *settings, const struct seal_key *key);
