/* One tools/call. It is carried out on a thread of its own. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "vmm/mcp/catalog.h"

enum mcp_stage {
    STAGE_QUEUED,
    STAGE_STARTING,
    STAGE_AWAITING_APPROVAL,
    STAGE_RUNNING,
    STAGE_DONE,
};

struct mcp_call {
    /* These never change. */
    const struct mcp_settings *settings;
    char *name;
    struct mcp_target target;
    struct sandbox_request request; /* the common one, with a `cancel` of this call's own */
    char run_id[SANDBOX_ID_SIZE];   /* for its run, if it has one */
    int changed; /* an eventfd, borrowed, that is signalled with each new stage */

    /* The call's thread owns these from mcp_call_start() until STAGE_DONE. */
    json_object *arguments;
    json_object *outcome;

    char approval_id[SANDBOX_ID_SIZE]; /* from STAGE_AWAITING_APPROVAL on */
    _Atomic enum mcp_stage stage;
    bool has_thread;
    pthread_t thread;
};

/* Takes `arguments`, to which nothing else may refer. Free the call even if this fails. */
MUST_CHECK int mcp_call_init(struct mcp_call *call, const struct mcp_settings *settings,
                             int changed, const char *name, json_object *arguments,
                             struct error *err);
/* Starts the call's thread. If that fails, the error becomes the call's outcome. */
void mcp_call_start(struct mcp_call *call);
/* The call reaches STAGE_DONE soon afterwards. */
void mcp_call_cancel(struct mcp_call *call);
/* Only at STAGE_QUEUED or STAGE_DONE. */
void mcp_call_free(struct mcp_call *call);

/* For a backend, with each stage that sandbox_advance() returns. */
void mcp_call_note_stage(struct mcp_call *call, enum sandbox_stage stage,
                         const struct sandbox_result *result);
