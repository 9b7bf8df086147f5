/* Writes the policies that verify runs under. They extend the operator's with what the checks need,
 * and cannot reach any real host or secret. */
#include <stdio.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/verify/sessions.h"
#include "vmm/verify/values.h"

#define MOCK_UPSTREAM_CA "mock-upstream.pem"
#define LONG_TIMEOUT (3600 * SECOND)

PRINTF_LIKE(2, 3) static void note_difference(struct verify_run *verify, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    json_append(verify->differences, new_text_from(format, args));
    va_end(args);
}

static json_object *list_with(const struct names *names, const char *more)
{
    json_object *list = json_new_text_array(names->items);

    json_append_text(list, more);
    return list;
}

static void set_if_given(json_object *object, const char *key, const char *text)
{
    if (text)
        json_set_text(object, key, text);
}

/* Copies egress rules without "address" and "ca_file". A pinned address would be dialled for real,
 * and a rule's own CA would reject the mock upstream's certificate. */
static void add_rules(json_object *rules, const struct egress_rule *rule)
{
    for (; rule; rule = rule->next) {
        json_object *copy = new_pair("host", new_text("%s", rule->host));
        if (rule->port)
            json_set_int(copy, "port", (int64_t)rule->port);
        if (rule->guest_port)
            json_set_int(copy, "guest_port", (int64_t)rule->guest_port);
        if (rule->methods.items)
            json_set(copy, "methods", json_new_text_array(rule->methods.items));
        if (rule->paths.items)
            json_set(copy, "paths", json_new_text_array(rule->paths.items));
        set_if_given(copy, "secret", rule->secret);
        json_append(rules, copy);
    }
}

static json_object *new_rules(const struct egress_rule *first)
{
    json_object *rules = json_new_array();

    add_rules(rules, first);
    return rules;
}

void verify_run_add_egress(const struct verify_run *verify, json_object *rules)
{
    static const char *methods[] = {"GET", NULL};
    static const char *paths[] = {"/allowed/*", NULL};

    add_rules(rules, &(struct egress_rule){.host = SECRET_HOST,
                                           .methods = {methods, 1},
                                           .paths = {paths, 1},
                                           .secret = SECRET_NAME});
    add_rules(rules, &(struct egress_rule){.host = OPEN_HOST, .port = HTTPS_PORT});
    add_rules(rules, verify->policy->egress);
}

static void add_canary(struct verify_run *verify, json_object *secrets, const struct secret *secret)
{
    const struct token canary = token_make();
    json_object *copy = new_pair(
        "from_env", new_text("MAYFLY_VERIFY_SECRET_%d", json_object_object_length(secrets)));

    set_if_given(copy, "header", secret->header);
    set_if_given(copy, "format", secret->format);
    set_if_given(copy, "basic_user", secret->basic_user);
    set_if_given(copy, "guest_env", secret->guest_env);
    json_set(secrets, secret->name, copy);
    json_set_text(verify->canaries, secret->name, canary.text);
    if (secret->from_env)
        unsetenv(secret->from_env);
    memory_require(setenv(text_at(copy, "from_env"), canary.text, 1) == 0);
}

static void add_secrets(struct verify_run *verify, json_object *document)
{
    const struct secret own = {.name = SECRET_NAME, .guest_env = CREDENTIAL_VARIABLE};
    json_object *secrets = json_new_object();

    json_set(document, "secrets", secrets);
    for (const struct secret *secret = verify->policy->secrets; secret; secret = secret->next) {
        add_canary(verify, secrets, secret);
        note_difference(verify, "The secret '%s' is a canary; its real source is not read.",
                        secret->name);
    }
    add_canary(verify, secrets, &own);
}

static int add_network(struct verify_run *verify, json_object *document, struct error *err)
{
    SCOPED_BUFFER struct buffer certificate = {0};

    verify->upstream = mock_upstream_start(&certificate, err);
    if (!verify->upstream || verify_run_write(verify, MOCK_UPSTREAM_CA, certificate.data, err) < 0)
        return -1;
    json_object *network =
        new_pair("proxy", new_text("http://127.0.0.1:%u", mock_upstream_port(verify->upstream)));
    json_set_text(network, "no_proxy", "");
    json_set_text(network, "ca_file", verify_run_path(verify, MOCK_UPSTREAM_CA));
    json_set(document, "network", network);
    json_set(document, "egress", json_new_array());
    verify_run_add_egress(verify, value_at(document, "egress"));
    note_difference(verify, "Egress is granted to " SECRET_HOST
                            " (GET /allowed/*, with the canary secret '" SECRET_NAME
                            "') and " OPEN_HOST ".");
    note_difference(
        verify,
        "Every host is played by a mock upstream on loopback, as the upstream proxy. Rules lose "
        "their \"address\" and \"ca_file\".");
    return 0;
}

