/* What a transport tells the core about its client, and what it does for the core. */
#pragma once

#include "vmm/sandbox/run.h"
#include "vmm/sandbox/store.h"

struct mcp_call;

/* A lasting sandbox, as one call has it open. */
struct mcp_sandbox {
    struct sandbox_entry entry;
    struct link hold; /* while this is open, it does not go idle */
    bool is_new;
};

/* These are called on a call's own thread. A sandbox's id may be any text from a model. */
struct mcp_backend {
    /* Takes a run, or a command in a sandbox, to its end, and tells mcp_call_note_stage(). */
    void (*run)(struct mcp_call *call, const struct sandbox_request *request,
                struct sandbox_result *result);

    int (*create)(struct mcp_call *call, const struct sandbox_request *request,
                  char id[SANDBOX_ID_SIZE], struct error *err);
    /* These two fail with ERROR_NOT_FOUND unless the client has such a sandbox. The first wakes
     * one that is idle. */
    int (*open)(struct mcp_call *call, const char *id, struct mcp_sandbox *sandbox,
                struct error *err);
    int (*kill)(struct mcp_call *call, const char *id, struct error *err);

    /* These two read and replace the id of the conversation's sandbox, which is "" for none. They
     * are never called at once for one conversation. */
    int (*recall)(struct mcp_call *call, char id[SANDBOX_ID_SIZE], struct error *err);
    int (*remember)(struct mcp_call *call, const char *id, struct error *err);

    /* May be NULL. The first thing that a call's thread does. If it fails, so does the call. */
    int (*begin)(struct mcp_call *call, struct error *err);
    /* May be NULL. The last thing that a call's thread does. */
    void (*finish)(struct mcp_call *call);
    /* May be NULL. Called on the client's thread, just before the client cancels a call. */
    void (*note_cancel)(struct mcp_call *call);
};

struct mcp_settings {
    /* What every call starts from. Its `policy`, `task` and `image` are set. */
    const struct sandbox_request *common;
    const struct mcp_backend *backend;
    unsigned running_max; /* calls at once, not counting those that await approval */
    /* The client is on another machine. No path that it gives is ever taken as the host's. */
    bool is_remote;
    /* Calls with the same text here share a lasting sandbox. With NULL, each call says which
     * sandbox it means. */
    const char *conversation;
};
