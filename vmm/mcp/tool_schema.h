/*
 * The JSON Schemas in the list of tools.
 *
 * A policy's schema is not published as it is. Clients check results by their own rules, often
 * draft 7's, and models' APIs refuse a whole list for one keyword. So the published schema is a
 * looser one that they all read alike, and what it leaves out is quoted in its descriptions. Calls
 * are still checked against the policy's own.
 */
#pragma once

#include "vmm/policy/schema/schema.h"

enum schema_use {
    SCHEMA_OF_INPUT,
    SCHEMA_OF_OUTPUT,
};

/* Whether clients accept the schema as a whole tool's: it says that its value is an object. */
bool mcp_schema_is_object(const struct schema *schema);

/* For such a schema, or NULL for any object. The result shares nothing with the policy's. */
json_object *mcp_schema_publish(const struct schema *schema, enum schema_use use);
/* The same for any schema, which becomes the property `name` of `outer`. */
void mcp_schema_embed(json_object *outer, const char *name, const struct schema *schema,
                      enum schema_use use);

/* The rest build schemas. */

/* An object that has no properties yet, and allows no others. */
json_object *mcp_schema_closed_object(void);
/* Adds a property of a type, and returns its schema, borrowed. */
json_object *mcp_schema_add(json_object *object, const char *name, const char *type);
void mcp_schema_require(json_object *object, const char *name);
/* Appends to the "description". */
void mcp_schema_describe(json_object *schema, const char *format, ...) PRINTF_LIKE(2, 3);
