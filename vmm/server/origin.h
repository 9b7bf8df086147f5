/* The address under which a client reached this server, through any proxy. */
#pragma once

#include "vmm/server/exchange.h"

/* SCHEME://HOST, or "" if the request names no host. The caller frees it. The client chose it, so
 * send it to no one else. */
char *origin_of(const struct exchange *x);
