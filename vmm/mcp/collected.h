/* The files that a call's "collect" brings back, held in memory for its answer. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/mcp/content.h"
#include "vmm/protocol/tree.h"
#include "vmm/sandbox/process.h"

#define MCP_COLLECTED_MAX MCP_PICTURE_MAX /* bytes, of all the files */

struct mcp_collected {
    struct tree_sink sink;
    struct output_budget *budget; /* or NULL */
    json_object *contents; /* in the order of the result's files; null for one that did not fit */
    size_t size;
    struct buffer current;
    bool current_fits;
};

void mcp_collected_init(struct mcp_collected *collected, struct output_budget *budget);
void mcp_collected_free(struct mcp_collected *collected);

/* Adds the files to an outcome. `files` is a result's list, which ends with them. With `as_data`,
 * none becomes text or a picture that a model would read. */
void mcp_collected_show(const struct mcp_collected *collected, json_object *files, bool as_data,
                        json_object *outcome);
