#include "vmm/review/suggest_egress.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/url_path.h"
#include "vmm/policy/egress_rules.h"
#include "vmm/policy/fields.h"
#include "vmm/policy/source.h"
#include "vmm/review/wording.h"
#include "vmm/sandbox/spec.h"

/* Longer than any method that is registered. The log cuts one that is much longer. */
#define METHOD_MAX 32

/* In the order in which a list must have them, since the first rule that matches applies. */
enum rule_kind {
    RULE_OF_REQUESTS, /* one method, and its paths */
    RULE_OPEN,        /* for connections that the broker did not read */
    RULE_CLOSED,      /* it allows no request, but lets a caller name the host */
    RULE_KIND_COUNT,
};

struct suggesting {
    struct needs *needs;
    const struct policy *base;
    json_object *granted; /* by tool, "" for commands: the base's rules, as in plan.h */
    json_object *rules;   /* by tool: a list, in which a rule has at most one path */
    json_object *secrets;
};

static enum rule_kind kind_of(json_object *rule)
{
    if (record_list(rule, "paths"))
        return RULE_OF_REQUESTS;
    return record_list(rule, "methods") ? RULE_CLOSED : RULE_OPEN;
}

static json_object *list_of(json_object *lists, const char *key)
{
    if (!record_list(lists, key))
        json_set(lists, key, json_new_array());
    return record_list(lists, key);
}

static void copy_member(json_object *to, json_object *from, const char *key)
{
    json_object *value = json_object_object_get(from, key);

    if (value)
        json_set(to, key, json_object_get(value));
}

static bool covers(json_object *rule, const struct endpoint *endpoint)
{
    return host_covers(record_text(rule, "host"), endpoint->host) &&
           rule_meets_port(rule, endpoint->port);
}

/* The base's rule that allowed the need. If the policy has changed, another that covers it. */
static json_object *find_granted(struct suggesting *s, json_object *need,
                                 const struct endpoint *endpoint)
{
    const char *tool = record_text(need, "tool");
    json_object *found = NULL;
    const char *refused;

    if (!record_list(s->granted, tool))
        json_set(s->granted, tool,
                 egress_rules_for(s->base, policy_tool(s->base, tool),
                                  &(struct requested_egress){0}, &refused));
    json_object *rules = record_list(s->granted, tool);
    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *rule = record_item(rules, i);
        if (!covers(rule, endpoint))
            continue;
        if (record_is(rule, "name", record_text(need, "rule")))
            return rule;
        found = found ?: rule;
    }
    return found;
}

static bool parse_wanted(json_object *need, struct requested_host *host)
{
    const char *with_secret = json_get_text(need, "secret_wanted");
    struct error ignored;

    if (!with_secret && !json_get_text(need, "wanted"))
        return false;
    if (requested_host_parse(with_secret ?: record_text(need, "wanted"), with_secret, host,
                             &ignored) < 0)
        return false;
    if (with_secret && !host->endpoint.port)
        host->endpoint.port = HTTPS_PORT;
    return true;
}

/* With no policy, the caller may have pinned the host to an address. */
static void set_pinned_address(const struct needs *needs, json_object *rule,
                               const struct endpoint *endpoint)
{
    struct requested_host host;

    json_object_object_foreach (needs->egress, key, need) {
        (void)key;
        if (strchr(record_text(need, "wanted"), '=') && parse_wanted(need, &host) &&
            host_covers(host.endpoint.host, endpoint->host) &&
            port_covers(host.endpoint.port, endpoint->port)) {
            json_set_text(rule, "address", host.address);
            return;
        }
    }
}

static int add_secret(struct suggesting *s, json_object *rule, json_object *need, const char *name,
                      struct error *err)
{
    const bool has_policy = json_get_flag(need, "has_policy");
    const struct secret secret = policy_secret(has_policy ? s->base : NULL, name);

    if (has_policy && !secret.origin.file)
        return fail(err, ERROR_BAD_POLICY, "the task used the secret '%s', which %s lacks", name,
                    s->base->path);
    json_set_text(rule, "secret", name);
    json_set(s->secrets, name, policy_source_of_secret(&secret));
    if (secret.from_command.items)
        tally_add(&s->needs->warnings,
                  "the command of the secret %s runs in the policy's folder, which was %s", name,
                  secret.folder);
    return 0;
}

