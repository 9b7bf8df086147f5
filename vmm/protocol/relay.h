/*
 * The protocol between the guest's relay and the host's broker.
 *
 * The host opens every egress connection: RELAY_SPARE_CONNECTIONS in advance, and one more for each
 * FRAME_CREDIT that the relay sends on the connection that carried FRAME_EGRESS. An egress
 * connection starts with its service, as a uint32_t.
 */
#pragma once

#include <stdint.h>

#define RELAY_VSOCK_PORT 1025
#define RELAY_SPARE_CONNECTIONS 2
#define RELAY_PORTS_MAX 64
/* Further clients wait, so that some of the VM's vsock connections stay free for file transfers. */
#define RELAY_CLIENTS_MAX 200

/* The services. Any other number is a forwarded port's: the index of its rule, plus one. */
/* Requests to an HTTP proxy follow. */
#define RELAY_PROXY 0
/* A struct relay_target follows, and then the client's bytes. The broker sends RELAY_ALLOWED before
 * the server's bytes, or else closes the connection. */
#define RELAY_DIRECT UINT32_MAX
/* Any number of struct relay_target follow. Each is answered with RELAY_ALLOWED if the host is
 * granted on some port, and otherwise with RELAY_DENIED. Nothing is resolved on the host. */
#define RELAY_LOOKUPS (UINT32_MAX - 1)

#define RELAY_ALLOWED 'y'
#define RELAY_DENIED 'n'

struct relay_target {
    char host[256];
    uint16_t port;
    uint16_t repeats; /* a look-up that needs no denial, such as AAAA after A for the same name */
};

/* The guest's resolver and proxy are at this address. The rest of its network is for the names that
 * are resolved. It is reserved for benchmarks (RFC 2544), so no real host is there. */
#define RELAY_ADDRESS "198.18.0.1"
#define RELAY_NETWORK_BITS 15
/* Above the kernel's ephemeral ports, and clear of those that programs commonly use. */
#define RELAY_PROXY_PORT 61080

/* Under /dev, so that these files never end up in a built image. */
#define RELAY_FOLDER "/dev/.mayfly"
#define RELAY_BUNDLE RELAY_FOLDER "/ca-certificates.crt"
#define RELAY_APT_CONFIG RELAY_FOLDER "/apt.conf"
/* How the name of a sandbox's CA starts. The agent knows copies of the CA by it. */
#define RELAY_CA_NAME "mayfly task "