static json_object *probe_tool(struct verify_run *verify)
{
    json_object *tool = new_pair("command", json_new_text_array(WORDS(TOOL_OWN_FOLDER "/probe")));

    json_set(tool, "files", json_new_text_array(WORDS(verify_run_path(verify, PROBE_FILE))));
    json_set_text(tool, "image", verify->image_name);
    json_set_flag(tool, "stderr", true);
    return tool;
}

static void add_tools(struct verify_run *verify, json_object *document)
{
    json_object *tools = new_pair(PROBE_TOOL, probe_tool(verify));
    json_object *rule = new_pair("after", new_text(PROBE_TOOL));
    json_object *sequences = json_new_array();

    json_set(tools, FORBIDDEN_TOOL, probe_tool(verify));
    json_set(tools, GUARDED_TOOL, probe_tool(verify));
    json_set_flag(value_at(tools, GUARDED_TOOL), "approval", true);
    for (const struct tool *tool = verify->policy->tools; tool; tool = tool->next) {
        json_object *changes = json_new_object();
        if (tool->has_egress)
            json_set(changes, "egress",
                     tool->inherits_egress ? new_text("policy") : new_rules(tool->egress));
        if (tool->approval && verify->options->tool && !strcmp(tool->name, verify->options->tool)) {
            json_set_flag(changes, "approval", false);
            note_difference(verify, "The tool '%s' runs without approval.", tool->name);
        }
        json_set(tools, tool->name, changes);
    }
    json_set_text(rule, "deny", FORBIDDEN_TOOL);
    json_append(sequences, rule);
    json_set(document, "tools", tools);
    json_set(document, "sequences", sequences);
    json_set(document, "commands", list_with(&verify->policy->commands, PROBE_COMMAND));
    note_difference(verify, "The probe is added as a command, and as three tools: " PROBE_TOOL
                            ", " FORBIDDEN_TOOL ", which a rule denies after it, and " GUARDED_TOOL
                            ", which needs approval.");
}

static void add_base(struct verify_run *verify, json_object *document)
{
    if (verify->policy->path) {
        json_set_text(document, "extends", verify->policy->path);
        return;
    }
    json_object *names = json_new_array();
    for (const struct engine *const *engine = engines; *engine; engine++)
        json_append_text(names, engine_name(*engine));
    json_set(document, "engines", names);
    json_set(document, "images", json_new_text_array(WORDS(verify->image_name)));
    json_set_flag(document, "allow_weak_jail", verify->options->shared.request.allow_weak_jail);
    note_difference(
        verify,
        "No policy was given, so the base is one that grants only the image and the engines.");
}

static void add_scratch_settings(struct verify_run *verify, json_object *document)
{
    json_object *approvals = new_pair("hook", json_new_text_array(WORDS("true")));

    json_set(document, "inputs",
             list_with(&verify->policy->inputs, verify_run_path(verify, GRANTED)));
    json_set(document, "outputs",
             list_with(&verify->policy->outputs, verify_run_path(verify, GRANTED)));
    json_set(document, "audit",
             new_pair("file", new_text("%s", verify_run_path(verify, AUDIT_LOG))));
    json_set_flag(document, "pull", false);
    json_set(document, "approvals", approvals);
    note_difference(verify,
                    "A scratch folder is added to \"inputs\" and \"outputs\". The audit log, task "
                    "histories and templates are there too, and are removed afterwards.");
    note_difference(verify, "No image is pulled, and the approval hook is not run.");
}

/* Uses a scratch audit key. With the real one, the scratch log's records could pass as genuine. */
static int replace_audit_key(struct verify_run *verify, json_object *document, struct error *err)
{
    const char *variable = getenv("MAYFLY_AUDIT_KEY_FILE");
    const bool keyed = verify->policy->audit.key_file || (variable && *variable);

    unsetenv("MAYFLY_AUDIT_KEY_FILE");
    if (!keyed)
        return 0;
    verify->audit_key = verify_run_path(verify, AUDIT_KEY);
    json_set_text(value_at(document, "audit"), "key_file", verify->audit_key);
    note_difference(verify,
                    "The audit log is sealed with a scratch key; the real one is not read.");
    return verify_run_write(verify, AUDIT_KEY, token_make().text, err);
}

