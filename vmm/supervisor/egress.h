/* Egress for a run or a session: its broker, the relay in its guest, and their audit events. */
#pragma once

#include "vmm/egress/broker.h"
#include "vmm/engine/guest.h"
#include "vmm/sandbox/audit_context.h"

/* All zeros is a VM with no network. It must not move once started. */
struct egress {
    struct broker *broker;
    const char **env; /* NAME=VALUE for each of the guest's commands; ends with NULL, or is NULL */
    json_object *variables; /* holds those strings */

    /* For the broker's thread. */
    struct vm *vm;
    struct link relay;
    struct audit log;
    json_object *context;
};

struct egress_spec {
    /* Only its policy, tool, requested_egress, image and cancel are read. The policy has already
     * allowed them. */
    const struct sandbox_request *request;
    const struct audit_context *audit; /* open; gives the log and the events' context */
    const char *image_digest;
    int64_t lifetime; /* from now, or NO_DEADLINE: identity tokens do not outlast it */
};

/* Does nothing unless a rule applies. The broker dies with the calling thread, as the VM does. */
MUST_CHECK int egress_start(struct egress *egress, const struct egress_spec *spec,
                            struct guest *guest, struct error *err);

/* Ends every connection, and waits until all are in the audit log. Call it before vm_destroy(); it
 * may be repeated. Appends to *denials, creating the array if that is NULL. Fails if egress had
 * ended early. */
int egress_stop(struct egress *egress, json_object **denials, struct error *err);
/* Also stops egress if it is running. It may then be started again. */
void egress_free(struct egress *egress);
