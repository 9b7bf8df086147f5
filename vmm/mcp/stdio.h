/* The transport of `mayfly mcp`: one client, on a pair of streams. */
#pragma once

#include "vmm/sandbox/saved.h"

struct mcp_stdio {
    const struct sandbox_request *common; /* these two are as in struct mcp_settings */
    unsigned running_max;
    int input;
    int output;
    int stop;                /* becoming readable is like the end of the input */
    struct saved_order wake; /* how to wake a sandbox that is idle */
};

/*
 * Serves until the input ends or the output breaks. It then cancels what is under way, and ends the
 * lasting sandbox. It fails with ERROR_CALLS_REMAIN if a call could not be stopped: its thread
 * still uses `common`, so the process must end without freeing that. The caller ignores SIGPIPE.
 */
MUST_CHECK int mcp_serve_stdio(const struct mcp_stdio *options, struct error *err);
