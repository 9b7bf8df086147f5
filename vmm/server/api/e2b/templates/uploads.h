/*
 * The archives that a key has uploaded for COPY steps. The client names each by a hash of its own,
 * which is never checked: it only finds the archive, and only for that key. The server parses none.
 * They are a cache, and the least recently used make room for new ones.
 */
#pragma once

#include "vmm/server/exchange.h"
#include "vmm/server/tenant.h"

/* Fails with ERROR_BAD_REQUEST. The other functions need a hash that has passed. */
MUST_CHECK int uploads_check_hash(const char *hash, struct error *err);

/* Opens an archive, which then stays while it is open, and for some minutes in any case. Fails with
 * ERROR_NOT_FOUND. */
MUST_CHECK int uploads_open(const struct tenant *tenant, const char *hash, struct error *err);
/* Closes one that a build has finished with, so that it may be dropped at once. */
void uploads_release(int *archive);

/* Stores the request's body, and sets its SHA-256. */
MUST_CHECK int uploads_receive(const struct tenant *tenant, const char *hash, struct exchange *x,
                               struct sha256_digest *digest, struct error *err);

uint64_t uploads_size(const struct tenant *tenant);
/* Drops all that are not open. */
void uploads_clear(const struct tenant *tenant);
