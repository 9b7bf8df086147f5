#include "vmm/mcp/parameters.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/mcp/tool_schema.h"

#define OF(kind) (1U << (kind))
#define OF_ENVELOPE OF(MCP_TOOL_ENVELOPE)
#define OF_RUNS (OF(MCP_RUN_CODE) | OF(MCP_RUN_COMMAND))
#define OF_COMMANDS (OF_RUNS | OF(MCP_SHELL))
#define OF_ONE_FILE (OF(MCP_READ_FILE) | OF(MCP_WRITE_FILE) | OF(MCP_EDIT_FILE))
#define OF_SANDBOX (OF(MCP_SHELL) | OF_ONE_FILE | OF(MCP_LIST_FILES))

enum audience {
    FOR_ALL,
    FOR_LOCAL,
    FOR_REMOTE,
    FOR_NO_CONVERSATION,
};

/* The tool whose schema is being written. */
struct subject {
    const struct policy *policy;
    const struct tool *tool; /* NULL for one of mayfly's own */
    enum mcp_kind kind;
    json_object *schema;
};

static json_object *add_list(json_object *schema, const char *name, json_object *items)
{
    json_object *list = mcp_schema_add(schema, name, "array");

    json_set(list, "items", items);
    return list;
}

static json_object *add_texts(json_object *schema, const char *name)
{
    json_object *items = json_new_object();

    json_set_text(items, "type", "string");
    return add_list(schema, name, items);
}

/* Adds a sentence that ends with a list to a schema's description. */
static void describe_list(json_object *schema, const char *words, const struct names *names)
{
    SCOPED_JSON json_object *list = json_new_text_array(names->items);

    mcp_schema_describe(schema, "%s %s.", words, json_format(list, false, NULL));
}

static void add_input(const struct subject *subject)
{
    const struct schema *schema = subject->tool->input_schema;
    SCOPED_JSON json_object *nothing = json_new_object();
    struct error ignored;

    mcp_schema_embed(subject->schema, "input", schema, SCHEMA_OF_INPUT);
    if (schema && schema_check(schema, nothing, SCHEMA_QUOTE_NOTHING, &ignored) < 0)
        mcp_schema_require(subject->schema, "input");
}

static void add_language(const struct subject *subject)
{
    json_set(mcp_schema_add(subject->schema, "language", "string"), "enum",
             mcp_catalog_languages(subject->policy));
}

static void add_command(const struct subject *subject)
{
    json_object *command = add_texts(subject->schema, "command");

    mcp_schema_describe(command, "The program and its arguments, which no shell reads.");
    if (names_find(&subject->policy->commands, "*") < 0)
        describe_list(command, "The program is one of", &subject->policy->commands);
}

static void add_timeout(const struct subject *subject)
{
    const uint64_t ceiling = subject->kind == MCP_SHELL
                                 ? subject->policy->session_lifetime
                                 : policy_ceiling(subject->policy, NULL, LIMIT_OF_TIMEOUT);

    mcp_schema_describe(mcp_schema_add(subject->schema, "timeout", "string"),
                        "Another time limit, such as \"30s\". The most is %s.",
                        limit_format(LIMIT_OF_TIMEOUT, ceiling).text);
}

static bool takes_files(const struct subject *subject)
{
    return !subject->tool || subject->tool->accepts.count > 0;
}

static bool gives_files(const struct subject *subject)
{
    return !subject->tool || subject->tool->returns.count > 0;
}

static void describe_accepted(const struct subject *subject, json_object *files)
{
    const struct tool *tool = subject->tool;

    mcp_schema_describe(files, "They go in %s.", tool ? TOOL_INBOX : "the working folder");
    if (tool)
        describe_list(files, "Names must match", &tool->accepts);
    if (!tool || tool->required.count == 0)
        return;
    describe_list(files, "There must be a file for each of", &tool->required);
    json_set_int(files, "minItems", 1);
    mcp_schema_require(subject->schema, "files");
}

static void add_host_files(const struct subject *subject)
{
    if (subject->policy->inputs.count == 0 || !takes_files(subject))
        return;
    json_object *files = add_texts(subject->schema, "files");
    mcp_schema_describe(files, "Host paths to copy in first.");
    describe_list(files, "A relative path starts at the first of the allowed folders:",
                  &subject->policy->inputs);
    describe_accepted(subject, files);
}

static void add_content(const struct subject *subject)
{
    mcp_schema_describe(mcp_schema_add(subject->schema, "content", "string"), "The file's text");
}

static void add_base64(const struct subject *subject)
{
    mcp_schema_describe(mcp_schema_add(subject->schema, "content_base64", "string"),
                        "In place of \"content\", for a binary file");
}

static void add_sent_files(const struct subject *subject)
{
    if (!takes_files(subject))
        return;
    const struct subject file = {.schema = mcp_schema_closed_object()};
    mcp_schema_add(file.schema, "path", "string");
    mcp_schema_require(file.schema, "path");
    add_content(&file);
    add_base64(&file);
    json_object *files = add_list(subject->schema, "files", file.schema);
    mcp_schema_describe(files, "Files to create first.");
    describe_accepted(subject, files);
}

static void describe_returned(const struct subject *subject, json_object *schema)
{
    if (subject->tool)
        describe_list(schema, "Paths must match", &subject->tool->returns);
}

