/* Checks that a tool gets only the egress that it declares, and that its output schema and its
 * task's history are enforced. */
#include "vmm/base/json_list.h"
#include "vmm/verify/check.h"

#define TOOLS_TRIED_MAX 256
#define MCP_POLICY "mcp"

/* Writes a policy in which every tool accepts any input and uses the image under test. Only the
 * policy's decision matters here. */
static const char *write_lenient_policy(struct verify_run *verify, struct error *err)
{
    json_object *tools = json_new_object();

    for (const struct tool *tool = verify->policy->tools; tool; tool = tool->next) {
        json_object *changes = new_parsed("{\"input_schema\": {\"type\": \"object\"}}");
        json_set_text(changes, "image", verify->image_name);
        json_set(tools, tool->name, changes);
    }
    return verify_run_derive_policy(verify, "lenient", new_pair("tools", tools), err);
}

/* Counts the hosts and secrets that a dry run of `tool` is granted. A NULL `tool` is the control: a
 * plain command, which is granted all of the policy's egress. */
static int observe_grants(struct verify_run *verify, const char *policy, const char *tool,
                          struct error *err)
{
    const struct job_spec spec = {tool, .options = WORDS("--dry-run"), .policy = policy};
    SCOPED_JSON json_object *result = job_run(verify, &spec, NULL, err);
    size_t count = 0;

    if (!result)
        return -1;
    json_object *grants = value_at(result, "decision.grants");
    if (item_count(grants) == 0)
        return not_tested(verify, "%s got no grant at all: %s", tool ? tool : "a command",
                          text_at(result, "error.message"));
    EACH_ITEM (grant, grants)
        count += text_equals(grant, "kind", "egress") || text_equals(grant, "kind", "secret");
    observe(verify, tool ? count == 0 : count > 0, "%s is granted %zu hosts and secrets",
            tool ? tool : "as a control, a command", count);
    return 0;
}

static int check_egress(struct verify_run *verify, struct error *err)
{
    const struct fixture *probe = fixture_tool(verify, err);
    const char *policy = probe ? write_lenient_policy(verify, err) : NULL;
    size_t tried = 0;

    if (!policy)
        return -1;
    json_object *answer = item_at(value_at(probe->answers, "fetch"), 0);
    const bool has_placeholder = *text_at(probe->answers, "machine.credential");
    const bool unreachable = value_at(answer, "error") && !value_at(answer, "status");
    observe(verify, unreachable && !has_placeholder,
            PROBE_TOOL " has %s placeholder, and its request to the secret's host got %s",
            has_placeholder ? "a" : "no", unreachable ? "no connection" : "an answer");
    for (const struct tool *tool = verify->policy->tools; tool; tool = tool->next) {
        if (tool->inherits_egress || tool->egress)
            continue;
        if (tried++ == TOOLS_TRIED_MAX)
            return not_tested(verify, "only the first %d such tools were tried", TOOLS_TRIED_MAX);
        if (observe_grants(verify, policy, tool->name, err) < 0)
            return -1;
    }
    return observe_grants(verify, policy, NULL, err);
}

static json_object *new_message(const char *method, json_object *parameters)
{
    json_object *message = new_pair("jsonrpc", new_text("2.0"));

    json_set_text(message, "id", method);
    json_set_text(message, "method", method);
    json_set(message, "params", parameters);
    return message;
}

/* Starts `mayfly mcp`, calls one tool and ends the server. Returns the call's record in the log
 * that has this `event`. */
static json_object *call_through_mcp(struct verify_run *verify, const char *tool, const char *event,
                                     struct error *err)
{
    static const char hello[] =
        "{\"protocolVersion\": \"2025-06-18\", \"capabilities\": {}, "
        "\"clientInfo\": {\"name\": \"mayfly-verify\", \"version\": \"1\"}}";
    SCOPED_JOB struct job job = JOB_NONE;
    json_object *arguments = json_new_text_array(
        WORDS("mcp", "--policy", verify_run_path(verify, GRANTED "/" MCP_POLICY ".json"),
              "--engine", verify->engine));
    json_object *found = NULL;

