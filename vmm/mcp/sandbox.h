/* The sandbox that lasts between a model's calls: finds it, starts it, and says when it has gone.
 */
#pragma once

#include "vmm/mcp/call.h"

#define MCP_SANDBOX_NONE ((struct mcp_sandbox){.entry = SANDBOX_ENTRY_NONE, .hold.fd = -1})

/* Opens the call's sandbox, and starts one if there is none yet. One that has ended fails the call
 * that finds it so, since a new one in its place would mislead the model. */
MUST_CHECK int mcp_sandbox_open(struct mcp_call *call, struct mcp_sandbox *sandbox,
                                struct error *err);
void mcp_sandbox_close(struct mcp_sandbox *sandbox);

/* After the work: what the model must know about the sandbox, for the caller to free; or NULL.
 * `failure` is NULL if the work succeeded. */
char *mcp_sandbox_note(struct mcp_call *call, struct mcp_sandbox *sandbox,
                       const struct error *failure);

/* Carries out end_sandbox, and returns its outcome. */
json_object *mcp_sandbox_end(struct mcp_call *call);
