/* Files and their changes, in the messages of filesystem.Filesystem. */
#pragma once

#include "vmm/server/exchange.h"
#include "vmm/supervisor/session_file.h"

json_object *entry_message(const struct session_entry *entry);
json_object *change_message(const struct session_item *item);

/*
 * Collects the messages for a listing's entries, or for a watch's changes up to its sync. The array
 * can only be serialized, not inspected. Over 64M fails with ERROR_TOO_LARGE. The bytes are counted
 * against `x` with exchange_hold().
 */
MUST_CHECK json_object *entries_gather(struct exchange *x, struct session_file *file, bool changes,
                                       struct error *err);
