/*
 * The spawner: a copy of the server that is forked before the server is confined. Landlock and
 * seccomp are inherited and cannot be widened, so it starts the server's children, and opens the
 * files that a reloaded policy names. vmm/base/spawner.h lists its requests.
 *
 * It holds no client's connection, and does not trust the server: see grants.h.
 */
#pragma once

#include "vmm/base/spawner.h"
#include "vmm/server/tenant.h"

/* Forks the spawner, which dies with this process, and attaches to it. There must be one thread. */
MUST_CHECK int spawner_start(const struct key_sources *keys, struct child *spawner,
                             struct error *err);

/* What the spawner does with one datagram of `size` bytes. Replies on the first descriptor. */
void spawner_serve(const struct spawner_request *request, size_t size,
                   const struct message_fds *fds);
