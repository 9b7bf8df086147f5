/*
 * The guest's network: loopback alone, set up to look like an ordinary host's. Many programs want
 * an address outside 127.0.0.0/8, and containers need one at which to reach the guest.
 */
#pragma once

#include <netinet/in.h>
#include <stdint.h>

#include "vmm/base/error.h"

struct ip_address {
    uint8_t family; /* 0 if the text was no address */
    uint8_t size;
    struct in6_addr bytes;
};

struct ip_address network_parse_address(const char *text);

MUST_CHECK int network_start(struct error *err);

/* These set errno, and succeed if what they add is there already. */

/* Adds an address to `lo`. For IPv4, that makes its whole network local. */
MUST_CHECK int network_add_address(const char *text, uint8_t bits);
/* Makes one address local, without listing it as the guest's own. */
MUST_CHECK int network_add_local_route(const struct ip_address *address);
