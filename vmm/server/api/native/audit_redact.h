/*
 * What an ordinary key may see of its own records in the audit log. The log is written for the
 * operator, so it also holds the host's paths, other callers' names, and whatever a tool's policy
 * withholds from its caller.
 */
#pragma once

#include "vmm/base/json.h"

/* Removes members from the record, which may be NULL. Returns false if none of it may be shown.
 * Call it for each of the key's records, in order: it keeps in the object `commands` the ids of the
 * open runs and sandboxes that are known not to be a tool's call. */
bool audit_redact(json_object *commands, json_object *record, const char *key_id);
