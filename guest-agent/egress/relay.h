/* The guest's end of egress. It pairs each client of a loopback port with a vsock connection to the
 * broker. */
#pragma once

#include <netinet/in.h>

#include "vmm/base/error.h"
#include "vmm/protocol/relay.h"

struct relay {
    int connection_requests;
    int connections; /* the vsock listener for the broker's connections */
    struct relay_port {
        int listener;
        uint32_t service;
    } ports[RELAY_PORTS_MAX];
    size_t port_count;
};

MUST_CHECK int relay_listen(struct relay *relay, const struct sockaddr_in *address,
                            uint32_t service, struct error *err);
/* Serves until `connection_requests` ends, and then exits. That resets every client, accepted or
 * waiting, and later ones are refused. */
_Noreturn void relay_run(const struct relay *relay);
