/* The mounts of a Dockerfile's RUN. They leave nothing in the layer, not even a mount point. */
#pragma once

#include "vmm/base/json.h"

/* Serves a BUILD_MOUNTS request, but does not answer it. */
MUST_CHECK int build_mounts_add(json_object *request, struct error *err);
/* Undoes them, once no command is left. Returns whether there were any: /dev must then be left out
 * of the layer, since their sources are there. */
bool build_mounts_remove(void);
