/* The guest's end of egress. It pairs each client with a vsock connection to the broker, and runs
 * the resolver. */
#pragma once

#include "guest-agent/egress/resolver.h"
#include "guest-agent/egress/steering.h"
#include "vmm/protocol/link.h"

struct relay {
    struct link *link; /* the one that carried FRAME_EGRESS */
    int connections;   /* the vsock listener for the broker's connections */
    struct steering steering;
    struct resolver resolver;
    /* At 127.0.0.1: the proxy's port, and the forwarded ones. */
    struct relay_port {
        int listener;
        uint16_t number;
        uint32_t service;
    } ports[1 + RELAY_PORTS_MAX];
    size_t port_count;
};

MUST_CHECK int relay_open(struct relay *relay, struct link *link, struct error *err);
/* Applies the "ports" and "addresses" of a FRAME_EGRESS. */
MUST_CHECK int relay_configure(struct relay *relay, json_object *request, struct error *err);
/* Serves until the link ends, and then exits. That resets every client, accepted or waiting, and
 * later ones are refused. */
_Noreturn void relay_run(struct relay *relay);
