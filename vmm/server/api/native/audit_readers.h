/* What the server keeps for each key that reads the audit log: the time that it has spent, and
 * where its latest searches stopped. A key that has not read for ten minutes is forgotten. */
#pragma once

#include "vmm/base/json.h"

/* A key's reading may take 1/AUDIT_SHARE of one CPU. */
#define AUDIT_SHARE 10

/* Charges a key for `span` of reading, and returns 0. If the key is out of credit, it is not
 * charged, and this returns how long it must wait. */
int64_t audit_readers_charge(const char *key_id, int64_t span);
/* Corrects a charge by `span`, which may be negative. */
void audit_readers_adjust(const char *key_id, int64_t span);

/* Takes `state`. A key's oldest is dropped once it has a few. */
void audit_readers_save(const char *key_id, const char *name, json_object *state);
/* Removes the state that was saved under `name`, and returns it; or NULL. */
json_object *audit_readers_take(const char *key_id, const char *name);
