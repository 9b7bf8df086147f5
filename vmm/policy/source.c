#include "vmm/policy/source.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/jail/jail.h"

void policy_source_set_count(json_object *object, const char *key, uint64_t count)
{
    if (count)
        json_set_int(object, key, (int64_t)count);
}

void policy_source_set_size(json_object *object, const char *key, uint64_t size)
{
    if (size)
        json_set_text(object, key, units_format_size(size).text);
}

void policy_source_set_time(json_object *object, const char *key, uint64_t time)
{
    if (time)
        json_set_text(object, key, units_format_duration((int64_t)time).text);
}

void policy_source_set_part(json_object *object, const char *key, json_object *part)
{
    if (json_object_is_type(part, json_type_array) ? json_length(part) > 0
                                                   : json_object_object_length(part) > 0)
        json_set(object, key, part);
    else
        json_release(&part);
}

static void set_text(json_object *object, const char *key, const char *text)
{
    if (text)
        json_set_text(object, key, text);
}

static void set_names(json_object *object, const char *key, const struct names *names)
{
    policy_source_set_part(object, key, json_new_text_array(names->items));
}

/* A command that runs on the host, in `folder`. */
static void set_command(json_object *object, const char *key, const struct names *command,
                        const char *folder)
{
    set_names(object, key, command);
    if (command->count == 0 || **command->items == '/' || !strchr(*command->items, '/'))
        return;
    SCOPED_FREE char *program = text_format("%s/%s", folder, *command->items);
    json_object_array_put_idx(json_get(object, key, json_type_array), 0,
                              json_object_new_string(program));
}

static void set_caps(json_object *object, const struct caps *caps)
{
    policy_source_set_count(object, "max_calls", caps->calls);
    policy_source_set_count(object, "max_calls_per_minute", caps->calls_per_minute);
}

json_object *policy_source_of_tool(const struct tool *tool)
{
    json_object *source = json_new_object();
    json_object *env = json_new_object();

    for (size_t i = 0; i < tool->env.count; i++) {
        const char *equals = strchr(tool->env.items[i], '=');
        SCOPED_FREE char *name =
            text_copy_n(tool->env.items[i], (size_t)(equals - tool->env.items[i]));
        json_set_text(env, name, equals + 1);
    }
    set_text(source, "description", tool->description);
    set_names(source, "command", &tool->command);
    set_names(source, "files", &tool->files);
    set_names(source, "requires", &tool->required);
    policy_source_set_part(source, "env", env);
    set_text(source, "user", tool->user);
    set_text(source, "image", tool->image);
    if (tool->input_schema)
        json_set(source, "input_schema", json_object_get(schema_source(tool->input_schema)));
    if (tool->output_schema)
        json_set(source, "output_schema", json_object_get(schema_source(tool->output_schema)));
    if (tool->approval)
        json_set_flag(source, "approval", true);
    if (tool->returns_stderr)
        json_set_flag(source, "stderr", true);
    set_caps(source, &tool->caps);
    return source;
}

json_object *policy_source_of_secret(const struct secret *secret)
{
    json_object *source = json_new_object();

    set_text(source, "from_env", secret->from_env);
    set_text(source, "from_file", secret->from_file);
    set_command(source, "from_command", &secret->from_command, secret->folder);
    set_text(source, "from_identity", secret->from_identity);
    set_text(source, "type", secret->is_aws ? "aws" : NULL);
    policy_source_set_time(source, "ttl", secret->ttl);
    set_text(source, "header", secret->header);
    set_text(source, "format", secret->format);
    set_text(source, "basic_user", secret->basic_user);
    set_text(source, "guest_env", secret->guest_env);
    return source;
}

json_object *policy_source_of_webhook(const struct webhook_rule *rule,
                                      const struct endpoint *endpoint)
{
    json_object *source = json_new_object();

    set_text(source, "host", endpoint->host);
    policy_source_set_count(source, "port", endpoint->port);
    set_text(source, "address", rule->address);
    set_text(source, "ca_file", rule->ca_file);
    set_text(source, "secret_from_env", rule->secret_from_env);
    return source;
}

static void set_calls(json_object *rule, const char *key, const struct names *calls,
                      json_object *tools)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < calls->count; i++) {
        const char *name = calls->items[i];
        if (!strcmp(name, "*") || !strcmp(name, POLICY_RUN) ||
            json_get(tools, name, json_type_object))
            json_append_text(list, name);
    }
    policy_source_set_part(rule, key, list);
}

static json_object *source_of_sequences(const struct policy *policy, json_object *tools)
{
    json_object *list = json_new_array();

    for (const struct sequence *each = policy->sequences; each; each = each->next) {
        SCOPED_JSON json_object *rule = json_new_object();
        set_calls(rule, "after", &each->after, tools);
        set_calls(rule, "deny", &each->deny, tools);
        set_calls(rule, "approve", &each->approve, tools);
        if (json_get(rule, "after", json_type_array) && json_object_object_length(rule) > 1)
            json_append(list, TAKE(rule));
    }
    return list;
}

static json_object *source_of_network(const struct network_settings *network)
{
    json_object *source = json_new_object();

    policy_source_set_count(source, "max_requests", network->max_requests);
    policy_source_set_size(source, "max_bytes", network->max_bytes);
    policy_source_set_time(source, "idle_timeout", network->idle_timeout);
    set_text(source, "proxy", network->proxy);
    set_text(source, "no_proxy", network->no_proxy);
    set_text(source, "ca_file", network->ca_file);
    set_text(source, "issuer", network->issuer);
    return source;
}

static json_object *source_of_audit(const struct policy_audit *audit)
{
    json_object *source = json_new_object();

    set_text(source, "file", audit->file);
    set_text(source, "key_file", audit->key_file);
    set_text(source, "input", audit->full_input ? "full" : audit->hash_input ? "hash" : NULL);
    set_text(source, "output", audit->full_output ? "full" : audit->hash_output ? "hash" : NULL);
    policy_source_set_size(source, "rotate_size", audit->rotate_size);
    /* A retention in minutes alone is refused. */
    if (audit->retention % (3600 * SECOND) == 0) {
        policy_source_set_time(source, "retention", audit->retention);
    } else {
        SCOPED_FREE char *text =
            text_format("%llums", (unsigned long long)(audit->retention / MILLISECOND));
        set_text(source, "retention", text);
    }
    return source;
}

void policy_source_add_settings(json_object *document, const struct policy *policy)
{
    json_object *jail = json_new_array();
    json_object *tasks = json_new_object();
    json_object *approvals = json_new_object();

    for (unsigned bit = 0; bit < JAIL_LAYER_COUNT; bit++) {
        if (policy->jail & 1U << bit)
            json_append_text(jail, jail_layer_names[bit]);
    }
    set_caps(tasks, &policy->caps);
    policy_source_set_time(tasks, "expire", policy->task_expiry);
    if (policy->approvals.timeout != APPROVAL_TIMEOUT_DEFAULT)
        policy_source_set_time(approvals, "timeout", policy->approvals.timeout);
    set_command(approvals, "hook", &policy->approvals.hook, policy->approvals.hook_folder);

    if (json_get(document, "egress", json_type_array))
        policy_source_set_part(document, "network", source_of_network(&policy->network));
    policy_source_set_part(document, "jail", jail);
    policy_source_set_part(
        document, "sequences",
        source_of_sequences(policy, json_get(document, "tools", json_type_object)));
    policy_source_set_part(document, "tasks", tasks);
    policy_source_set_part(document, "approvals", approvals);
    policy_source_set_part(document, "audit", source_of_audit(&policy->audit));
}
