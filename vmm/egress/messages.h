/*
 * What the supervisor, the broker and the gateway say to each other, over SOCK_SEQPACKET.
 *
 * Each child finds its plan and its socket to the supervisor at the descriptors below, and first
 * sends a greeting. For each lane (a connection to the guest) the supervisor makes a channel, and
 * sends the gateway one end and the broker the other. Whatever the broker sends is hostile.
 */
#pragma once

#include "vmm/base/error.h"
#include "vmm/egress/host.h"

#define BROKER_PROGRAM "mayfly-broker"
#define GATEWAY_PROGRAM "mayfly-gateway"

enum {
    EGRESS_PLAN_FD = 3,
    EGRESS_CONTROL_FD,
};

#define CONNECTIONS_MAX 256
#define SECRET_SIZE_MAX 16384
#define REASON_SIZE 256

struct greeting {
    uint32_t failed;
    char text[2048]; /* why; otherwise, from the broker, its CA's certificate */
};

/* To the broker with the lane and the channel; to the gateway with the channel. */
struct connection_message {
    int64_t sandbox_end; /* on the calendar, or NO_DEADLINE */
};

enum gateway_request_type {
    GATEWAY_DIAL = 1,
    GATEWAY_DIAL_HTTP, /* for plain HTTP, which an upstream proxy takes without a tunnel */
    GATEWAY_SECRET,
};

/* From the broker, on a channel. */
struct gateway_request {
    uint32_t type;
    uint32_t rule;
    struct endpoint endpoint;
};

enum gateway_status {
    GATEWAY_DONE,    /* `text` is the secret, or the address of the socket that comes with it */
    GATEWAY_PROXIED, /* the socket leads to the proxy, and `text` is its credentials, if any */
    GATEWAY_DENIED,  /* `text` says why */
    GATEWAY_FAILED,  /* the same */
};

/* It is sent only as far as the end of `text`. */
struct gateway_answer {
    uint32_t status;
    char text[SECRET_SIZE_MAX + 1];
};

enum broker_event_type {
    BROKER_ALLOWED = 1, /* sent before anything leaves the host */
    BROKER_DENIED,
    BROKER_ENDED,
};

/* From the broker to the supervisor. */
struct broker_event {
    uint32_t type;
    int32_t rule; /* -1 for none */
    uint64_t number;
    uint64_t sent;
    uint64_t received;
    uint32_t status;
    struct endpoint endpoint;
    char address[48];
    char method[16];
    char path[1024];
    uint64_t path_size; /* of the whole path, if `path` holds only its start; otherwise 0 */
    unsigned char path_sha256[32];
    char reason[REASON_SIZE];
};

#define REASON_PRIVATE "the address is private: only a rule with \"address\" can reach it"
