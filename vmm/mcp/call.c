#include "vmm/mcp/call.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/mcp/arguments.h"
#include "vmm/mcp/outcome.h"
#include "vmm/sandbox/run.h"

#define STACK_SIZE (8 * MIB)

static void set_stage(struct mcp_call *call, enum mcp_stage stage)
{
    call->stage = stage;
    eventfd_write(call->changed, 1);
}

static void run_sandbox(struct mcp_call *call, const struct sandbox_request *request,
                        struct sandbox_result *result)
{
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, &supervisor, result);

    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage == SANDBOX_STARTED)
            set_stage(call, STAGE_RUNNING);
        if (stage != SANDBOX_AWAITING_APPROVAL)
            continue;
        snprintf(call->sandbox_id, sizeof(call->sandbox_id), "%s", result->id);
        fprintf(stderr, "mayfly: waiting for 'mayfly approvals allow %s'\n", result->id);
        set_stage(call, STAGE_AWAITING_APPROVAL);
    }
}

static json_object *run_call(struct mcp_call *call)
{
    SCOPED(mcp_arguments_free) struct mcp_arguments parsed = {.request = call->request};
    SCOPED_RESULT struct sandbox_result result = {0};
    struct error err;

    sandbox_result_init(&result);
    if (mcp_arguments_read(&parsed, call->name, call->arguments, &err) < 0)
        return mcp_outcome_of_error(&err);
    run_sandbox(call, &parsed.request, &result);
    return mcp_outcome(&parsed.request, &result);
}

static void *call_main(void *context)
{
    struct mcp_call *call = context;

    call->outcome = run_call(call);
    set_stage(call, STAGE_DONE);
    return NULL;
}

int mcp_call_init(struct mcp_call *call, const struct sandbox_request *common, const char *name,
                  json_object *arguments, struct error *err)
{
    *call = (struct mcp_call){.name = text_copy(name), .arguments = arguments, .request = *common};
    call->request.cancel = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return call->request.cancel >= 0 ? 0 : fail_errno(err, "cannot take the call");
}

void mcp_call_start(struct mcp_call *call, int changed)
{
    pthread_attr_t attributes;
    struct error err;

    call->changed = changed;
    call->stage = STAGE_STARTING;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    int failure = pthread_create(&call->thread, &attributes, call_main, call);
    pthread_attr_destroy(&attributes);
    call->has_thread = failure == 0;
    if (call->has_thread)
        return;
    errno = failure;
    error_set_errno(&err, "cannot start a thread for the call");
    call->outcome = mcp_outcome_of_error(&err);
    set_stage(call, STAGE_DONE);
}

void mcp_call_cancel(struct mcp_call *call)
{
    if (call->stage == STAGE_QUEUED)
        call->stage = STAGE_DONE;
    eventfd_write(call->request.cancel, 1);
}

void mcp_call_free(struct mcp_call *call)
{
    if (call->has_thread)
        pthread_join(call->thread, NULL);
    fd_close(&call->request.cancel);
    json_release(&call->arguments);
    json_release(&call->outcome);
    free(call->name);
}
