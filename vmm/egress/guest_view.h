/* What a guest is told of the plan. None of it grants anything: the broker checks each request. */
#pragma once

#include "vmm/base/json.h"

/* An array of NAME=VALUE: the proxy, the certificates, and the secrets' placeholders. */
json_object *guest_view_variables(json_object *plan);

/* The "ports" and "hosts" of a FRAME_EGRESS. The ports are the proxy's, each rule's "guest_port",
 * and port 443 of each host that a rule names without a wildcard. The last are for clients that
 * ignore proxy settings. Each host name gets a loopback address of its own. */
json_object *guest_view_ports(json_object *plan);
