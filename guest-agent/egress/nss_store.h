/* A certificate database for NSS (cert9.db), which Chromium and others open beside the user's own.
 */
#pragma once

#include "guest-agent/egress/certificate.h"

/* Writes a database that trusts the certificates as CAs for TLS servers. It holds as many of the
 * first as fit in 64 KiB, which is about 30. */
MUST_CHECK int nss_store_write(int file, const struct certificates *certificates);
