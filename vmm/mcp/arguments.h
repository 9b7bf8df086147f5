/* Turns the arguments of tools/call into a sandbox request. */
#pragma once

#include "vmm/mcp/catalog.h"
#include "vmm/sandbox/request.h"

struct mcp_task {
    struct sandbox_request request;
    const char **command;
    struct copy_path *copy_paths;
    size_t copy_path_count;
    struct error unopened;
};

/*
 * `task` starts as zeros, but for a copy of the server's own request. It borrows `name` and
 * `arguments`. A failure is the model's mistake, and its message says how to mend it.
 */
MUST_CHECK int mcp_task_read(struct mcp_task *task, const char *name, json_object *arguments,
                             struct error *err);
void mcp_task_free(struct mcp_task *task);
