/* The guest's end of port forwarding: it joins connections from the host to servers on loopback. */
#pragma once

#include "vmm/base/forward.h"
#include "vmm/protocol/link.h"

/* Serves FRAME_PORT. It takes the link's socket, unless the frame is malformed. */
MUST_CHECK int guest_ports_open(struct forwarder *ports, struct link *link,
                                const struct frame *frame, struct error *err);
/* Call when the forwarder's descriptor is readable. */
void guest_ports_advance(struct forwarder *ports);
