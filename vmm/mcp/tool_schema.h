/* Fits a policy's schemas to MCP, whose arguments and structured results are objects. */
#pragma once

#include "vmm/policy/schema/schema.h"

/* Whether clients accept the schema as a whole tool's: it says that its value is an object. */
bool mcp_schema_is_object(const struct schema *schema);

/* A copy that shares nothing with the policy's, which other threads read. */
json_object *mcp_schema_copy(const struct schema *schema);

/* Makes a copy of `schema` the property `name` of `outer`, with its references kept right. */
void mcp_schema_embed(json_object *outer, const char *name, const struct schema *schema);
