/* The backend of POST /mcp: the core's calls become this server's runs and sandboxes. */
#pragma once

#include "vmm/mcp/settings.h"
#include "vmm/server/front.h"

/* One HTTP request's. It must stay where it is, and outlive its calls. */
struct mcp_remote {
    struct mcp_settings settings;
    struct sandbox_request common;
    const struct http_call *http;
    const char *name;   /* of the sandbox, if the URL gives one */
    char *conversation; /* its id in mcp_store.h, or NULL */
    char *lock_key;     /* the same, among all keys */

    struct output_budget budget;
    _Atomic uint64_t held; /* of the key's share of memory */
};

/* `session` is the id of the request's MCP session, or NULL. */
MUST_CHECK int mcp_remote_init(struct mcp_remote *remote, const struct http_call *http,
                               const char *session, struct error *err);
/* Also for one that is all zeros. */
void mcp_remote_free(struct mcp_remote *remote);

/* Fails with ERROR_NOT_FOUND unless the caller's key has that sandbox. */
MUST_CHECK int mcp_remote_kill(const struct http_call *http, const char *id, struct error *err);
