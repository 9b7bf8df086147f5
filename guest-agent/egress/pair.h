/* A client and its connection to the broker, with the bytes on their way between them. */
#pragma once

#include <poll.h>
#include <stdbool.h>

#include "guest-agent/egress/steering.h"
#include "vmm/protocol/relay.h"

struct pair;

/* Takes both sockets. `target` is RELAY_DIRECT's, or else NULL. */
struct pair *pair_new(int client, int broker, uint32_t service, const struct relay_target *target);

void pair_plan(const struct pair *pair, struct pollfd waits[2]);
/* Returns false once the pair has ended and been freed. */
bool pair_advance(struct pair *pair, const struct pollfd waits[2], const struct steering *steering);

/* Makes closing the client's socket reset it. A reset, unlike an end of file, tells a client that
 * what it has received may be incomplete. */
void pair_plan_reset(const struct pair *pair);
