/* Turns a request to create a sandbox into a sandbox_request. */
#pragma once

#include "vmm/server/front.h"

#define ALL_TRAFFIC "0.0.0.0/0"

/* All zeros is an empty one. */
struct creation {
    struct sandbox_request request;
    json_object
        *config; /* for the sandbox's note: templateID, metadata, and options of the network */

    /* Storage that `request` borrows. */
    json_object *variables;
    const char **env;
    json_object *mounts;
    const char **volumes;
    json_object *spared;
    const char **allow;
    json_object *label_list;
    const char **labels;
};
void creation_free(struct creation *creation);
#define SCOPED_CREATION SCOPED(creation_free)

/* Borrows from `body`. What mayfly cannot do fails with ERROR_NOT_SUPPORTED, and is never ignored.
 */
MUST_CHECK int creation_read(struct creation *creation, const struct tenant *tenant,
                             json_object *body, struct error *err);

/* The body of updateNetwork. Reads the request's policy, and sets only its requested_egress. */
MUST_CHECK int creation_read_update(struct creation *creation, json_object *body,
                                    struct error *err);

/* The image that one of E2B's own template names stands for; otherwise `template` itself. */
const char *creation_image(const struct policy *policy, const char *template);
/* Whether an image is here, and the policy allows it. */
bool creation_has_image(const struct policy *policy, const char *name);

/* A body's `cpuCount` and `memoryMB`. Each is 0 if it is absent. */
MUST_CHECK int creation_size(json_object *body, struct vm_size *size, struct error *err);
/* A body's `timeout`; E2B's default if it has none. */
MUST_CHECK int creation_timeout(json_object *body, int64_t *timeout, struct error *err);
/* Whether a body's flag, such as "memory", is false, and not just absent. */
MUST_CHECK int creation_disk_only(json_object *body, const char *key, bool *disk_only,
                                  struct error *err);