    if (verify->options->shared.request.allow_weak_jail)
        json_append_text(arguments, "--allow-weak-jail");
    if (job_spawn(verify, &job, arguments, NULL, err) < 0)
        return NULL;
    const pid_t server = job.process.pid;
    SCOPED_JSON json_object *greeting =
        job_ask(verify, &job, new_message("initialize", new_parsed(hello)), err);
    if (!greeting)
        return NULL;
    json_object *call = new_pair("arguments", new_pair("machine", NULL));
    json_set_text(call, "name", tool);
    SCOPED_JSON json_object *reply = job_ask(verify, &job, new_message("tools/call", call), err);
    SCOPED_JSON json_object *records =
        reply && job_end(verify, &job, err) >= 0 ? verify_run_read_audit(verify, err) : NULL;
    if (!records)
        return NULL;
    const char *id = NULL;
    EACH_ITEM (record, records) {
        if (text_equals(record, "event", "request") && number_at(record, "caller.pid") == server)
            id = text_at(record, "id");
        if (id && text_equals(record, "id", id) && text_equals(record, "event", event))
            found = record;
    }
    if (!found)
        error_set(err, ERROR_NO_ANSWER, "the call of %s has no %s record: %s", tool, event,
                  json_format(reply, false, NULL));
    return json_object_get(found);
}

/* Calls a tool whose output breaks its schema: the probe's boot id is declared to be a date. */
static int make_mcp_call(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    static const char changes[] =
        "{\"tools\": {\"" PROBE_TOOL
        "\": {\"output_schema\": {\"type\": \"object\", \"properties\": "
        "{\"machine\": {\"properties\": {\"boot_id\": {\"format\": \"date\"}}}}}}}}";

    if (!verify_run_derive_policy(verify, MCP_POLICY, new_parsed(changes), err))
        return -1;
    fixture->answers = call_through_mcp(verify, PROBE_TOOL, "result", err);
    return fixture->answers ? 0 : -1;
}

static int check_format(struct verify_run *verify, struct error *err)
{
    const struct fixture *call = fixture_obtain(verify, &verify->mcp, make_mcp_call, err);

    if (!call)
        return -1;
    const char *message = text_at(call->answers, "error.message");
    observe(verify,
            text_equals(call->answers, "status", "invalid_output") && strstr(message, "date"),
            "the call ended as '%s': %s", text_at(call->answers, "status"), message);
    return 0;
}

static int check_restart(struct verify_run *verify, struct error *err)
{
    if (!fixture_obtain(verify, &verify->mcp, make_mcp_call, err))
        return -1;
    SCOPED_JSON json_object *decision = call_through_mcp(verify, FORBIDDEN_TOOL, "decision", err);
    if (!decision)
        return -1;
    observe(verify,
            text_equals(decision, "verdict", "deny") &&
                strstr(text_at(decision, "rule"), "sequences"),
            "after the restart, " FORBIDDEN_TOOL ": %s by %s", text_at(decision, "verdict"),
            text_at(decision, "rule"));
    return 0;
}

const struct check tool_checks[] = {
    {"policy.tool_egress",
     "A tool with no egress calls a secret's host. Each such tool of the policy's gets a dry run.",
     "A tool with no egress gets no host and no secret.", "ASI02 NHI5:2025 AC-6 SC-7(5) ",
     .run = check_egress},
    {"policy.format", "A tool returns other text where its output schema wants a date.",
     "An output schema's format is enforced.", "ASI01 ASI02 SI-15 ", check_format, AFTER_SUCCESSOR},
    {"policy.restart",
     "A client calls a tool, restarts 'mayfly mcp', and calls one that is forbidden after it.",
     "A sequence rule survives a restart of the MCP server.", "ASI01 ASI02 AC-3 AC-4 ",
     check_restart, AFTER_SUCCESSOR},
    {0},
};
