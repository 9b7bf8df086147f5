/* Turns the broker's events, which are untrusted, into audit records and the result's denials. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/egress/messages.h"

/* The result lists this many different denials. The audit log has them all. */
#define EGRESS_AUDIT_DENIALS_MAX 100

/* Returns the audit record's details, and sets *name to its event name. Returns NULL if the event's
 * type is unknown. */
json_object *egress_audit_describe(json_object *plan, struct broker_event *event,
                                   const char **name);

/* Adds to an array of denials, unless it has this one or is full. */
void egress_audit_deny(json_object *denials, const char *target, const char *reason);
