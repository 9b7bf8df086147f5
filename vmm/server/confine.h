/* Confines the server before it reads a client's first byte. docs/security.md has the reasons. */
#pragma once

#include "vmm/server/listener.h"
#include "vmm/server/tenant.h"

/* Starts the spawner, and then confines this process for good. The keys must have been loaded, and
 * no thread started. Returns the layers that are in force, as bits of enum jail_layer. */
MUST_CHECK int server_confine(const struct key_sources *keys, const struct listener *listener,
                              struct error *err);

/* Fails if the spawner has gone, since the server cannot work without it. */
MUST_CHECK int server_check_spawner(struct error *err);
