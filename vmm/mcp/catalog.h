/* Which tools a policy offers through MCP, and under which names. */
#pragma once

#include "vmm/mcp/settings.h"

#define MCP_FILES_MAX 256 /* each way, in one call */

/* The order matters: it groups the kinds. */
enum mcp_kind {
    MCP_UNKNOWN,
    MCP_TOOL,          /* the arguments are the tool's input */
    MCP_TOOL_ENVELOPE, /* they have that as "input", beside those for files */

    /* The rest are mayfly's own. These two get a new VM for each call. */
    MCP_RUN_CODE,
    MCP_RUN_COMMAND,
    /* These work in a lasting sandbox. Only the first runs a command. */
    MCP_SHELL,
    MCP_READ_FILE,
    MCP_WRITE_FILE,
    MCP_EDIT_FILE,
    MCP_LIST_FILES,
    MCP_END_SANDBOX,
    MCP_KIND_COUNT,
};

struct mcp_target {
    enum mcp_kind kind;
    const struct tool *tool; /* NULL unless it is one of the policy's */
};

/* By the name in the list, or by the policy's own name for a tool. */
struct mcp_target mcp_catalog_find(const struct policy *policy, const char *name);

enum mcp_kind mcp_catalog_kind(const struct tool *tool);
/* An object that maps the name of each of the policy's tools to its name in the list. They differ
 * if it has a dot, which models' APIs refuse. */
json_object *mcp_catalog_names(const struct policy *policy);
/* The name of one of mayfly's own tools; NULL if this policy does not offer it. */
const char *mcp_catalog_own_name(const struct policy *policy, enum mcp_kind kind);

/* Whether a tool's output is its structured result, rather than that result's "output". */
bool mcp_catalog_output_is_whole(const struct tool *tool);

json_object *mcp_catalog_languages(const struct policy *policy);
/* The program for a language that the policy allows, and its flag for code; NULL for another. */
const char *mcp_catalog_interpreter(const struct policy *policy, const char *language,
                                    const char **flag);

/* How much of each stream mayfly's own tools return. */
size_t mcp_catalog_max_output(const struct sandbox_request *common);
/* What a call asks for. The server's --allow narrows each call, but a tool with no egress has
 * nothing to narrow. `tool` may be NULL. */
struct requested_egress mcp_catalog_egress(const struct sandbox_request *common,
                                           const struct tool *tool);
