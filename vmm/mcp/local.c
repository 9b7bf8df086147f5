#include "vmm/mcp/local.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/identity.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/mcp/call.h"

static struct mcp_local *local_of(const struct mcp_call *call)
{
    return CONTAINER_OF(call->settings, struct mcp_local, settings);
}

static void advance(struct mcp_call *call, const struct sandbox_request *request,
                    struct supervisor_handle *supervisor, struct sandbox_result *result)
{
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, supervisor, result);

    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage == SANDBOX_AWAITING_APPROVAL)
            fprintf(stderr, "mayfly: waiting for 'mayfly approvals allow %s'\n", result->id);
        mcp_call_note_stage(call, stage, result);
    }
}

static void run(struct mcp_call *call, const struct sandbox_request *request,
                struct sandbox_result *result)
{
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;

    advance(call, request, &supervisor, result);
}

static void *reap(void *argument)
{
    SCOPED_FREE struct child *process = argument;

    child_wait(process, NO_DEADLINE);
    return NULL;
}

static int create(struct mcp_call *call, const struct sandbox_request *request,
                  char id[SANDBOX_ID_SIZE], struct error *err)
{
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_RESULT struct sandbox_result result;

    sandbox_result_init(&result);
    advance(call, request, &supervisor, &result);
    *err = result.error;
    if (!result.detached)
        return -1;
    memcpy(id, result.id, SANDBOX_ID_SIZE);
    struct child *process = memory_new(1, sizeof(*process));
    *process = supervisor.process;
    supervisor.process = CHILD_NONE;
    if (thread_start(reap, process, err) < 0)
        free(process);
    return 0;
}

static int open_sandbox(struct mcp_call *call, const char *id, struct mcp_sandbox *sandbox,
                        struct error *err)
{
    struct saved_order order = local_of(call)->wake;

    order.cancel = call->request.cancel;
    if (store_open(&sandbox->entry, id, err) < 0)
        return -1;
    return saved_wake(&sandbox->entry, &order, &sandbox->hold, err);
}

static int kill_by_id(const char *id, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_JSON json_object *by = identity_describe();

    return store_open(&entry, id, err) < 0 ? -1 : client_kill(&entry, "killed", by, err);
}

static int kill_sandbox(struct mcp_call *call, const char *id, struct error *err)
{
    (void)call;
    return kill_by_id(id, err);
}

static int recall(struct mcp_call *call, char id[SANDBOX_ID_SIZE], struct error *err)
{
    (void)err;
    memcpy(id, local_of(call)->sandbox, SANDBOX_ID_SIZE);
    return 0;
}

static int remember(struct mcp_call *call, const char *id, struct error *err)
{
    (void)err;
    snprintf(local_of(call)->sandbox, SANDBOX_ID_SIZE, "%s", id);
    return 0;
}

struct mcp_local mcp_local_new(const struct mcp_stdio *options)
{
    static const struct mcp_backend backend = {.run = run,
                                               .create = create,
                                               .open = open_sandbox,
                                               .kill = kill_sandbox,
                                               .recall = recall,
                                               .remember = remember};

    return (struct mcp_local){
        {options->common, &backend, options->running_max, .conversation = "the process"},
        .wake = options->wake};
}

int mcp_local_end(struct mcp_local *local, struct error *err)
{
    if (!*local->sandbox || kill_by_id(local->sandbox, err) == 0 || err->code == ERROR_NOT_FOUND)
        return 0;
    return fail_within(err, "cannot end the sandbox %s", local->sandbox);
}