static void add_save(const struct subject *subject)
{
    if (subject->policy->outputs.count == 0 || !gives_files(subject))
        return;
    json_object *copy = mcp_schema_closed_object();
    json_object *path = mcp_schema_add(copy, "path", "string");
    json_object *to = mcp_schema_add(copy, "to", "string");

    mcp_schema_require(copy, "path");
    mcp_schema_describe(path, "A file or folder in the sandbox.");
    describe_returned(subject, path);
    mcp_schema_describe(to, "Where it goes on the host. By default it keeps its name.");
    describe_list(to, "A relative path starts at the first of the allowed folders:",
                  &subject->policy->outputs);
    mcp_schema_describe(
        add_list(subject->schema, "save", copy),
        "What to copy to the host afterwards. Files of the same name are replaced.");
}

static void add_collect(const struct subject *subject)
{
    if (!gives_files(subject))
        return;
    json_object *collect = add_texts(subject->schema, "collect");
    mcp_schema_describe(collect, "Files or folders to return with the result.%s",
                        subject->tool ? "" : " Pictures come back so that you can see them.");
    describe_returned(subject, collect);
}

/* A parameter's schema comes from its `add`, or else from its type and description. */
static const struct parameter {
    const char *name;
    unsigned kinds;
    json_type type;
    const char *description;
    void (*add)(const struct subject *subject);
    enum audience audience;
    bool is_required;
} parameters[] = {
    {"sandbox", OF_SANDBOX, json_type_string,
     "The id that an earlier call returned, or \"new\" to start an empty sandbox",
     .audience = FOR_NO_CONVERSATION, .is_required = true},
    {"sandbox", OF(MCP_END_SANDBOX), json_type_string, "Its id", .audience = FOR_NO_CONVERSATION,
     .is_required = true},
    {"input", OF_ENVELOPE, json_type_null, .add = add_input},
    {"language", OF(MCP_RUN_CODE), json_type_string, .add = add_language, .is_required = true},
    {"code", OF(MCP_RUN_CODE), json_type_string, "The whole program. Print what you want to see.",
     .is_required = true},
    {"command", OF(MCP_RUN_COMMAND), json_type_array, .add = add_command, .is_required = true},
    {"command", OF(MCP_SHELL), json_type_string, "For bash, or for sh if the image has no bash",
     .is_required = true},
    {"stdin", OF_COMMANDS, json_type_string, .description = "Its standard input"},
    {"timeout", OF_COMMANDS, json_type_null, .add = add_timeout},
    {"files", OF_ENVELOPE | OF_COMMANDS, json_type_array, .add = add_host_files,
     .audience = FOR_LOCAL},
    {"files", OF_ENVELOPE | OF_RUNS, json_type_array, .add = add_sent_files,
     .audience = FOR_REMOTE},
    {"save", OF_ENVELOPE | OF_COMMANDS, json_type_array, .add = add_save, .audience = FOR_LOCAL},
    {"collect", OF_COMMANDS, json_type_array, .add = add_collect},
    {"collect", OF_ENVELOPE, json_type_array, .add = add_collect, .audience = FOR_REMOTE},

    {"path", OF_ONE_FILE, json_type_string, "Absolute, or from the working folder",
     .is_required = true},
    {"path", OF(MCP_LIST_FILES), json_type_string, .description = "By default the working folder"},
    {"depth", OF(MCP_LIST_FILES), json_type_int,
     .description = "How many levels to list. The default is 1."},
    {"offset", OF(MCP_READ_FILE), json_type_int,
     .description = "The first line to return, counting from 1"},
    {"limit", OF(MCP_READ_FILE), json_type_int, .description = "The most lines to return"},
    {"content", OF(MCP_WRITE_FILE), json_type_string, .add = add_content},
    {"content_base64", OF(MCP_WRITE_FILE), json_type_string, .add = add_base64},
    {"old_text", OF(MCP_EDIT_FILE), json_type_string,
     "Text that is in the file exactly once, spaces included", .is_required = true},
    {"new_text", OF(MCP_EDIT_FILE), json_type_string, "What takes its place", .is_required = true},
    {"replace_all", OF(MCP_EDIT_FILE), json_type_boolean,
     .description = "Replace old_text wherever it is"},
    {0},
};

static bool applies(const struct parameter *parameter, const struct mcp_settings *settings,
                    enum mcp_kind kind)
{
    const bool is_among[] = {[FOR_ALL] = true,
                             [FOR_LOCAL] = !settings->is_remote,
                             [FOR_REMOTE] = settings->is_remote,
                             [FOR_NO_CONVERSATION] = !settings->conversation};

    return parameter->kinds & OF(kind) && is_among[parameter->audience];
}

bool mcp_parameters_find(const struct mcp_settings *settings, enum mcp_kind kind, const char *name,
                         json_type *type)
{
    for (const struct parameter *each = parameters; each->name; each++) {
        *type = each->type;
        if (applies(each, settings, kind) && !strcmp(each->name, name))
            return true;
    }
    return false;
}

json_object *mcp_parameters_schema(const struct mcp_settings *settings, struct mcp_target target)
{
    const struct subject subject = {settings->common->policy, target.tool, target.kind,
                                    mcp_schema_closed_object()};

    for (const struct parameter *each = parameters; each->name; each++) {
        const char *type = each->type == json_type_int ? "integer" : json_type_to_name(each->type);

        if (!applies(each, settings, target.kind))
            continue;
        if (each->add)
            each->add(&subject);
        else
            mcp_schema_describe(mcp_schema_add(subject.schema, each->name, type), "%s",
                                each->description);
        if (each->is_required)
            mcp_schema_require(subject.schema, each->name);
    }
    return subject.schema;
}
