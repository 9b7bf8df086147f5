/* What MCP's Streamable HTTP requires of a request's headers. */
#pragma once

#include "vmm/server/exchange.h"

#define MCP_SESSION_HEADER "Mcp-Session-Id"
#define MCP_VERSION_HEADER "MCP-Protocol-Version"

/* Fails with ERROR_FORBIDDEN if a web page sent the request, unless that is on its own machine. */
MUST_CHECK int mcp_headers_check_origin(const struct exchange *x, struct error *err);

/* Whether the Accept header allows a media type. */
bool mcp_headers_accept(const struct exchange *x, const char *type);

/* A request that names its own version repeats that, its method and its tool in headers, for
 * proxies. Returns the name of a header that disagrees with the message, or NULL. */
const char *mcp_headers_mismatch(const struct exchange *x, json_object *message,
                                 const char *version);
