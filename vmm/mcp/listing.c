#include "vmm/mcp/listing.h"

#include <stdio.h>
#include <string.h>

#include "vmm/egress/plan.h"
#include "vmm/mcp/parameters.h"
#include "vmm/mcp/tool_schema.h"

#define HOSTS_SHOWN_MAX 50

static const char *const purposes[MCP_KIND_COUNT] = {
    [MCP_RUN_CODE] = "Runs code in a new Linux virtual machine, and returns its output and exit "
                     "status. Nothing is kept from one call to the next.",
    [MCP_RUN_COMMAND] = "Runs a command in a new Linux virtual machine, and returns its output and "
                        "exit status. Nothing is kept from one call to the next.",
    [MCP_SHELL] = "Runs a shell command in your sandbox, and returns its output and exit status. "
                  "The sandbox is a Linux virtual machine that starts at its first use. Its files "
                  "and background processes last between calls, but each command gets a new "
                  "shell, so cd and export do not. Start a server as: COMMAND >log 2>&1 &",
    [MCP_READ_FILE] = "Reads a file in your sandbox. Text is returned as it is, a page at a time. "
                      "A PNG, JPEG, GIF or WebP file is returned as a picture that you can see.",
    [MCP_WRITE_FILE] = "Creates or replaces a file in your sandbox, and makes its folders.",
    [MCP_EDIT_FILE] = "Replaces an exact piece of text in a file in your sandbox.",
    [MCP_LIST_FILES] = "Lists a folder in your sandbox, with the files' sizes.",
    [MCP_END_SANDBOX] = "Destroys your sandbox, with all its files and processes. Use it when the "
                        "work is done, or to start afresh.",
};

/* Paths are not shown, since a webhook's path is often its secret. */
static void describe_rule(json_object *rule, struct buffer *text)
{
    json_object *conditions = json_get(rule, "methods", json_type_array);
    /* A tool's own list comes last, and lies within the policy's. */
    json_object *methods =
        conditions ? json_object_array_get_idx(conditions, json_length(conditions) - 1) : NULL;
    struct endpoint endpoint = {.port = (uint16_t)plan_number(rule, "port")};

    snprintf(endpoint.host, sizeof(endpoint.host), "%s", json_get_text(rule, "host"));
    buffer_printf(text, "%s", endpoint_format(&endpoint, 0).text);
    if (plan_number(rule, "guest_port"))
        buffer_printf(text, " (at localhost:%d)", (int)plan_number(rule, "guest_port"));
    for (size_t i = 0; i < json_length(methods); i++)
        buffer_printf(text, "%s%s%s", i ? " " : " (",
                      json_text(json_object_array_get_idx(methods, i)),
                      i + 1 < json_length(methods) ? "" : ")");
    if (json_get(rule, "paths", json_type_array))
        buffer_printf(text, " (some paths)");
}

static void describe_network(const struct sandbox_request *common, const struct tool *tool,
                             struct buffer *text)
{
    const struct requested_egress requested = mcp_catalog_egress(common, tool);
    const char *refused;
    SCOPED_JSON json_object *rules = egress_rules_for(common->policy, tool, &requested, &refused);
    SCOPED_JSON json_object *seen = json_new_object();
    int count = 0;

    for (size_t i = 0; i < json_length(rules); i++) {
        SCOPED_BUFFER struct buffer host = {0};

        describe_rule(json_object_array_get_idx(rules, i), &host);
        if (json_get_flag(seen, host.data))
            continue;
        json_set_flag(seen, host.data, true);
        if (count < HOSTS_SHOWN_MAX)
            buffer_printf(text, "%s%s",
                          count ? ", " : "It can reach only these hosts: ", host.data);
        count++;
    }
    if (count > HOSTS_SHOWN_MAX)
        buffer_printf(text, ", and %d more", count - HOSTS_SHOWN_MAX);
    buffer_printf(text, "%s", count ? "." : "It has no network.");
}

/* What a call gets if it does not ask. The server's own limits are not for the policy's tools. */
static struct units_text usual_limit(const struct sandbox_request *common, const struct tool *tool,
                                     enum limit limit)
{
    const uint64_t own = tool ? LIMIT_UNSET : sandbox_request_limits(common).of[limit];

    return limit_format(limit, own ?: policy_default(common->policy, tool, limit));
}

static void describe_limits(const struct sandbox_request *common, struct mcp_target target,
                            struct buffer *text)
{
    const struct policy *policy = common->policy;
    const struct tool *tool = target.tool;

