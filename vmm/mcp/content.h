/* The result of tools/call, and the blocks of content in it. */
#pragma once

#include "vmm/base/json.h"

/* Of one stream or file. It goes into a model's context. */
#define MCP_TEXT_DEFAULT (64 * KIB)
/* In base64 this is 5M, the most that Claude takes. */
#define MCP_PICTURE_MAX (3840 * KIB)

json_object *mcp_new_outcome(bool is_error);
/* For a call that has only an error to report. */
json_object *mcp_outcome_of_error(const struct error *err);

/* Bytes that are not UTF-8 become U+FFFD. */
void mcp_add_text(json_object *outcome, const char *label, const char *text, size_t size);
void mcp_add_json(json_object *outcome, const char *label, json_object *value);

/* The media type of a file that begins with these bytes, if it is a picture that models can see;
 * otherwise NULL. */
const char *mcp_picture_type(const char *data, size_t size);
/* For such a file. Fails with ERROR_TOO_LARGE if a model's API would refuse it. */
MUST_CHECK int mcp_add_picture(json_object *outcome, const char *data, size_t size,
                               struct error *err);
/* Adds a guest's file as a resource in base64, which clients do not show to a model as text. */
void mcp_add_resource(json_object *outcome, const char *path, const char *data, size_t size);
