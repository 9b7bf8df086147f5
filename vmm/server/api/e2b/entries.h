/* Files and their changes, in the messages of filesystem.Filesystem. */
#pragma once

#include "vmm/server/exchange.h"
#include "vmm/supervisor/session_file.h"

json_object *entry_message(const struct session_entry *entry);
json_object *change_message(const struct session_item *item);

/* The messages for a listing's entries, or a watch's changes up to its sync: an array that can only
 * be written out. More than 64M of them is "too_large". They count as held by `x`. */
MUST_CHECK json_object *entries_gather(struct exchange *x, struct session_file *file, bool changes,
                                       struct error *err);
