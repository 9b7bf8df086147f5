/* Java's trust stores: JKS with the password "changeit", and PKCS #12 with no password. Every JDK's
 * `cacerts` is one of these. */
#pragma once

#include "guest-agent/egress/certificate.h"

/* Writes the store without the entries that an earlier call added or that hold a sandbox's CA, and
 * with `added`. Returns false if it is not such a store. */
MUST_CHECK bool java_store_edit(struct bytes store, const struct certificates *added,
                                struct buffer *out);
