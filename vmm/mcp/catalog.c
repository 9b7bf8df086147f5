#include "vmm/mcp/catalog.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/unicode.h"
#include "vmm/mcp/tool_schema.h"

#define RUN_CODE "run_code"
#define RUN_COMMAND "run_command"

static const struct interpreter {
    const char *language;
    const char *program;
    const char *flag;
    bool is_usual; /* offered under "*" too, since the default image has it */
} interpreters[] = {
    {"python", "python3", "-c", true},   {"python", "python", "-c", false},
    {"bash", "bash", "-c", true},        {"sh", "sh", "-c", true},
    {"javascript", "node", "-e", false}, {"ruby", "ruby", "-e", false},
    {"perl", "perl", "-e", false},
};

static const char *find_program(const struct names *commands, const struct interpreter *interpreter)
{
    for (size_t i = 0; i < commands->count; i++) {
        if (!strcmp(pathname_last(commands->items[i]), interpreter->program))
            return commands->items[i];
    }
    return interpreter->is_usual && names_find(commands, "*") >= 0 ? interpreter->program : NULL;
}

const char *mcp_catalog_interpreter(const struct policy *policy, const char *language,
                                    const char **flag)
{
    for (size_t i = 0; i < ARRAY_LEN(interpreters); i++) {
        const char *program = find_program(&policy->commands, &interpreters[i]);
        *flag = interpreters[i].flag;
        if (program && !strcmp(language, interpreters[i].language))
            return program;
    }
    return NULL;
}

static json_object *languages(const struct policy *policy)
{
    json_object *list = json_new_array();
    const char *last = "";

    for (size_t i = 0; i < ARRAY_LEN(interpreters); i++) {
        if (strcmp(last, interpreters[i].language) != 0 &&
            find_program(&policy->commands, &interpreters[i]))
            json_append_text(list, last = interpreters[i].language);
    }
    return list;
}

enum mcp_kind mcp_catalog_kind(const struct policy *policy, const char *name)
{
    const struct tool *tool = policy_tool(policy, name);
    SCOPED_JSON json_object *offered = languages(policy);

    if (tool && (tool->accepts.count > 0 || tool->returns.count > 0 ||
                 (tool->input_schema && !mcp_schema_is_object(tool->input_schema))))
        return MCP_TOOL_ENVELOPE;
    if (tool)
        return MCP_TOOL;
    if (!strcmp(name, RUN_CODE) && json_object_array_length(offered) > 0)
        return MCP_RUN_CODE;
    return !strcmp(name, RUN_COMMAND) && policy->commands.count > 0 ? MCP_RUN_COMMAND : MCP_UNKNOWN;
}

bool mcp_catalog_output_is_whole(const struct tool *tool)
{
    return !tool->output_schema || mcp_schema_is_object(tool->output_schema);
}

PRINTF_LIKE(2, 3) static void describe(json_object *object, const char *format, ...)
{
    SCOPED_BUFFER struct buffer valid = {0};
    va_list args;

    va_start(args, format);
    SCOPED_FREE char *text = text_vformat(format, args);
    va_end(args);
    unicode_append_valid(&valid, text, strlen(text));
    json_set_text(object, "description", valid.data);
}

static json_object *typed(const char *type)
{
    json_object *schema = json_new_object();

    json_set_text(schema, "type", type);
    return schema;
}

static json_object *list_of(json_object *items)
{
    json_object *schema = typed("array");

    json_set(schema, "items", items);
    return schema;
}

static json_object *closed_object(const char *const *required)
{
    json_object *schema = typed("object");

    json_set(schema, "properties", json_new_object());
    if (required)
        json_set(schema, "required", json_new_text_array(required));
    json_set_flag(schema, "additionalProperties", false);
    return schema;
}

static json_object *add_property(json_object *object, const char *name, json_object *schema)
{
    json_set(json_get(object, "properties", json_type_object), name, schema);
    return schema;
}

/* `tool` is NULL for a command. */
static void add_copies(json_object *schema, const struct policy *policy, const struct tool *tool)
{
    SCOPED_JSON json_object *inputs = json_new_text_array(policy->inputs.items);
    SCOPED_JSON json_object *outputs = json_new_text_array(policy->outputs.items);
    SCOPED_JSON json_object *accepts = tool ? json_new_text_array(tool->accepts.items) : NULL;
    SCOPED_JSON json_object *returns = tool ? json_new_text_array(tool->returns.items) : NULL;

    if (policy->inputs.count > 0 && (!tool || tool->accepts.count > 0))
        describe(add_property(schema, "files", list_of(typed("string"))),
                 "Host paths to copy into %s first. Each must be within %s; a relative one starts "
                 "at the first of those.%s%s",
                 tool ? TOOL_INBOX : TOOL_WORKDIR, json_format(inputs, false, NULL),
                 tool ? " Names must match " : "", tool ? json_format(accepts, false, NULL) : "");
    if (policy->outputs.count == 0 || (tool && tool->returns.count == 0))
        return;
    json_object *copy = closed_object((const char *[]){"path", NULL});
    describe(add_property(copy, "path", typed("string")), "A file or folder in the sandbox%s%s",
             tool ? ", matching " : "", tool ? json_format(returns, false, NULL) : "");
    describe(add_property(copy, "to", typed("string")),
             "Where it goes on the host, within %s. A relative path starts at the first of those. "
             "By default it keeps its name.",
             json_format(outputs, false, NULL));
    describe(add_property(schema, "save", list_of(copy)), "What to copy to the host afterwards");
}

