/* Where programs look for the CAs that they trust, in Debian, Alpine, Fedora and SUSE layouts. */
#pragma once

#include "guest-agent/egress/certificate.h"
#include "vmm/protocol/relay.h"

#define TRUST_NSS_FOLDER RELAY_FOLDER "/nssdb"
#define TRUST_NSS_STORE TRUST_NSS_FOLDER "/cert9.db"
/* The sandbox's CA comes first in a bundle. This file has only the first that the image lacks. */
#define TRUST_FIRST RELAY_FOLDER "/ca.crt"

/* Reads the image's own bundle, if it has one. */
void trust_stores_read_system(struct buffer *bundle);

/* Adds the certificates to every store that there now is. `watcher` is an inotify descriptor, which
 * gets an event when a store may have appeared or been replaced. */
void trust_stores_add(const struct certificates *certificates, int watcher);

/* Call after the edits have been undone. Fedora's tool may have copied the CA into files of its
 * own.
 */
MUST_CHECK int trust_stores_regenerate(struct error *err);