    buffer_printf(text, " Limits: time %s, memory %s, disk %s, CPUs %s",
                  usual_limit(common, tool, LIMIT_OF_TIMEOUT).text,
                  usual_limit(common, tool, LIMIT_OF_MEMORY).text,
                  usual_limit(common, tool, LIMIT_OF_DISK).text,
                  usual_limit(common, tool, LIMIT_OF_CPUS).text);
    if ((!tool && common->cpu_time) || policy_default(policy, tool, LIMIT_OF_CPU_TIME) != UNLIMITED)
        buffer_printf(text, ", CPU time %s", usual_limit(common, tool, LIMIT_OF_CPU_TIME).text);
    buffer_printf(text, ".");
    if (tool)
        return;
    if (target.kind == MCP_SHELL)
        buffer_printf(text, " The sandbox expires %s after it starts.",
                      units_format_duration((int64_t)policy->session_lifetime).text);
    buffer_printf(text, " Of output over %s you get the start and the end. The image is '%s'.",
                  units_format_size(mcp_catalog_max_output(common)).text,
                  common->image ?: IMAGE_DEFAULT);
}

static json_object *new_entry(const struct mcp_settings *settings, struct mcp_target target,
                              const char *name)
{
    const struct tool *tool = target.tool;
    SCOPED_BUFFER struct buffer text = {0};
    json_object *entry = json_new_object();

    buffer_printf(&text, "%s", !tool ? purposes[target.kind] : tool->description ?: tool->name);
    if (target.kind <= MCP_SHELL) {
        buffer_printf(&text, "\n\n%s",
                      tool && tool->approval ? "Each call waits for a person to approve it. " : "");
        describe_network(settings->common, tool, &text);
        describe_limits(settings->common, target, &text);
    }
    json_set_text(entry, "name", name);
    if (tool && strcmp(name, tool->name) != 0)
        json_set_text(entry, "title", tool->name);
    mcp_schema_describe(entry, "%s", text.data);
    json_set(entry, "inputSchema",
             target.kind == MCP_TOOL ? mcp_schema_publish(tool->input_schema, SCHEMA_OF_INPUT)
                                     : mcp_parameters_schema(settings, target));
    return entry;
}

static json_object *describe_tool(const struct mcp_settings *settings, const struct tool *tool,
                                  const char *name)
{
    json_object *entry =
        new_entry(settings, (struct mcp_target){mcp_catalog_kind(tool), tool}, name);

    if (!mcp_catalog_output_is_whole(tool)) {
        json_object *schema = mcp_schema_closed_object();
        mcp_schema_embed(schema, "output", tool->output_schema, SCHEMA_OF_OUTPUT);
        mcp_schema_require(schema, "output");
        json_set(entry, "outputSchema", schema);
    } else if (tool->output_schema) {
        json_set(entry, "outputSchema", mcp_schema_publish(tool->output_schema, SCHEMA_OF_OUTPUT));
    }
    return entry;
}

static json_object *run_result_schema(void)
{
    static const char *const members[] = {"ok", "status", "stdout", "stderr", NULL};
    json_object *schema = mcp_schema_closed_object();

    json_object_object_del(schema, "additionalProperties");
    for (const char *const *name = members; *name; name++) {
        mcp_schema_add(schema, *name, name == members ? "boolean" : "string");
        mcp_schema_require(schema, *name);
    }
    return schema;
}

static json_object *describe_own(const struct mcp_settings *settings, enum mcp_kind kind,
                                 const char *name)
{
    json_object *entry = new_entry(settings, (struct mcp_target){kind, NULL}, name);

    if (kind <= MCP_SHELL)
        json_set(entry, "outputSchema", run_result_schema());
    if (kind == MCP_READ_FILE || kind == MCP_LIST_FILES) {
        json_object *annotations = json_new_object();
        json_set_flag(annotations, "readOnlyHint", true);
        json_set(entry, "annotations", annotations);
    }
    return entry;
}

json_object *mcp_listing(const struct mcp_settings *settings)
{
    const struct policy *policy = settings->common->policy;
    SCOPED_JSON json_object *names = mcp_catalog_names(policy);
    json_object *tools = json_new_array();

    for (const struct tool *tool = policy->tools; tool; tool = tool->next)
        json_append(tools, describe_tool(settings, tool, json_get_text(names, tool->name)));
    for (enum mcp_kind kind = MCP_RUN_CODE; kind < MCP_KIND_COUNT; kind++) {
        const char *name = mcp_catalog_own_name(policy, kind);
        if (name)
            json_append(tools, describe_own(settings, kind, name));
    }
    return tools;
}
