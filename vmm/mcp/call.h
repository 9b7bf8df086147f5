/* One tools/call. Its sandbox runs on a thread of its own, and all else on the server's thread. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

enum mcp_stage {
    STAGE_QUEUED,
    STAGE_STARTING,
    STAGE_AWAITING_APPROVAL,
    STAGE_RUNNING,
    STAGE_DONE,
};

struct mcp_call {
    /* The call's thread owns these from mcp_call_start() until STAGE_DONE. */
    char *name;
    json_object *arguments;
    json_object *outcome;

    struct sandbox_request request;
    char sandbox_id[sizeof(((struct sandbox_result *)NULL)->id)]; /* from STAGE_AWAITING_APPROVAL */
    _Atomic enum mcp_stage stage;
    int changed; /* an eventfd, borrowed, that is signalled with each new stage */
    bool has_thread;
    pthread_t thread;
};

/* Takes `arguments`, to which nothing else may refer. `common` is what all calls share. */
MUST_CHECK int mcp_call_init(struct mcp_call *call, const struct sandbox_request *common,
                             const char *name, json_object *arguments, struct error *err);
/* Starts the call's thread. If that fails, the error becomes the call's outcome. */
void mcp_call_start(struct mcp_call *call, int changed);
/* The call reaches STAGE_DONE soon afterwards. */
void mcp_call_cancel(struct mcp_call *call);
/* Only at STAGE_QUEUED or STAGE_DONE. */
void mcp_call_free(struct mcp_call *call);
