#include "vmm/policy/egress_rules.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/egress/plan.h"
#include "vmm/policy/fields.h"

int requested_host_parse(const char *text, bool has_secret, struct requested_host *requested_host,
                         struct error *err)
{
    const size_t length = strspn(text, ASCII_WORD "_.-");

    *requested_host = (struct requested_host){0};
    if (!has_secret) {
        if (!endpoint_parse_pattern(text, &requested_host->endpoint))
            return fail(err, ERROR_BAD_USAGE,
                        "'%.300s' is not HOST[:PORT], such as example.org or *.example.org:8443",
                        text);
        return 0;
    }
    if (length == 0 || length >= sizeof(requested_host->secret) || text[length] != '@' ||
        !endpoint_parse_pattern(text + length + 1, &requested_host->endpoint))
        return fail(err, ERROR_BAD_USAGE,
                    "a secret is given as NAME@HOST[:PORT], where the variable NAME holds it");
    memcpy(requested_host->secret, text, length);
    return 0;
}

/* Indexes the secrets first, so that their rules come first. Returns NULL past the last. */
static const char *requested_host_at(const struct requested_egress *requested, size_t index,
                                     bool *has_secret)
{
    size_t secrets = 0;

    while (requested->secrets && requested->secrets[secrets])
        secrets++;
    *has_secret = index < secrets;
    if (*has_secret)
        return requested->secrets[index];
    return requested->allow ? requested->allow[index - secrets] : NULL;
}

int requested_egress_check(const struct requested_egress *requested, struct error *err)
{
    SCOPED_JSON json_object *taken = json_new_object();
    struct requested_host requested_host;
    const char *text;
    bool has_secret;

    for (size_t i = 0; (text = requested_host_at(requested, i, &has_secret)); i++) {
        if (i == REQUESTED_HOSTS_MAX)
            return fail(err, ERROR_BAD_USAGE, "over %d hosts are asked for", REQUESTED_HOSTS_MAX);
        if (requested_host_parse(text, has_secret, &requested_host, err) < 0)
            return -1;
        if (!has_secret)
            continue;
        requested_host.endpoint.port =
            requested_host.endpoint.port ? requested_host.endpoint.port : HTTPS_PORT;
        const struct endpoint_text target = endpoint_format(&requested_host.endpoint, 0);
        const char *other = json_get_text(taken, target.text);
        if (other && strcmp(other, requested_host.secret) != 0)
            return fail(err, ERROR_BAD_USAGE, "%s is given two secrets, and a request carries one",
                        target.text);
        json_set_text(taken, target.text, requested_host.secret);
    }
    return 0;
}

static bool is_unset_or_equal(const char *own, const char *wide)
{
    return !own || (wide && !strcmp(own, wide));
}

bool egress_rule_is_within(const struct egress_rule *own, const struct egress_rule *wide)
{
    return host_covers(wide->host, own->host) &&
           (!own->port || port_covers((uint16_t)wide->port, (uint16_t)own->port)) &&
           is_unset_or_equal(own->address, wide->address) &&
           (!own->guest_port || own->guest_port == wide->guest_port);
}

static void set_text_if_given(json_object *rule, const char *key, const char *text)
{
    if (text)
        json_set_text(rule, key, text);
}

static void require_one_of(json_object *rule, const char *key, const struct names *names)
{
    if (!names->items)
        return;
    if (!json_get(rule, key, json_type_array))
        json_set(rule, key, json_new_array());
    json_append(json_get(rule, key, json_type_array), json_new_text_array(names->items));
}

/* Merges `given` into `rule`. Its methods and paths are further conditions; its other values
 * replace the rule's. */
static void merge_rule(json_object *rule, const struct egress_rule *given)
{
    json_set_text(rule, "host", given->host);
    if (given->port)
        json_set_int(rule, "port", (int64_t)given->port);
    if (given->guest_port)
        json_set_int(rule, "guest_port", (int64_t)given->guest_port);
    require_one_of(rule, "methods", &given->methods);
    require_one_of(rule, "paths", &given->paths);
    set_text_if_given(rule, "secret", given->secret);
    set_text_if_given(rule, "address", given->address);
    set_text_if_given(rule, "ca_file", given->ca_file);
}

