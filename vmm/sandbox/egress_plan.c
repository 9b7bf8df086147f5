#include "vmm/sandbox/egress_plan.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/random.h"
#include "vmm/egress/plan.h"

#define DEFAULT_MAX_REQUESTS 100000
#define DEFAULT_IDLE_TIMEOUT (600 * SECOND)
#define DEFAULT_ISSUER "mayfly"
#define PLACEHOLDER_PREFIX "mayfly-placeholder-"
#define PLACEHOLDER_DIGITS 32

static json_object *add_object(json_object *parent, const char *key)
{
    json_object *child = json_new_object();

    json_set(parent, key, child);
    return child;
}

json_object *egress_plan_source(const struct secret *secret)
{
    json_object *source = json_new_object();

    json_set_text(source, "from_env", secret->from_env);
    json_set_text(source, "from_file", secret->from_file);
    json_set_text(source, "from_identity", secret->from_identity);
    json_set(source, "from_command", json_new_text_array(secret->from_command.items));
    json_set_text(source, "folder", secret->folder);
    json_set_int(source, "ttl", (int64_t)secret->ttl);
    json_set_flag(source, "aws", secret->is_aws);
    return source;
}

static void describe_use(json_object *use, const struct secret *secret)
{
    json_set_text(use, "guest_env", secret->guest_env);
    json_set_text(use, "header", secret->header);
    json_set_text(use, "format", secret->format);
    json_set_text(use, "basic_user", secret->basic_user);
    json_set_flag(use, "aws", secret->is_aws);
}

static void add_placeholder(json_object *use)
{
    char placeholder[sizeof(PLACEHOLDER_PREFIX) + PLACEHOLDER_DIGITS] = PLACEHOLDER_PREFIX;

    random_hex(placeholder + strlen(placeholder), PLACEHOLDER_DIGITS);
    json_set_text(use, "placeholder", placeholder);
}

/* Adds only the secrets that this sandbox's rules name. */
static void add_secrets(json_object *plan, const struct policy *policy)
{
    json_object *uses = add_object(plan, "secrets");
    json_object *sources = add_object(json_get(plan, "private", json_type_object), "sources");
    json_object *lazy = add_object(json_get(plan, "private", json_type_object), "lazy");
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        const char *name = json_get_text(rule, "secret");
        if (!name || json_get(uses, name, json_type_object))
            continue;
        const struct secret secret = policy_secret(policy, name);
        json_set(sources, name, egress_plan_source(&secret));
        json_set_flag(lazy, name, !plan_uses_secret(plan, name));
        json_object *use = add_object(uses, name);
        add_placeholder(use);
        describe_use(use, &secret);
    }
}

static void add_network(json_object *plan, const struct policy *policy)
{
    const struct network_settings given = policy ? policy->network : (struct network_settings){0};
    json_object *settings = add_object(plan, "private");

    json_set_int(plan, "max_requests",
                 given.max_requests ? (int64_t)given.max_requests : DEFAULT_MAX_REQUESTS);
    json_set_int(plan, "max_bytes", (int64_t)given.max_bytes);
    json_set_int(plan, "idle_timeout",
                 given.idle_timeout ? (int64_t)given.idle_timeout : DEFAULT_IDLE_TIMEOUT);
    json_set_text(settings, "proxy", given.proxy);
    json_set_text(settings, "no_proxy", given.no_proxy);
    json_set_text(settings, "ca_file", given.ca_file);
    json_set_text(settings, "issuer", given.issuer ? given.issuer : DEFAULT_ISSUER);
}

static void add_context(json_object *plan, const struct sandbox *sandbox)
{
    json_object *context = json_copy(sandbox->audit.context);

    json_set_text(context, "image", sandbox->request.image);
    json_set_text(context, "image_digest", sandbox->image.digest);
    json_set(json_get(plan, "private", json_type_object), "context", context);
}

static struct sha256_digest digest_of(json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    return sha256_of(text, size);
}

json_object *egress_plan_digests(const struct policy *policy, json_object *rules)
{
    SCOPED_JSON json_object *network = json_new_object();
    SCOPED_JSON json_object *secrets = json_new_object();

    if (json_length(rules) == 0)
        return NULL;
    add_network(network, policy);
    for (size_t i = 0; i < json_length(rules); i++) {
        const char *name = json_get_text(json_object_array_get_idx(rules, i), "secret");
        if (!name)
            continue;
        const struct secret secret = policy_secret(policy, name);
        SCOPED_JSON json_object *about = egress_plan_source(&secret);
        describe_use(about, &secret);
        json_set_text(secrets, name, digest_of(about).hex);
    }
    json_object *digests = json_new_object();
    json_set_text(digests, "network", digest_of(network).hex);
    json_set(digests, "secrets", TAKE(secrets));
    return digests;
}

/* Makes the plan's rules its first grant, and gives it the rules that bound later ones. */
static void add_grant(json_object *plan, const struct sandbox *sandbox, const char **refused)
{
    const char *const *changed = sandbox->request.requested_egress.changed;
    json_object *bounds = json_get(sandbox->spec, "egress", json_type_array);
    json_object *hosts = changed ? egress_hosts_within(bounds, changed, refused) : json_new_array();
    json_object *rule;

    for (size_t i = 0; !changed && (rule = plan_rule(plan, i)); i++) {
        json_object *entry = json_new_object();
        json_set_text(entry, "host", json_get_text(rule, "host"));
        json_set_int(entry, "port", plan_number(rule, "port"));
        json_append(hosts, entry);
    }
    json_set(plan, "hosts", hosts);
    json_set(plan, "rules", json_copy(bounds));
}

int egress_plan_make(struct sandbox *sandbox, json_object **plan, struct error *err)
{
    const struct policy *policy = sandbox->request.policy;
    SCOPED_JSON json_object *made = json_new_object();
    const char *refused;

    json_set(made, "rules",
             egress_rules_for(policy, sandbox->tool, &sandbox->request.requested_egress, &refused));
    if (!refused && sandbox->request.session.wanted)
        add_grant(made, sandbox, &refused);
    if (refused)
        return fail(err, ERROR_DENIED, "denied: a host that was asked for is not granted");
    if (!plan_rule(made, 0) && !sandbox->request.build.reports_denials)
        return 0;
    add_network(made, policy);
    add_context(made, sandbox);
    add_secrets(made, policy);
    sandbox->secret_uses = json_object_get(json_get(made, "secrets", json_type_object));
    *plan = TAKE(made);
    return 0;
}