/* A '*' is a wildcard, and has no escape. The log has a '?' in place of a control
 * character, or of a byte that is not UTF-8. */
static bool is_exact_request(const char *method, const char *path)
{
    return *method && strlen(method) <= METHOD_MAX && !method[strspn(method, ASCII_WORD "-_")] &&
           *path == '/' && !strpbrk(path, "*?# \t\r\n") && url_path_matches(path, path);
}

static json_object *list_with(const char *text)
{
    json_object *list = json_new_array();

    if (text)
        json_append_text(list, text);
    return list;
}

static json_object *new_rule(const struct endpoint *endpoint)
{
    json_object *rule = json_new_object();

    json_set_text(rule, "host", endpoint->host);
    if (endpoint->port)
        json_set_int(rule, "port", endpoint->port);
    return rule;
}

static int leave_out(struct suggesting *s, json_object *need, const char *why)
{
    SCOPED_FREE char *request = wording_of_egress(need);

    tally_add(&s->needs->warnings, "not granted, since %s: %s", why, request);
    return 0;
}

static int add_used(struct suggesting *s, json_object *need, struct error *err)
{
    const char *target = record_text(need, "target");
    const char *path = json_get_text(need, "path");
    const char *secret = json_get_text(need, "secret");
    const bool has_policy = json_get_flag(need, "has_policy");
    struct endpoint endpoint;

    /* This parser, unlike that of patterns, refuses a '*'. */
    if (!endpoint_parse(target, strlen(target), 0, &endpoint) || !endpoint.port ||
        (path && !is_exact_request(record_text(need, "method"), path)))
        return leave_out(s, need, "a rule cannot name it exactly");
    json_object *granted = has_policy ? find_granted(s, need, &endpoint) : NULL;
    if (has_policy && !granted)
        return leave_out(s, need, "the policy no longer has its host");
    /* The broker read such a connection, so its requests have their own records. It never becomes
     * an open rule, which would be wider than the one that it had. */
    if (!path && (granted ? rule_inspects(granted) : record_is(need, "rule", "--secret")))
        return json_get_flag(need, "moved")
                   ? leave_out(s, need, "the policy no longer lets its traffic pass unread")
                   : 0;

    json_object *rule = new_rule(&endpoint);
    json_append(list_of(s->rules, record_text(need, "tool")), rule);
    if (path || !(json_get_flag(need, "moved") || json_get_flag(need, "unended")))
        json_set(rule, "methods", list_with(json_get_text(need, "method")));
    if (path)
        json_set(rule, "paths", list_with(path));
    if (secret && add_secret(s, rule, need, secret, err) < 0)
        return -1;
    copy_member(rule, granted, "address");
    copy_member(rule, granted, "ca_file");
    copy_member(rule, granted, "guest_port");
    if (!has_policy)
        set_pinned_address(s->needs, rule, &endpoint);
    return 0;
}

static int add_wanted(struct suggesting *s, json_object *need, struct error *err)
{
    struct requested_host host;

    if (!parse_wanted(need, &host))
        return 0;
    json_object *rule = new_rule(&host.endpoint);
    json_append(list_of(s->rules, record_text(need, "tool")), rule);
    json_set(rule, "methods", json_new_array());
    if (*host.address)
        json_set_text(rule, "address", host.address);
    return *host.secret ? add_secret(s, rule, need, host.secret, err) : 0;
}

static bool is_unset_or_same(json_object *rule, json_object *other, const char *key)
{
    return !json_get_text(rule, key) || record_is(other, key, record_text(rule, key));
}

/* Whether `other` does all that `rule` is there for. */
static bool is_served_by(json_object *rule, json_object *other)
{
    const uint16_t port = (uint16_t)spec_number(rule, "port");
    const uint16_t others = (uint16_t)spec_number(other, "port");

    return (port == others || port_covers(port, others)) &&
           record_is(other, "host", record_text(rule, "host")) &&
           is_unset_or_same(rule, other, "secret") && is_unset_or_same(rule, other, "address") &&
           (kind_of(other) == RULE_OPEN ||
            (kind_of(rule) == RULE_CLOSED && kind_of(other) == RULE_OF_REQUESTS));
}

