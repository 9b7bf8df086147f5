/* The front that serves guests' ports: E2B's getHost(). docs/ports.md describes it. */
#pragma once

#include "vmm/server/front.h"
#include "vmm/server/listener.h"

extern const struct front front_ports;

/* Gives a server on loopback that has no --sandbox-domain one that needs no DNS. */
void ports_choose_domain(const struct listener *listener);