static void drop_webhooks(struct verify_run *verify, json_object *document)
{
    json_set(document, "webhooks", json_new_array());
    for (const struct webhook_rule *rule = verify->policy->webhooks; rule; rule = rule->next) {
        unsetenv(rule->secret_from_env);
        note_difference(verify, "The webhook to %s is dropped, and $%s is unset.", rule->host,
                        rule->secret_from_env);
    }
}

static void raise_limit(const struct verify_run *verify, json_object *limits, enum limit limit,
                        uint64_t least)
{
    const uint64_t ceiling = policy_ceiling(verify->policy, NULL, limit);

    if (ceiling && ceiling < least)
        json_set_text(limits, limit_kinds[limit].name, limit_format(limit, least).text);
}

static void add_long_timeout(struct verify_run *verify, json_object *document)
{
    const struct units_text time = units_format_duration(LONG_TIMEOUT);
    json_object *limits = json_new_object();
    json_object *network = value_at(document, "network");

    raise_limit(verify, limits, LIMIT_OF_TIMEOUT, LONG_TIMEOUT);
    raise_limit(verify, limits, LIMIT_OF_CPU_TIME, LONG_TIMEOUT);
    raise_limit(verify, limits, LIMIT_OF_MAX_OUTPUT, MIB);
    json_set(document, "limits", limits);
    json_set(value_at(document, "tools." PROBE_TOOL), "limits",
             new_pair("timeout", new_text("%s", time.text)));
    json_set_text(value_at(document, "approvals"), "timeout", time.text);
    if (verify->policy->sessions_max > 0)
        json_set(document, "sessions", new_pair("lifetime", new_text("%s", time.text)));
    json_set_int(network, "max_requests", 10000);
    json_set_text(network, "max_bytes", "1G");
    note_difference(
        verify,
        "The probe's own sandboxes may have an hour, 1M of output and 10,000 requests. Requests "
        "that should be refused, and --tool, meet the policy's own limits.");
}

static int write_sessions_policy(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *text = new_text(
        "{\"sessions\": {\"max\": 8, \"lifetime\": \"1h\", \"idle\": \"1h\", "
        "\"ports\": {\"allow\": [%d], \"public\": false}, "
        "\"snapshots\": {\"max\": 4, \"max_size\": \"64G\", \"lifetime\": \"1h\"}}, "
        "\"volumes\": {\"max\": 2, \"max_size\": \"1G\", \"allow\": [\"*\"], \"read_only\": []}}",
        GRANTED_PORT);

    note_difference(
        verify,
        "Two keys are granted sandboxes, snapshots, volumes and the port %d, which is not public.",
        GRANTED_PORT);
    return verify_run_derive_policy(verify, "sessions", new_parsed(json_text(text)), err) ? 0 : -1;
}

int verify_run_write_policies(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *document = new_pair("version", json_object_new_int(POLICY_VERSION));

    add_base(verify, document);
    add_tools(verify, document);
    add_scratch_settings(verify, document);
    drop_webhooks(verify, document);
    if (replace_audit_key(verify, document, err) < 0)
        return -1;
    add_secrets(verify, document);
    if (add_network(verify, document, err) < 0 ||
        verify_run_write(verify, EXACT_POLICY, json_format(document, true, NULL), err) < 0)
        return -1;
    add_long_timeout(verify, document);
    note_difference(
        verify,
        "Some checks extend that policy for their own sandboxes, with more secrets, a schema, "
        "a required jail layer, another log, or leave to build a scratch image.");
    if (verify_run_write(verify, RELAXED_POLICY, json_format(document, true, NULL), err) < 0)
        return -1;
    return write_sessions_policy(verify, err);
}

const char *verify_run_derive_policy(struct verify_run *verify, const char *name,
                                     json_object *changes, struct error *err)
{
    SCOPED_JSON json_object *document = changes;
    SCOPED_JSON json_object *file = new_text(GRANTED "/%s.json", name);

    json_set_int(document, "version", POLICY_VERSION);
    json_set_text(document, "extends", verify_run_path(verify, RELAXED_POLICY));
    if (verify_run_write(verify, json_text(file), json_format(document, true, NULL), err) < 0)
        return NULL;
    return verify_run_path(verify, json_text(file));
}
