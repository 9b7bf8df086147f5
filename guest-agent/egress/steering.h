/*
 * Brings the connections for granted hosts to the relay.
 *
 * Their addresses are routed to `lo`. A BPF socket-lookup program then hands each new connection to
 * one listener, whatever its port, and the accepted socket's own address says what the client
 * dialled. So the relay binds no granted port, and the guest's own servers can. Packets from
 * containers take the same path. The program is detached when the process exits.
 */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>

#include "vmm/base/error.h"

enum steered {
    STEERED_HOSTS,   /* a listener, for IPv4 and IPv6 */
    STEERED_DNS_TCP, /* these two get port 53 of RELAY_ADDRESS */
    STEERED_DNS_UDP,
    STEERED_COUNT
};

struct steering {
    int sockets[STEERED_COUNT];
    int targets; /* the program's map from addresses to sockets */
};

MUST_CHECK int steering_open(struct steering *steering, struct error *err);
/* Whether an address goes to STEERED_HOSTS. IPv4 is in its mapped form. */
bool steering_has(const struct steering *steering, const struct in6_addr *address);
/* Steers one more address, of either family, to STEERED_HOSTS. */
MUST_CHECK int steering_add(const struct steering *steering, const char *address,
                            struct error *err);
