/* The tools that read, write, edit and list the files of a lasting sandbox. */
#pragma once

#include "vmm/mcp/call.h"

/* Carries out the call, and adds its answer to `outcome`. */
MUST_CHECK int mcp_file_tool(const struct mcp_call *call, const struct sandbox_entry *entry,
                             json_object *outcome, struct error *err);
