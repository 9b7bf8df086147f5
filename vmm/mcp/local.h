/* The backend of `mayfly mcp`, which starts its sandboxes itself. The process is one conversation.
 */
#pragma once

#include "vmm/mcp/settings.h"
#include "vmm/mcp/stdio.h"

struct mcp_local {
    struct mcp_settings settings;
    struct saved_order wake;
    char sandbox[SANDBOX_ID_SIZE];
};

struct mcp_local mcp_local_new(const struct mcp_stdio *options);
/* Ends the lasting sandbox, if there is one. No call may be under way. */
MUST_CHECK int mcp_local_end(struct mcp_local *local, struct error *err);
