/* Turns the broker's events, which are hostile, into audit records and the result's denials. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/egress/messages.h"

/* The result lists this many different denials. The audit log has them all. */
#define EGRESS_AUDIT_DENIALS_MAX 100

/* Returns the details of the event that it names in *name, or NULL if there is no such event. */
json_object *egress_audit_describe(json_object *plan, struct broker_event *event,
                                   const char **name);

/* Adds to an array of denials, unless it has this one or is full. */
void egress_audit_deny(json_object *denials, const char *target, const char *reason);
