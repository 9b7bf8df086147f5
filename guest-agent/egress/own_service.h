/* A request to the proxy may be for a server in the guest: no_proxy cannot list all of the guest's
 * names and addresses, and clients read it in different ways. The relay passes such a request to
 * that server, so that it goes where it would with no grant. */
#pragma once

#include "guest-agent/egress/steering.h"
#include "vmm/base/fifo.h"

/* Whether enough of a request has come to tell where it goes. */
bool own_service_can_tell(const struct fifo *request);

/* Returns a socket that is being connected, or -1 if the request's host is not the guest's. */
MUST_CHECK int own_service_dial(const struct fifo *request, const struct steering *steering);

/* Once that has connected: rewrites the request for the server, or for a CONNECT queues the reply.
 */
void own_service_adapt(struct fifo *request, struct fifo *reply);
