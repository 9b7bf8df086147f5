/*
 * A sandbox's ports, as its spec has them:
 *
 *   publish   the texts of its -p, if it has any
 *   ports     {allow, public}: its policy's grant. Absent with no policy, when any port is granted.
 */
#pragma once

#include "vmm/sandbox/request.h"

void spec_add_ports(json_object *spec, const struct sandbox_request *request);
bool spec_grants_port(json_object *spec, uint16_t port);
/* Each -p in full, as ADDRESS:HOST_PORT:GUEST_PORT. */
json_object *spec_describe_published(json_object *spec);

/* An IP address as text, with no port. */
struct address_text {
    char text[46];
};
struct sockaddr;
struct address_text address_text_of(const struct sockaddr *address);
