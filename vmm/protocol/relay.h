/*
 * What the guest's relay and the host's broker agree on.
 *
 * The host opens every lane, RELAY_SPARE_CONNECTIONS of them ahead of need, and one more for each
 * byte that the relay sends on `demand`. A lane starts with its service as a uint32_t: RELAY_PROXY,
 * or for a forwarded port, one more than the index of its rule.
 */
#pragma once

#define RELAY_VSOCK_PORT 1025
#define RELAY_SPARE_CONNECTIONS 2
#define RELAY_PROXY 0
#define RELAY_PORTS_MAX 256
/* Further clients wait their turn, which leaves the VM connections for its files. */
#define RELAY_CLIENTS_MAX 200

/* Above the ports that the kernel hands out, and clear of those that programs favour. */
#define RELAY_PROXY_PORT 61080

/* Under /dev, which is no part of an image's changes. */
#define RELAY_FOLDER "/dev/.mayfly"
#define RELAY_BUNDLE RELAY_FOLDER "/ca-certificates.crt"
#define RELAY_APT_CONFIG RELAY_FOLDER "/apt.conf"