static json_object *add_rule(json_object *rules, const char *name, const struct egress_rule *given)
{
    json_object *rule = json_new_object();

    json_set_text(rule, "name", name);
    merge_rule(rule, given);
    json_append(rules, rule);
    return rule;
}

static json_object *granted_rules(const struct policy *policy, const struct tool *tool)
{
    json_object *rules = json_new_array();
    char name[128];
    size_t index = 0;

    if (!tool || tool->inherits_egress) {
        for (const struct egress_rule *wide = policy->egress; wide; wide = wide->next) {
            snprintf(name, sizeof(name), "egress[%zu]", index++);
            add_rule(rules, name, wide);
        }
        return rules;
    }
    for (const struct egress_rule *own = tool->egress; own; own = own->next) {
        snprintf(name, sizeof(name), "tools.%s.egress[%zu]", tool->name, index++);
        for (const struct egress_rule *wide = policy->egress; wide; wide = wide->next) {
            if (egress_rule_is_within(own, wide))
                merge_rule(add_rule(rules, name, wide), own);
        }
    }
    return rules;
}

/* Adds the intersection of `rule` and the requested host, if any. Returns whether the rule grants
 * that host. */
static bool add_intersection(json_object *rules, json_object *rule,
                             const struct requested_host *requested_host)
{
    const char *host = json_get_text(rule, "host");
    const uint16_t port = (uint16_t)plan_number(rule, "port");
    const bool covers = host_covers(host, requested_host->endpoint.host);

    if ((!covers && !host_covers(requested_host->endpoint.host, host)) ||
        (!port_covers(port, requested_host->endpoint.port) &&
         !port_covers(requested_host->endpoint.port, port)))
        return false;
    json_object *part = json_copy(rule);
    if (covers)
        json_set_text(part, "host", requested_host->endpoint.host);
    if (requested_host->endpoint.port)
        json_set_int(part, "port", requested_host->endpoint.port);
    json_append(rules, part);
    return covers && (!*requested_host->secret ||
                      is_unset_or_equal(requested_host->secret, json_get_text(rule, "secret")));
}

/* Rules are added in the policy's order, so an HTTP request matches the same rule that it would
 * have matched without the narrowing. */
static bool add_requested_host(json_object *rules, json_object *granted,
                               const struct requested_host *requested_host)
{
    const uint16_t port = *requested_host->secret && !requested_host->endpoint.port
                              ? HTTPS_PORT
                              : requested_host->endpoint.port;
    bool allowed = false;

    if (!granted) {
        add_rule(rules, *requested_host->secret ? "--secret" : "--allow",
                 &(struct egress_rule){.host = requested_host->endpoint.host,
                                       .port = port,
                                       .secret = *requested_host->secret ? requested_host->secret
                                                                         : NULL});
        return true;
    }
    for (size_t i = 0; i < json_object_array_length(granted); i++)
        allowed |= add_intersection(rules, json_object_array_get_idx(granted, i), requested_host);
    return allowed;
}

json_object *egress_rules_for(const struct policy *policy, const struct tool *tool,
                              const struct requested_egress *requested, const char **refused)
{
    SCOPED_JSON json_object *granted = policy ? granted_rules(policy, tool) : NULL;
    SCOPED_JSON json_object *rules = json_new_array();
    struct requested_host requested_host;
    struct error ignored;
    bool has_secret;
    size_t count = 0;

    for (; (*refused = requested_host_at(requested, count, &has_secret)); count++) {
        if (count == REQUESTED_HOSTS_MAX ||
            requested_host_parse(*refused, has_secret, &requested_host, &ignored) < 0 ||
            !add_requested_host(rules, granted, &requested_host))
            return NULL;
    }
    return granted && count == 0 && !requested->none ? TAKE(granted) : TAKE(rules);
}