static json_object *envelope(const struct policy *policy, const struct tool *tool)
{
    SCOPED_JSON json_object *nothing = json_new_object();
    struct error ignored;
    bool needs_input = tool->input_schema && schema_check(tool->input_schema, nothing,
                                                          SCHEMA_QUOTE_NOTHING, &ignored) < 0;
    json_object *schema = closed_object(needs_input ? (const char *[]){"input", NULL} : NULL);

    if (tool->input_schema)
        mcp_schema_embed(schema, "input", tool->input_schema);
    else
        add_property(schema, "input", typed("object"));
    add_copies(schema, policy, tool);
    return schema;
}

static json_object *describe_tool(const struct policy *policy, const struct tool *tool)
{
    json_object *entry = json_new_object();

    json_set_text(entry, "name", tool->name);
    describe(entry, "%s%s", tool->description ? tool->description : tool->name,
             tool->approval ? "\n\nEach call waits for a person to approve it." : "");
    if (mcp_catalog_kind(policy, tool->name) == MCP_TOOL_ENVELOPE)
        json_set(entry, "inputSchema", envelope(policy, tool));
    else
        json_set(entry, "inputSchema",
                 tool->input_schema ? mcp_schema_copy(tool->input_schema) : typed("object"));
    if (!mcp_catalog_output_is_whole(tool)) {
        json_object *schema = closed_object((const char *[]){"output", NULL});
        mcp_schema_embed(schema, "output", tool->output_schema);
        json_set(entry, "outputSchema", schema);
    } else if (tool->output_schema) {
        json_set(entry, "outputSchema", mcp_schema_copy(tool->output_schema));
    }
    return entry;
}

static json_object *run_result_schema(void)
{
    static const char *const members[] = {"ok", "status", "stdout", "stderr", NULL};
    json_object *schema = closed_object(members);

    json_object_object_del(schema, "additionalProperties");
    for (const char *const *name = members; *name; name++)
        add_property(schema, *name, typed(name == members ? "boolean" : "string"));
    return schema;
}

static json_object *describe_runner(const struct policy *policy, const char *name, const char *what,
                                    json_object *schema)
{
    json_object *entry = json_new_object();
    uint64_t ceiling = policy_ceiling(policy, NULL, LIMIT_OF_TIMEOUT);

    describe(add_property(schema, "stdin", typed("string")), "Its standard input");
    describe(add_property(schema, "timeout", typed("string")), "Such as \"30s\". The limit is %s.",
             limit_format(LIMIT_OF_TIMEOUT, ceiling).text);
    add_copies(schema, policy, NULL);
    json_set_text(entry, "name", name);
    describe(entry,
             "Runs %s in a new Linux virtual machine, and returns its output and exit status. "
             "Nothing is kept from one call to the next. %s",
             what,
             policy->egress ? "It reaches only the hosts that the policy allows, through a proxy."
                            : "It has no network.");
    json_set(entry, "inputSchema", schema);
    json_set(entry, "outputSchema", run_result_schema());
    return entry;
}

static json_object *describe_run_code(const struct policy *policy)
{
    json_object *schema = closed_object((const char *[]){"language", "code", NULL});

    json_set(add_property(schema, "language", typed("string")), "enum", languages(policy));
    describe(add_property(schema, "code", typed("string")),
             "The whole program. Print what you want to see.");
    return describe_runner(policy, RUN_CODE, "code", schema);
}

static json_object *describe_run_command(const struct policy *policy)
{
    json_object *schema = closed_object((const char *[]){"command", NULL});
    SCOPED_JSON json_object *programs = json_new_text_array(policy->commands.items);
    bool any = names_find(&policy->commands, "*") >= 0;

    describe(add_property(schema, "command", list_of(typed("string"))),
             "The program and its arguments, which no shell reads.%s%s",
             any ? "" : " The program is one of ", any ? "" : json_format(programs, false, NULL));
    return describe_runner(policy, RUN_COMMAND, "a command", schema);
}

json_object *mcp_catalog(const struct policy *policy)
{
    json_object *tools = json_new_array();

    for (const struct tool *tool = policy->tools; tool; tool = tool->next)
        json_append(tools, describe_tool(policy, tool));
    if (mcp_catalog_kind(policy, RUN_CODE) == MCP_RUN_CODE)
        json_append(tools, describe_run_code(policy));
    if (mcp_catalog_kind(policy, RUN_COMMAND) == MCP_RUN_COMMAND)
        json_append(tools, describe_run_command(policy));
    return tools;
}
