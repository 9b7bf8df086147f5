/*
 * The protocol between the guest's relay and the host's broker.
 *
 * The host opens every egress connection: RELAY_SPARE_CONNECTIONS in advance, and one more for each
 * byte that the relay sends on the connection that carried FRAME_EGRESS. An egress connection
 * starts with its service as a uint32_t: RELAY_PROXY, or for a forwarded port, the index of its
 * rule plus one.
 */
#pragma once

#define RELAY_VSOCK_PORT 1025
#define RELAY_SPARE_CONNECTIONS 2
#define RELAY_PROXY 0
#define RELAY_PORTS_MAX 256
/* Further clients wait, so that some of the VM's vsock connections stay free for file transfers. */
#define RELAY_CLIENTS_MAX 200

/* Above the kernel's ephemeral ports, and clear of those that programs commonly use. */
#define RELAY_PROXY_PORT 61080

/* Under /dev, so that these files never end up in a built image. */
#define RELAY_FOLDER "/dev/.mayfly"
#define RELAY_BUNDLE RELAY_FOLDER "/ca-certificates.crt"
#define RELAY_APT_CONFIG RELAY_FOLDER "/apt.conf"
