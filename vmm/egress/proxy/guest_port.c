/* The other names that a rule's guest_port gives its host. The upstream is always sent the real
 * one. */
#include <string.h>

#include "vmm/egress/proxy/session.h"

static uint16_t guest_port_of(json_object *rule, const struct endpoint *endpoint)
{
    return rule_covers(rule, endpoint) ? (uint16_t)plan_number(rule, "guest_port") : 0;
}

bool guest_port_exists(json_object *plan, const struct endpoint *endpoint)
{
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (guest_port_of(rule, endpoint))
            return true;
    }
    return false;
}

bool guest_port_names(json_object *plan, const struct endpoint *endpoint, const char *host)
{
    struct endpoint named;
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        const uint16_t port = guest_port_of(rule, endpoint);
        if (port && endpoint_parse(host, strlen(host), port, &named) && named.port == port &&
            (host_is_localhost(named.host) || !strcmp(named.host, endpoint->host)))
            return true;
    }
    return false;
}

void guest_port_resolve(json_object *plan, struct endpoint *endpoint)
{
    struct endpoint real = *endpoint;
    const char *reason;
    json_object *rule;

    if (plan_match(plan, endpoint, NULL, NULL, &reason) >= 0)
        return;
    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        real.port = (uint16_t)plan_number(rule, "port");
        if (guest_port_of(rule, &real) == endpoint->port) {
            *endpoint = real;
            return;
        }
    }
}
