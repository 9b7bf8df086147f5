#include "vmm/supervisor/egress.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/random.h"
#include "vmm/egress/guest_view.h"
#include "vmm/egress/plan.h"
#include "vmm/protocol/relay.h"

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

/* With no policy, a secret's name is that of an environment variable, on both host and guest. */
static struct secret find_secret(const struct policy *policy, const char *name)
{
    for (const struct secret *each = policy ? policy->secrets : NULL; each; each = each->next) {
        if (!strcmp(each->name, name))
            return *each;
    }
    return (struct secret){.name = name, .from_env = name, .guest_env = name};
}

static void describe_source(json_object *source, const struct secret *secret)
{
    json_set_text(source, "from_env", secret->from_env);
    json_set_text(source, "from_file", secret->from_file);
    json_set_text(source, "from_identity", secret->from_identity);
    json_set(source, "from_command", json_new_text_array(secret->from_command.items));
    json_set_text(source, "folder", secret->folder);
    json_set_int(source, "ttl", (int64_t)secret->ttl);
}

static void describe_use(json_object *use, const struct secret *secret)
{
    char placeholder[sizeof(PLACEHOLDER_PREFIX) + PLACEHOLDER_DIGITS] = PLACEHOLDER_PREFIX;

    random_hex(placeholder + strlen(placeholder), PLACEHOLDER_DIGITS);
    const bool is_authorization = !secret->header || !strcasecmp(secret->header, "Authorization");
    const char *default_format = is_authorization ? "Bearer {}" : "{}";
    json_set_text(use, "placeholder", placeholder);
    json_set_text(use, "guest_env", secret->guest_env);
    json_set_text(use, "header", secret->header ? secret->header : "Authorization");
    json_set_text(use, "format", secret->format ? secret->format : default_format);
    json_set_text(use, "basic_user", secret->basic_user);
    json_set_flag(use, "follows_guest", !secret->origin.file);
}

/* Adds only the secrets that this sandbox's rules name. */
static void add_secrets(json_object *plan, const struct policy *policy)
{
    json_object *uses = add_object(plan, "secrets");
    json_object *sources = add_object(json_get(plan, "private", json_type_object), "sources");
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        const char *name = json_get_text(rule, "secret");
        if (!name || json_get(uses, name, json_type_object))
            continue;
        const struct secret secret = find_secret(policy, name);
        describe_source(add_object(sources, name), &secret);
        describe_use(add_object(uses, name), &secret);
    }
}

static void add_settings(json_object *plan, const struct egress_spec *spec)
{
    const struct policy *policy = spec->request->policy;
    const struct network_settings given = policy ? policy->network : (struct network_settings){0};
    json_object *settings = add_object(plan, "private");
    json_object *context = json_copy(spec->audit->context);

    json_set_int(plan, "max_requests",
                 given.max_requests ? (int64_t)given.max_requests : DEFAULT_MAX_REQUESTS);
    json_set_int(plan, "max_bytes", (int64_t)given.max_bytes);
    json_set_int(plan, "idle_timeout",
                 given.idle_timeout ? (int64_t)given.idle_timeout : DEFAULT_IDLE_TIMEOUT);
    json_set_text(settings, "proxy", given.proxy);
    json_set_text(settings, "no_proxy", given.no_proxy);
    json_set_text(settings, "ca_file", given.ca_file);
    json_set_text(settings, "issuer", given.issuer ? given.issuer : DEFAULT_ISSUER);
    json_set_text(context, "image", spec->request->image);
    json_set_text(context, "image_digest", spec->image_digest);
    json_set(settings, "context", context);
}

static int open_connection(void *context, struct error *err)
{
    const struct egress *egress = context;

    return vm_connect(egress->vm, RELAY_VSOCK_PORT, err);
}

static int record(void *context, const char *event, json_object *details, struct error *err)
{
    struct egress *egress = context;

    if (audit_add(&egress->log, event, egress->context, details, err) < 0)
        return -1;
    return audit_flush(&egress->log, err);
}

static int start_relay(struct egress *egress, struct guest *guest, struct error *err)
{
    SCOPED_JSON json_object *request = guest_view_ports(egress->broker->plan);
    struct frame answer;

    json_set_text(request, "bundle", egress->broker->bundle.data);
    if (guest_dial(guest, &egress->relay, FRAME_EGRESS, request, err) < 0 ||
        link_receive(&egress->relay, &answer, err) < 0)
        return -1;
    return answer.type == FRAME_DONE ? 0 : fail_frame(&answer, err);
}

static int connect_guest(struct egress *egress, const struct egress_spec *spec, struct guest *guest,
                         struct error *err)
{
    const struct broker_hooks hooks = {open_connection, record, egress};

    egress->vm = guest->vm;
    egress->relay = LINK_OVER(-1, 0);
    egress->log = AUDIT_NONE;
    egress->context = json_copy(spec->audit->context);
    egress->variables = guest_view_variables(egress->broker->plan);
    egress->env = json_text_list(egress->variables, 0);
    if (!egress->env)
        return fail_memory(err);
    if (audit_open(&egress->log, &spec->audit->log.settings, err) < 0 ||
        start_relay(egress, guest, err) < 0)
        return -1;
    return broker_serve(egress->broker, &hooks, egress->relay.fd, spec->lifetime, err);
}

int egress_start(struct egress *egress, const struct egress_spec *spec, struct guest *guest,
                 struct error *err)
{
    const struct sandbox_request *request = spec->request;
    const struct policy *policy = request->policy;
    const struct tool *tool = policy && request->tool ? policy_tool(policy, request->tool) : NULL;
    SCOPED_JSON json_object *plan = json_new_object();
    const char *refused;

    json_set(plan, "rules", egress_rules_for(policy, tool, &request->requested_egress, &refused));
    if (refused)
        return fail(err, ERROR_DENIED, "denied: a host that was asked for is not granted");
    if (!plan_rule(plan, 0))
        return 0;
    add_settings(plan, spec);
    add_secrets(plan, policy);
    egress->broker = broker_start(TAKE(plan), request->cancel, err);
    return egress->broker ? connect_guest(egress, spec, guest, err) : -1;
}

int egress_stop(struct egress *egress, json_object **denials, struct error *err)
{
    struct broker *broker = egress->broker;

    if (!broker)
        return 0;
    broker_stop(broker);
    SCOPED_JSON json_object *found = TAKE(broker->denials);
    for (size_t i = 0; found && i < json_object_array_length(found); i++) {
        *denials = *denials ? *denials : json_new_array();
        json_append(*denials, json_object_get(json_object_array_get_idx(found, i)));
    }
    if (!broker->failure.code)
        return 0;
    *err = broker->failure;
    return fail_within(err, "the task's egress ended early");
}

void egress_free(struct egress *egress)
{
    if (!egress->broker)
        return;
    broker_free(&egress->broker);
    link_close(&egress->relay);
    audit_close(&egress->log);
    json_release(&egress->context);
    json_release(&egress->variables);
    free(egress->env);
    *egress = (struct egress){0};
}
