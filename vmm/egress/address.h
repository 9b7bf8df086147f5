/* Which addresses a task may reach by name. IPv4 is held in its mapped IPv6 form. */
#pragma once

#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdbool.h>

#include "vmm/base/macros.h"

MUST_CHECK bool address_parse(const char *text, struct in6_addr *address);

/* Whether it is on the public internet, and none of the `own_count` addresses in `own`. An IPv4
 * address inside a NAT64 or 6to4 one is judged as itself. */
bool address_is_public(const struct in6_addr *address, const struct in6_addr *own,
                       size_t own_count);

/* The same, against this host's interfaces. Read those each time, since they change. */
bool address_is_elsewhere(const struct sockaddr *socket, const struct ifaddrs *interfaces);

/* Whether a checked host is known to be off the public internet without resolving it. */
bool address_is_plainly_private(const char *host);
