#include "vmm/egress/plan.h"

#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/egress/grant.h"
#include "vmm/egress/messages.h"
#include "vmm/egress/url_path.h"

#define PLAN_SIZE_MAX (64 * MIB)

json_object *plan_read(int fd, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (buffer_read_fd(&text, fd, "the egress rules", PLAN_SIZE_MAX, err) < 0)
        return NULL;
    return json_parse_object(text.data, text.size, err);
}

json_object *plan_rule(json_object *plan, size_t index)
{
    return json_object_array_get_idx(json_get(plan, "rules", json_type_array), index);
}

int64_t plan_number(json_object *object, const char *key)
{
    return json_object_get_int64(json_get(object, key, json_type_int));
}

bool rule_meets_port(json_object *rule, uint16_t port)
{
    const uint16_t own = (uint16_t)plan_number(rule, "port");

    return port_covers(own, port) || port_covers(port, own) || json_get_flag(rule, "any_port");
}

bool rule_covers(json_object *rule, const struct endpoint *endpoint)
{
    return host_covers(json_get_text(rule, "host"), endpoint->host) && endpoint->port != 0 &&
           rule_meets_port(rule, endpoint->port) && grant_find(endpoint).is_granted;
}

bool plan_uses_secret(json_object *plan, const char *name)
{
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (!strcmp(json_get_text(rule, "secret") ?: "", name) &&
            grant_meets_rule(json_get(plan, "hosts", json_type_array), rule))
            return true;
    }
    return false;
}

bool plan_allows_host(json_object *plan, const char *host)
{
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (host_covers(json_get_text(rule, "host"), host))
            return grant_has_host(host);
    }
    return false;
}

bool rule_inspects(json_object *rule)
{
    return json_get(rule, "methods", json_type_array) || json_get(rule, "paths", json_type_array) ||
           json_get_text(rule, "secret");
}

static bool is_method(const char *listed, const char *method)
{
    return !strcmp(listed, "*") || !strcasecmp(listed, method);
}

/* Whether each of the lists has an entry that matches. */
static bool all_match(json_object *lists, bool (*matches)(const char *, const char *),
                      const char *text)
{
    for (size_t i = 0; lists && i < json_object_array_length(lists); i++) {
        json_object *list = json_object_array_get_idx(lists, i);
        bool found = false;
        for (size_t j = 0; !found && j < json_object_array_length(list); j++)
            found = matches(json_text(json_object_array_get_idx(list, j)), text);
        if (!found)
            return false;
    }
    return true;
}

ssize_t plan_match(json_object *plan, const struct endpoint *endpoint, const char *method,
                   const char *path, const char **reason)
{
    static const char *const reasons[] = {REASON_HOST, REASON_PORT, "no rule allows this method",
                                          "no rule allows this path"};
    const bool has_host = grant_has_host(endpoint->host);
    size_t nearest = 0;
    json_object *rule;

    for (size_t i = 0; has_host && (rule = plan_rule(plan, i)); i++) {
        if (!host_covers(json_get_text(rule, "host"), endpoint->host))
            continue;
        if (!rule_covers(rule, endpoint))
            nearest = MAX(nearest, 1);
        else if (method &&
                 !all_match(json_get(rule, "methods", json_type_array), is_method, method))
            nearest = MAX(nearest, 2);
        else if (path &&
                 !all_match(json_get(rule, "paths", json_type_array), url_path_matches, path))
            nearest = 3;
        else
            return (ssize_t)i;
    }
    *reason = reasons[nearest];
    return -1;
}
