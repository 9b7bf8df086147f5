/* Turns the arguments of tools/call into a sandbox request. */
#pragma once

#include "vmm/mcp/catalog.h"
#include "vmm/sandbox/request.h"

struct mcp_arguments {
    struct sandbox_request request;
    const char **command;
    struct copy_path *copy_paths;
    size_t copy_path_count;
    struct error unopened;
};

/*
 * `parsed` starts as zeros, except that its `request` is a copy of the server's own. It borrows
 * `name` and `arguments`. A failure is the model's mistake, and its message says how to fix it.
 */
MUST_CHECK int mcp_arguments_read(struct mcp_arguments *parsed, const char *name,
                                  json_object *arguments, struct error *err);
void mcp_arguments_free(struct mcp_arguments *parsed);
