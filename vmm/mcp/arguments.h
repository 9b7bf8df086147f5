/* Turns the arguments of tools/call into a sandbox request. */
#pragma once

#include "vmm/mcp/call.h"
#include "vmm/mcp/collected.h"

struct mcp_arguments {
    struct sandbox_request request;
    enum mcp_kind kind;
    const struct tool *tool; /* NULL unless it is a call of one of the policy's */

    /* Storage that `request` borrows. */
    const char **command;
    struct copy_path *copy_paths;
    struct buffer *contents; /* of each of those that a remote client has sent */
    size_t copy_path_count;
    struct error unopened;
    struct output_tail tail;
    struct mcp_collected collected;
};

/*
 * `parsed` starts as zeros, except that its `request` is a copy of the call's. It borrows from the
 * call. For a tool that runs no command, only the arguments' names and types are checked. A failure
 * is the model's mistake, and its message says how to fix it.
 */
MUST_CHECK int mcp_arguments_read(struct mcp_arguments *parsed, const struct mcp_call *call,
                                  struct error *err);
void mcp_arguments_free(struct mcp_arguments *parsed);

/* Appends what an object has as its "content" or its "content_base64". */
MUST_CHECK int mcp_arguments_content(json_object *object, struct buffer *content,
                                     struct error *err);
