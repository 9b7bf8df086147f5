/*
 * The conversations of MCP clients, in one SQLite database, so that they outlast the server. A
 * conversation is an MCP session, or a name that clients give for a sandbox. Each belongs to one
 * key, which keeps only those that it used last. Any thread may call these.
 */
#pragma once

#include "vmm/sandbox/id.h"
#include "vmm/server/tenant.h"

#define MCP_CONVERSATIONS_MAX 10000 /* for each key */

struct mcp_conversation {
    char version[16];              /* of the protocol; empty for a name */
    char sandbox[SANDBOX_ID_SIZE]; /* empty for none */
};

/* Adds a conversation, unless it exists. */
MUST_CHECK int mcp_store_add(const struct tenant *tenant, const char *id, const char *version,
                             struct error *err);

/* These three fail with ERROR_NOT_FOUND if the key has no such conversation. */
MUST_CHECK int mcp_store_find(const struct tenant *tenant, const char *id,
                              struct mcp_conversation *found, struct error *err);
MUST_CHECK int mcp_store_set_sandbox(const struct tenant *tenant, const char *id,
                                     const char *sandbox, struct error *err);
MUST_CHECK int mcp_store_remove(const struct tenant *tenant, const char *id,
                                struct mcp_conversation *removed, struct error *err);
