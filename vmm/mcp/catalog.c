#include "vmm/mcp/catalog.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/mcp/content.h"
#include "vmm/mcp/tool_schema.h"

/* OpenAI's limit. With the hash's digits, a name must stay within it. */
#define NAME_SIZE_MAX 64
#define NAME_HASH_DIGITS 8

static const char *const own_names[MCP_KIND_COUNT] = {
    [MCP_RUN_CODE] = "run_code",     [MCP_RUN_COMMAND] = "run_command",
    [MCP_SHELL] = "shell",           [MCP_READ_FILE] = "read_file",
    [MCP_WRITE_FILE] = "write_file", [MCP_EDIT_FILE] = "edit_file",
    [MCP_LIST_FILES] = "list_files", [MCP_END_SANDBOX] = "end_sandbox",
};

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

json_object *mcp_catalog_languages(const struct policy *policy)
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

const char *mcp_catalog_own_name(const struct policy *policy, enum mcp_kind kind)
{
    SCOPED_JSON json_object *languages = mcp_catalog_languages(policy);
    const bool is_granted = kind == MCP_RUN_CODE      ? json_length(languages) > 0
                            : kind == MCP_RUN_COMMAND ? policy->commands.count > 0
                                                      : policy->sessions_max > 0;

    return is_granted && !policy_tool(policy, own_names[kind]) ? own_names[kind] : NULL;
}

enum mcp_kind mcp_catalog_kind(const struct tool *tool)
{
    return tool->accepts.count > 0 || tool->returns.count > 0 ||
                   (tool->input_schema && !mcp_schema_is_object(tool->input_schema))
               ? MCP_TOOL_ENVELOPE
               : MCP_TOOL;
}

static char *without_dots(const char *name)
{
    char *plain = text_copy(name);

    for (char *dot = plain; (dot = strchr(dot, '.'));)
        *dot = '_';
    return plain;
}

static void count_name(json_object *counts, const char *name)
{
    SCOPED_FREE char *plain = without_dots(name);

    json_set_int(counts, plain, json_object_get_int64(json_object_object_get(counts, plain)) + 1);
}

json_object *mcp_catalog_names(const struct policy *policy)
{
    SCOPED_JSON json_object *counts = json_new_object();
    json_object *names = json_new_object();

    for (enum mcp_kind kind = MCP_RUN_CODE; kind < MCP_KIND_COUNT; kind++)
        count_name(counts, own_names[kind]);
    for (const struct tool *tool = policy->tools; tool; tool = tool->next)
        count_name(counts, tool->name);
    for (const struct tool *tool = policy->tools; tool; tool = tool->next) {
        SCOPED_FREE char *plain = without_dots(tool->name);
        SCOPED_FREE char *hashed =
            text_format("%.*s_%.*s", NAME_SIZE_MAX - 1 - NAME_HASH_DIGITS, plain, NAME_HASH_DIGITS,
                        sha256_of(tool->name, strlen(tool->name)).hex);
        const bool is_shared = json_object_get_int64(json_object_object_get(counts, plain)) > 1;

        json_set_text(names, tool->name, is_shared && strchr(tool->name, '.') ? hashed : plain);
    }
    return names;
}

static const struct tool *find_renamed(const struct policy *policy, const char *name)
{
    SCOPED_JSON json_object *names = mcp_catalog_names(policy);

    json_object_object_foreach (names, own, listed) {
        if (!strcmp(json_text(listed), name))
            return policy_tool(policy, own);
    }
    return NULL;
}

struct mcp_target mcp_catalog_find(const struct policy *policy, const char *name)
{
    for (enum mcp_kind kind = MCP_RUN_CODE; kind < MCP_KIND_COUNT; kind++) {
        if (!strcmp(name, own_names[kind]) && mcp_catalog_own_name(policy, kind))
            return (struct mcp_target){kind, NULL};
    }
    const struct tool *tool = policy_tool(policy, name) ?: find_renamed(policy, name);
    return (struct mcp_target){tool ? mcp_catalog_kind(tool) : MCP_UNKNOWN, tool};
}

bool mcp_catalog_output_is_whole(const struct tool *tool)
{
    return !tool->output_schema || mcp_schema_is_object(tool->output_schema);
}

size_t mcp_catalog_max_output(const struct sandbox_request *common)
{
    return common->io.max_output
               ?: MIN(MCP_TEXT_DEFAULT, policy_ceiling(common->policy, NULL, LIMIT_OF_MAX_OUTPUT));
}

struct requested_egress mcp_catalog_egress(const struct sandbox_request *common,
                                           const struct tool *tool)
{
    if (tool && !tool->inherits_egress && !tool->egress)
        return (struct requested_egress){0};
    return common->requested_egress;
}
