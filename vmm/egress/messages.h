/* Messages between the supervisor, the broker and the gateway, over SOCK_SEQPACKET.
 *
 * Each child finds its plan and its socket to the supervisor at the descriptors below, and first
 * sends a greeting. For each connection to the guest, the supervisor makes a socket pair, called a
 * channel. It sends one end to the gateway and the other to the broker. Everything that the broker
 * sends is untrusted. */
#pragma once

#include "vmm/base/error.h"
#include "vmm/egress/host.h"

#define BROKER_PROGRAM "mayfly-broker"
#define GATEWAY_PROGRAM "mayfly-gateway"

enum {
    EGRESS_PLAN_FD = 3,
    EGRESS_CONTROL_FD,
    EGRESS_FOLDER_FD, /* the sandbox's, and only the gateway's */
};

#define CONNECTIONS_MAX 256
#define SECRET_SIZE_MAX 16384
#define REASON_SIZE 256

struct greeting {
    uint32_t failed;
    char text[2048]; /* the error if `failed`; otherwise, from the broker, its CA certificate */
};

/* Sent to the broker with the guest connection and a channel, and to the gateway with the other end
 * of that channel.
 *
 * With `changes_grant` there is no connection. The gateway reads GRANT_FILE, and answers with a
 * byte and that file, opened twice. The broker is sent one of those, and answers with
 * BROKER_CHANGED. */
struct connection_message {
    int64_t sandbox_end; /* in wall-clock time, or NO_DEADLINE */
    uint64_t changes_grant;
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

/* From the gateway. Only the bytes up to the NUL in `text` are sent. */
struct gateway_answer {
    uint32_t status;
    char text[SECRET_SIZE_MAX + 1];
};

enum broker_event_type {
    BROKER_ALLOWED = 1, /* sent before anything leaves the host */
    BROKER_DENIED,
    BROKER_ENDED,
    BROKER_CHANGED,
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
    char method[40];
    char path[2048 + 1];
    uint64_t path_size; /* of the whole path, if `path` holds only its start; otherwise 0 */
    unsigned char path_sha256[32];
    char reason[REASON_SIZE];
};

#define REASON_HOST "no rule allows this host"
#define REASON_PORT "no rule allows this port"
#define REASON_PRIVATE "the address is private: only a rule with \"address\" can reach it"
