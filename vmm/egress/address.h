/* Which addresses a sandbox may connect to by name. IPv4 is held in its mapped IPv6 form. */
#pragma once

#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdbool.h>

#include "vmm/base/macros.h"

MUST_CHECK bool address_parse(const char *text, struct in6_addr *address);

struct address_range {
    uint8_t start[16];
    unsigned bits;
};

/* ADDRESS/BITS, or one ADDRESS. */
MUST_CHECK bool address_range_parse(const char *text, struct address_range *range);
bool address_range_has(const struct address_range *range, const struct in6_addr *address);
/* If true, no address in the range is public. */
bool address_range_is_private(const struct address_range *range);

/* Whether `address` is on the public internet and is none of the `own_count` addresses in `own`.
 * For a NAT64 or 6to4 address, the IPv4 address inside it is checked. */
bool address_is_public(const struct in6_addr *address, const struct in6_addr *own,
                       size_t own_count);

/* Like address_is_public(), with the addresses of this host's `interfaces` as `own`. List the
 * interfaces again for each connection, since they change. */
bool address_is_elsewhere(const struct sockaddr *socket, const struct ifaddrs *interfaces);

/* Whether a canonical host (host.h) is known to be private without resolving it. */
bool address_is_plainly_private(const char *host);
