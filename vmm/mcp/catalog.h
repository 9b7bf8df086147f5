/* The tools that a policy offers through MCP. */
#pragma once

#include "vmm/policy/policy.h"

#define MCP_FILES_MAX 256 /* each way, in one call */

enum mcp_kind {
    MCP_UNKNOWN,
    MCP_TOOL,          /* the arguments are the tool's input */
    MCP_TOOL_ENVELOPE, /* they are {"input", "files", "save"} */
    MCP_RUN_CODE,
    MCP_RUN_COMMAND,
};

/* The array that tools/list returns. It reads the policy's schemas, so no call may be under way. */
json_object *mcp_catalog(const struct policy *policy);

enum mcp_kind mcp_catalog_kind(const struct policy *policy, const char *name);

/* Whether a tool's output is its structured result, rather than that result's "output". */
bool mcp_catalog_output_is_whole(const struct tool *tool);

/* The program for a language that the policy allows, and its flag for code; NULL for another. */
const char *mcp_catalog_interpreter(const struct policy *policy, const char *language,
                                    const char **flag);
