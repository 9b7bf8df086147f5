/* A VM's way out, for a task or a session: its broker, the relay in its guest, and their record. */
#pragma once

#include "vmm/egress/broker.h"
#include "vmm/engine/guest.h"
#include "vmm/supervisor/audit_context.h"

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
    /* Only its policy, tool, reach, image and cancel are read. The policy has allowed them. */
    const struct sandbox_request *request;
    const struct audit_context *audit; /* open; it names the log, and the task */
    const char *image_digest;
    int64_t lifetime; /* from now, or NO_DEADLINE: identity tokens do not outlast it */
};

/* Does nothing unless a rule applies. The broker dies with the calling thread, as the VM does. */
MUST_CHECK int egress_start(struct egress *egress, const struct egress_spec *spec,
                            struct guest *guest, struct error *err);

/* Ends every connection, and waits until all are on record. It must come before vm_destroy(), and
 * may be repeated. Adds to *denials, which may hold NULL. Fails if egress had ended early. */
int egress_stop(struct egress *egress, json_object **denials, struct error *err);
/* Stops it too, if need be. It may then be started again. */
void egress_free(struct egress *egress);
