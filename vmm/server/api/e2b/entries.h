/* Files and their changes, in the messages of filesystem.Filesystem. */
#pragma once

#include "vmm/sandbox/file_call.h"
#include "vmm/server/exchange.h"

json_object *entry_message(const struct file_entry *entry);
json_object *change_message(const struct file_item *item);

/*
 * Collects the messages for a listing's entries, or for a watch's changes up to its sync. The array
 * can only be serialized, not inspected. Over 64M fails with ERROR_TOO_LARGE. The bytes are counted
 * against `x` with exchange_hold().
 */
MUST_CHECK json_object *entries_gather(struct exchange *x, struct file_call *file,
                                       struct error *err);
