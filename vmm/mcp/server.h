/* A Model Context Protocol server for one client, on a pair of streams. See docs/mcp.md. */
#pragma once

#include "vmm/sandbox/request.h"

#define MCP_CALLS_MAX 64 /* under way or waiting for their turn */

struct mcp_settings {
    /* What every call starts from. Its `policy` and `task` are set. */
    const struct sandbox_request *common;
    unsigned running_max; /* calls at once, not counting those that await approval */
    int input;
    int output;
    int stop; /* becoming readable is like the end of the input */
};

/*
 * Serves until the input ends or the output breaks, and then cancels what is under way. It fails
 * with ERROR_CALLS_REMAIN if a call could not be stopped: its thread still uses `common`, so the
 * process must end without freeing that. The caller ignores SIGPIPE.
 */
MUST_CHECK int mcp_serve(const struct mcp_settings *settings, struct error *err);
