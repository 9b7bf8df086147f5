/*
 * A session's grant: the hosts that it may reach now. Its plan's rules are the most that it may
 * ever reach, and never change. A request must pass both. A run has only rules.
 *
 * A grant is an array of {host, port, address}. `host` is a canonical pattern, a port of 0 is 80
 * and 443, and `address` is optional.
 */
#pragma once

#include <netinet/in.h>

#include "vmm/base/json.h"
#include "vmm/egress/host.h"

/* Has {hosts}, in the folder of a session whose grant has changed. The gateway reads it there, so
 * that a supervisor, which can write no file, cannot widen its own grant. */
#define GRANT_FILE "grant.json"

/* Whether one of `hosts` overlaps the rule. NULL is a grant of everything. */
bool grant_meets_rule(json_object *hosts, json_object *rule);

/* The rest concern the grant of this process, a broker or a gateway. Any thread may call them. */

/* Copies `hosts`. Until then, and with NULL, everything is granted. */
void grant_set(json_object *hosts);

bool grant_has_host(const char *host);

struct granted {
    bool is_granted;
    char address[INET6_ADDRSTRLEN]; /* empty unless the grant pins the endpoint to one */
};
struct granted grant_find(const struct endpoint *endpoint);
