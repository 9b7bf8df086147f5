/* The guest's name server. It asks the broker whether a name is granted, and answers with an
 * address from name_table.h or with "no such name". It serves one query at a time. */
#pragma once

#include <poll.h>

#include "guest-agent/egress/dns.h"
#include "guest-agent/egress/name_table.h"
#include "vmm/base/fifo.h"
#include "vmm/protocol/relay.h"

/* Over TCP. A further one takes the place of another. */
#define RESOLVER_CLIENTS_MAX 32
#define RESOLVER_WAITS (3 + RESOLVER_CLIENTS_MAX)

struct resolver_client {
    int fd;
    struct fifo in;
};

struct resolver {
    struct name_table names;
    int datagrams;
    int replies; /* a raw socket: a reply must come from port 53, which `datagrams` does not hold */
    int listener;
    struct resolver_client clients[RESOLVER_CLIENTS_MAX];
    size_t evicted;
    int broker; /* a connection for RELAY_LOOKUPS, or -1 until one is needed */

    /* The query in progress. */
    enum {
        RESOLVER_IDLE,
        RESOLVER_ASKING,
        RESOLVER_WAITING,
    } state;
    struct dns_query query;
    struct relay_target lookup;
    struct resolver_client *client; /* NULL if it is a datagram from `sender` */
    struct sockaddr_in6 sender;
    uint16_t lookup_type; /* of the query that `lookup` was for */
};

/* Takes the sockets that get port 53. */
MUST_CHECK int resolver_open(struct resolver *resolver, int datagrams, int listener,
                             struct error *err);

static inline bool resolver_lacks_broker(const struct resolver *resolver)
{
    return resolver->state == RESOLVER_ASKING && resolver->broker < 0;
}

void resolver_plan(const struct resolver *resolver, struct pollfd waits[RESOLVER_WAITS]);
void resolver_advance(struct resolver *resolver, const struct pollfd waits[RESOLVER_WAITS]);
/* Takes a new connection to the broker. */
void resolver_use_broker(struct resolver *resolver, int connection);
