#include "vmm/policy/egress_rules.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/egress/plan.h"
#include "vmm/policy/fields.h"

static int parse_allowed(const char *text, struct requested_host *requested_host, struct error *err)
{
    const char *equals = strchrnul(text, '=');
    SCOPED_FREE char *pattern = text_copy_n(text, (size_t)(equals - text));
    char address[HOST_SIZE];
    struct in6_addr unused;

    if (!endpoint_parse_pattern(pattern, &requested_host->endpoint))
        return fail(err, ERROR_BAD_USAGE,
                    "'%.300s' is not HOST[:PORT], such as example.org or *.example.org:8443", text);
    if (!*equals)
        return 0;
    if (!host_parse(equals + 1, strlen(equals + 1), address) || !address_parse(address, &unused))
        return fail(err, ERROR_BAD_USAGE,
                    "in '%.300s', an IP address with no port must follow '=', as in "
                    "db.internal:5432=10.0.0.7",
                    text);
    snprintf(requested_host->address, sizeof(requested_host->address), "%.45s", address);
    return 0;
}

int requested_host_parse(const char *text, bool has_secret, struct requested_host *requested_host,
                         struct error *err)
{
    const size_t length = strspn(text, ASCII_WORD "_.-");

    *requested_host = (struct requested_host){0};
    if (!has_secret)
        return parse_allowed(text, requested_host, err);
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
            if (tool || !wide->tools_only)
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

static bool meets(json_object *rule, const struct requested_host *requested_host)
{
    const char *host = json_get_text(rule, "host");

    return (host_covers(host, requested_host->endpoint.host) ||
            host_covers(requested_host->endpoint.host, host)) &&
           rule_meets_port(rule, requested_host->endpoint.port);
}

/* A caller may name only the secret and the address that the rule has anyway. */
static bool grants(json_object *rule, const struct requested_host *requested_host)
{
    const char *secret = requested_host->secret;
    const char *address = requested_host->address;

    return meets(rule, requested_host) &&
           host_covers(json_get_text(rule, "host"), requested_host->endpoint.host) &&
           (!*secret || is_unset_or_equal(secret, json_get_text(rule, "secret"))) &&
           (!*address || is_unset_or_equal(address, json_get_text(rule, "address")) ||
            json_get_flag(rule, "any_port"));
}

/* Adds the intersection of `rule` and the requested host, if any. Returns whether the rule grants
 * that host. */
static bool add_intersection(json_object *rules, json_object *rule,
                             const struct requested_host *requested_host)
{
    if (!meets(rule, requested_host))
        return false;
    json_object *part = json_copy(rule);
    if (host_covers(json_get_text(rule, "host"), requested_host->endpoint.host))
        json_set_text(part, "host", requested_host->endpoint.host);
    if (requested_host->endpoint.port)
        json_set_int(part, "port", requested_host->endpoint.port);
    json_append(rules, part);
    return grants(rule, requested_host);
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
                 &(struct egress_rule){
                     .host = requested_host->endpoint.host,
                     .port = port,
                     .address = *requested_host->address ? requested_host->address : NULL,
                     .secret = *requested_host->secret ? requested_host->secret : NULL});
        return true;
    }
    for (size_t i = 0; i < json_object_array_length(granted); i++)
        allowed |= add_intersection(rules, json_object_array_get_idx(granted, i), requested_host);
    return allowed;
}

/* With no policy, the first rule that matches may be that of a --secret or of a wider --allow. It
 * must lead to the address that was given for the host, so it is split to say that. */
static json_object *spread_addresses(json_object *rules)
{
    json_object *spread = json_new_array();

    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *rule = json_object_array_get_idx(rules, i);
        for (size_t j = i + 1; !json_get_text(rule, "address") && j < json_length(rules); j++) {
            json_object *pinned = json_object_array_get_idx(rules, j);
            const char *address = json_get_text(pinned, "address");
            struct requested_host host = {.endpoint.port = (uint16_t)plan_number(pinned, "port")};
            snprintf(host.endpoint.host, HOST_SIZE, "%s",
                     address ? json_get_text(pinned, "host") : "");
            if (!address || !meets(rule, &host))
                continue;
            add_intersection(spread, rule, &host);
            json_set_text(json_object_array_get_idx(spread, json_length(spread) - 1), "address",
                          address);
        }
        json_append(spread, json_object_get(rule));
    }
    return spread;
}

json_object *egress_rules_for(const struct policy *policy, const struct tool *tool,
                              const struct requested_egress *requested, const char **refused)
{
    const struct requested_egress changed = {.allow = requested->changed, .none = true};
    SCOPED_JSON json_object *granted = policy ? granted_rules(policy, tool) : NULL;
    SCOPED_JSON json_object *rules = json_new_array();
    struct requested_host requested_host;
    struct error ignored;
    bool has_secret;
    size_t count = 0;

    if (policy && requested->changed)
        requested = &changed;
    for (; (*refused = requested_host_at(requested, count, &has_secret)); count++) {
        if (count == REQUESTED_HOSTS_MAX ||
            requested_host_parse(*refused, has_secret, &requested_host, &ignored) < 0 ||
            !add_requested_host(rules, granted, &requested_host))
            return NULL;
    }
    if (!granted)
        return spread_addresses(rules);
    return count == 0 && !requested->none ? TAKE(granted) : TAKE(rules);
}

json_object *egress_rules_of_session(const struct policy *policy, const struct tool *tool,
                                     const struct requested_egress *requested)
{
    const char *refused;

    if (policy)
        return granted_rules(policy, tool);
    json_object *rules = egress_rules_for(NULL, NULL, requested, &refused) ?: json_new_array();
    json_set_flag(add_rule(rules, "allow", &(struct egress_rule){.host = "*", .address = ""}),
                  "any_port", true);
    return rules;
}

json_object *egress_hosts_within(json_object *rules, const char *const *hosts, const char **refused)
{
    SCOPED_JSON json_object *grant = json_new_array();
    struct requested_host host;
    struct error ignored;

    for (; (*refused = *hosts); hosts++) {
        size_t i = 0;
        if (requested_host_parse(*hosts, false, &host, &ignored) < 0)
            return NULL;
        while (i < json_length(rules) && !grants(json_object_array_get_idx(rules, i), &host))
            i++;
        if (i == json_length(rules))
            return NULL;
        json_object *entry = json_new_object();
        json_set_text(entry, "host", host.endpoint.host);
        json_set_int(entry, "port", host.endpoint.port);
        /* Under a policy, only the rules say where a host is. */
        if (*host.address &&
            json_get_flag(json_object_array_get_idx(rules, json_length(rules) - 1), "any_port"))
            json_set_text(entry, "address", host.address);
        json_append(grant, entry);
    }
    return TAKE(grant);
}
