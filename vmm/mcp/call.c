#include "vmm/mcp/call.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/mcp/content.h"
#include "vmm/mcp/file_tools.h"
#include "vmm/mcp/outcome.h"
#include "vmm/mcp/sandbox.h"

#define STACK_SIZE (8 * MIB)

static void set_stage(struct mcp_call *call, enum mcp_stage stage)
{
    call->stage = stage;
    eventfd_write(call->changed, 1);
}

void mcp_call_note_stage(struct mcp_call *call, enum sandbox_stage stage,
                         const struct sandbox_result *result)
{
    if (stage == SANDBOX_AWAITING_APPROVAL) {
        snprintf(call->approval_id, sizeof(call->approval_id), "%s", result->id);
        set_stage(call, STAGE_AWAITING_APPROVAL);
    } else if (stage == SANDBOX_ADMITTED || stage == SANDBOX_STARTED) {
        set_stage(call, stage == SANDBOX_STARTED ? STAGE_RUNNING : STAGE_STARTING);
    }
}

static void run(struct mcp_call *call, const struct sandbox_request *request,
                struct sandbox_result *result)
{
    sandbox_result_free(result);
    sandbox_result_init(result);
    memcpy(result->id, call->run_id, sizeof(result->id));
    call->settings->backend->run(call, request, result);
}

static json_object *run_in_new_vm(struct mcp_call *call, struct mcp_arguments *parsed)
{
    SCOPED_RESULT struct sandbox_result result = {0};

    run(call, &parsed->request, &result);
    return mcp_outcome(parsed, &result, NULL, NULL);
}

static json_object *run_shell(struct mcp_call *call, struct mcp_arguments *parsed,
                              struct mcp_sandbox *sandbox)
{
    SCOPED_RESULT struct sandbox_result result = {0};

    parsed->request.within = &sandbox->entry;
    run(call, &parsed->request, &result);
    if (result.status == STATUS_SPAWN_FAILED && result.error.code == ERROR_COMMAND_NOT_FOUND) {
        parsed->command[0] = "sh";
        run(call, &parsed->request, &result);
    }
    SCOPED_FREE char *note =
        mcp_sandbox_note(call, sandbox, sandbox_result_is_ok(&result) ? NULL : &result.error);
    return mcp_outcome(parsed, &result, sandbox->entry.id, note);
}

static json_object *use_file_tool(struct mcp_call *call, struct mcp_sandbox *sandbox)
{
    json_object *outcome = mcp_new_outcome(false);
    struct error err;
    const bool failed = mcp_file_tool(call, &sandbox->entry, outcome, &err) < 0;
    SCOPED_FREE char *note = mcp_sandbox_note(call, sandbox, failed ? &err : NULL);

    if (failed) {
        json_release(&outcome);
        outcome = mcp_outcome_of_error(&err);
    }
    if (note)
        mcp_add_text(outcome, "", note, strlen(note));
    mcp_outcome_name_sandbox(outcome, sandbox->entry.id);
    return outcome;
}

static json_object *carry_out(struct mcp_call *call)
{
    SCOPED(mcp_arguments_free) struct mcp_arguments parsed = {.request = call->request};
    SCOPED(mcp_sandbox_close) struct mcp_sandbox sandbox = MCP_SANDBOX_NONE;
    const enum mcp_kind kind = call->target.kind;
    struct error err;

    if (mcp_arguments_read(&parsed, call, &err) < 0)
        return mcp_outcome_of_error(&err);
    if (kind < MCP_SHELL)
        return run_in_new_vm(call, &parsed);
    if (kind == MCP_END_SANDBOX)
        return mcp_sandbox_end(call);
    if (mcp_sandbox_open(call, &sandbox, &err) < 0)
        return mcp_outcome_of_error(&err);
    return kind == MCP_SHELL ? run_shell(call, &parsed, &sandbox) : use_file_tool(call, &sandbox);
}

static void *call_main(void *context)
{
    struct mcp_call *call = context;
    const struct mcp_backend *backend = call->settings->backend;
    struct error err;

    call->outcome = backend->begin && backend->begin(call, &err) < 0 ? mcp_outcome_of_error(&err)
                                                                     : carry_out(call);
    if (backend->finish)
        backend->finish(call);
    set_stage(call, STAGE_DONE);
    return NULL;
}

int mcp_call_init(struct mcp_call *call, const struct mcp_settings *settings, int changed,
                  const char *name, json_object *arguments, struct error *err)
{
    *call = (struct mcp_call){.settings = settings,
                              .name = text_copy(name),
                              .target = mcp_catalog_find(settings->common->policy, name),
                              .request = *settings->common,
                              .changed = changed,
                              .arguments = arguments};
    random_hex(call->run_id, 2 * SANDBOX_ID_BYTES);
    call->request.cancel = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return call->request.cancel >= 0 ? 0 : fail_errno(err, "cannot take the call");
}

static void end_unstarted(struct mcp_call *call, const struct error *err)
{
    call->outcome = mcp_outcome_of_error(err);
    set_stage(call, STAGE_DONE);
}

void mcp_call_start(struct mcp_call *call)
{
    pthread_attr_t attributes;
    struct error err;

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
    end_unstarted(call, &err);
}

void mcp_call_cancel(struct mcp_call *call)
{
    struct error err;

    eventfd_write(call->request.cancel, 1);
    if (call->stage != STAGE_QUEUED)
        return;
    error_set(&err, ERROR_INTERRUPTED, "the call was cancelled before it started");
    end_unstarted(call, &err);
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
