/* The arguments of mayfly's own tools, and those that surround the input of a policy's tool. */
#pragma once

#include "vmm/mcp/catalog.h"

/* Whether this client may give such an argument. If so sets *type, to json_type_null for any. */
bool mcp_parameters_find(const struct mcp_settings *settings, enum mcp_kind kind, const char *name,
                         json_type *type);

/* The "inputSchema". It leaves out the arguments that the policy would always deny. */
json_object *mcp_parameters_schema(const struct mcp_settings *settings, struct mcp_target target);
