/* What both APIs do to the caller's volumes, on top of vmm/sandbox/volume_actions.h. Each helper VM
 * counts as one of the key's runs. Calls that would conflict over a volume wait for each other. */
#pragma once

#include "vmm/sandbox/volume_actions.h"
#include "vmm/server/front.h"

/* A `size` of 0 is the default. */
MUST_CHECK int volumes_create(const struct http_call *call, const char *name, uint64_t size,
                              struct volume *volume, struct error *err);
/* `owner` is NULL for the caller, or the id of the key whose volume an admin removes. */
MUST_CHECK int volumes_remove(const struct http_call *call, const char *owner, const char *name,
                              struct error *err);

/* Fails unless the caller's key, as it is now, may still use the volume. Call it as bytes move,
 * since a client can make a transfer last for hours. */
MUST_CHECK int volumes_check_grant(const struct http_call *call, const struct volume *volume,
                                   bool writes, struct error *err);

/* An export answers with the archive. An import reads it from the body, and does not answer. */
MUST_CHECK int volumes_transfer(const struct http_call *call, const struct volume *volume,
                                enum volume_job job, struct error *err);

/* Uses a connection to the agent, on which a FRAME_VOLUME_FILE is queued. */
typedef int volume_file_user(const struct http_call *call, struct link *agent, void *context,
                             struct error *err);
/* Makes one file call: in the session that writes to the volume, if there is one, and otherwise in
 * a helper. `request` is borrowed, and gains its "volume". */
MUST_CHECK int volumes_call(const struct http_call *call, const struct volume *volume,
                            json_object *request, bool writes, volume_file_user *use, void *context,
                            struct error *err);
