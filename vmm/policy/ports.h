/* The ports of a guest that may be reached: "sessions.ports", and the -p that asks for one. */
#pragma once

#include <netinet/in.h>

#include "vmm/policy/policy.h"

#define PUBLISH_MAX 256

/* One -p. */
struct publish {
    union {
        struct sockaddr any;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
    } address;
    uint16_t guest_port;
};

/* Reads [ADDRESS:]HOST_PORT:GUEST_PORT[/tcp]. Fails with ERROR_BAD_USAGE. */
MUST_CHECK int publish_parse(const char *text, struct publish *publish, struct error *err);
/* Whether only this machine can connect to it. */
bool publish_is_local(const struct publish *publish);

/* Reads `size` bytes as a decimal port from 1 to 65535. Returns 0 if they are anything else. */
uint16_t port_parse(const char *text, size_t size);
/* Whether a list of ports in decimal, which may have "*", covers `port`. */
bool port_is_granted(const struct names *allow, uint16_t port);

struct decision;
/* Adds a grant for each -p in `publish` (or NULL), or else denies and returns false. */
bool decide_published_ports(const struct policy *policy, const char *const *publish,
                            struct decision *decision);
