#include "vmm/egress/grant.h"

#include <pthread.h>
#include <stdio.h>

#include "vmm/egress/plan.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static json_object *current;

static const char *host_of(json_object *entry)
{
    return json_get_text(entry, "host") ?: "";
}

static uint16_t port_of(json_object *entry)
{
    return (uint16_t)plan_number(entry, "port");
}

bool grant_meets_rule(json_object *hosts, json_object *rule)
{
    for (size_t i = 0; i < json_length(hosts); i++) {
        json_object *entry = json_object_array_get_idx(hosts, i);
        if ((host_covers(host_of(rule), host_of(entry)) ||
             host_covers(host_of(entry), host_of(rule))) &&
            rule_meets_port(rule, port_of(entry)))
            return true;
    }
    return !hosts;
}

void grant_set(json_object *hosts)
{
    pthread_mutex_lock(&lock);
    json_release(&current);
    current = json_copy(hosts);
    pthread_mutex_unlock(&lock);
}

bool grant_has_host(const char *host)
{
    pthread_mutex_lock(&lock);
    bool found = !current;
    for (size_t i = 0; !found && i < json_length(current); i++)
        found = host_covers(host_of(json_object_array_get_idx(current, i)), host);
    pthread_mutex_unlock(&lock);
    return found;
}

struct granted grant_find(const struct endpoint *endpoint)
{
    pthread_mutex_lock(&lock);
    struct granted found = {.is_granted = !current};
    for (size_t i = 0; !*found.address && i < json_length(current); i++) {
        json_object *entry = json_object_array_get_idx(current, i);
        if (host_covers(host_of(entry), endpoint->host) &&
            port_covers(port_of(entry), endpoint->port)) {
            found.is_granted = true;
            snprintf(found.address, sizeof(found.address), "%s",
                     json_get_text(entry, "address") ?: "");
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}