static bool is_redundant(json_object *rule, json_object *by_host)
{
    json_object *others = record_list(by_host, record_text(rule, "host"));

    for (size_t i = 0; kind_of(rule) != RULE_OPEN && i < json_length(others); i++) {
        if (is_served_by(rule, record_item(others, i)))
            return true;
    }
    return false;
}

/* Joins the rules that differ only in their paths. Returns them by host. */
static json_object *join_paths(json_object *rules)
{
    SCOPED_JSON json_object *joined = json_new_object();
    SCOPED_JSON json_object *seen = json_new_object();
    json_object *by_host = json_new_object();

    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *given = record_item(rules, i);
        const char *path = json_text(record_item(record_list(given, "paths"), 0));

        if (json_get_flag(seen, json_format(given, false, NULL)))
            continue;
        json_set_flag(seen, json_format(given, false, NULL), true);
        SCOPED_JSON json_object *rule = json_copy(given);
        if (path)
            json_set(rule, "paths", json_new_array());
        const char *key = json_format(rule, false, NULL);
        if (!spec_part(joined, key)) {
            json_set(joined, key, json_object_get(rule));
            json_append(list_of(by_host, record_text(rule, "host")), json_object_get(rule));
        }
        if (path)
            json_append_text(record_list(spec_part(joined, key), "paths"), path);
    }
    return by_host;
}

static json_object *finish_list(json_object *rules)
{
    SCOPED_JSON json_object *by_host = join_paths(rules);
    json_object *list = json_new_array();

    for (enum rule_kind kind = 0; kind < RULE_KIND_COUNT; kind++) {
        json_object_object_foreach (by_host, host, own) {
            (void)host;
            for (size_t i = 0; i < json_length(own); i++) {
                json_object *rule = record_item(own, i);
                if (kind_of(rule) == kind && !is_redundant(rule, by_host))
                    json_append(list, json_object_get(rule));
            }
        }
    }
    return list;
}

/* A tool's rules must lie within the policy's, so this returns rules for that list. They have no
 * secret, which stays the tool's alone. */
static json_object *add_tools_rules(struct suggesting *s, json_object *tools)
{
    SCOPED_JSON json_object *wide = json_new_array();

    if (!tools)
        return TAKE(wide);
    json_object_object_foreach (tools, name, tool) {
        json_object *own = record_list(s->rules, name);

        json_set(tool, "egress", finish_list(own));
        for (size_t i = 0; i < json_length(own); i++) {
            json_object *rule = json_copy(record_item(own, i));
            json_object_object_del(rule, "secret");
            json_set_flag(rule, "tools_only", true);
            json_append(wide, rule);
        }
    }
    return finish_list(wide);
}

static void warn_of_open_rules(struct needs *needs, json_object *rules)
{
    for (size_t i = 0; i < json_length(rules); i++) {
        json_object *rule = record_item(rules, i);
        if (kind_of(rule) == RULE_OPEN)
            tally_add(&needs->warnings,
                      "traffic to %s:%d passed unread, so its rule has no methods or paths. If it "
                      "is HTTPS, run the task under \"methods\": [\"*\"] to learn them",
                      record_text(rule, "host"), (int)spec_number(rule, "port"));
    }
}

int suggest_egress(json_object *document, struct needs *needs, const struct policy *base,
                   struct error *err)
{
    SCOPED_JSON json_object *granted = json_new_object();
    SCOPED_JSON json_object *rules = json_new_object();
    SCOPED_JSON json_object *secrets = json_new_object();
    struct suggesting s = {needs, base, granted, rules, secrets};

    json_object_object_foreach (needs->egress, key, need) {
        (void)key;
        if ((json_get_text(need, "target") ? add_used : add_wanted)(&s, need, err) < 0)
            return -1;
    }
    if (json_object_object_length(rules) == 0)
        return 0;
    /* The tools' rules come first, or a tool would inherit the secret of a command's rule. */
    json_object *list = add_tools_rules(&s, spec_part(document, "tools"));
    SCOPED_JSON json_object *of_commands = finish_list(record_list(rules, ""));
    for (size_t i = 0; i < json_length(of_commands); i++)
        json_append(list, json_object_get(record_item(of_commands, i)));
    json_set(document, "egress", list);
    warn_of_open_rules(needs, list);
    if (json_object_object_length(secrets) > 0)
        json_set(document, "secrets", TAKE(secrets));
    return 0;
}
