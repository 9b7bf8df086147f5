#include "vmm/sandbox/run.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/admission.h"
#include "vmm/sandbox/approval_request.h"
#include "vmm/sandbox/build_mounts.h"
#include "vmm/sandbox/policy_input.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/tool_call.h"
#include "vmm/sandbox/usage_file.h"

/* How long a supervisor gets to stop its broker, and say what that had denied. */
#define END_REPORT_TIMEOUT (10 * SECOND)

struct sandbox *sandbox_new(const struct sandbox_request *request,
                            struct supervisor_handle *supervisor, struct sandbox_result *result)
{
    struct sandbox *sandbox = memory_new(1, sizeof(*sandbox));

    *sandbox = (struct sandbox){.request = *request,
                                .result = result,
                                .audit = AUDIT_CONTEXT_NONE,
                                .failure = STATUS_ERROR,
                                .image = IMAGE_NONE,
                                .supervisor = supervisor,
                                .own_watch.fd = -1,
                                .copied_in = BASELINE_NONE,
                                .entry = SANDBOX_ENTRY_NONE};
    sandbox->request.session.asked.timeout = request->timeout;
    sandbox->request.session.asked.cpu_time = request->cpu_time;
    result->is_session = request->session.wanted;
    result->is_call = request->tool != NULL;
    if (request->session.resumes)
        snprintf(result->id, sizeof(result->id), "%s", request->session.resumes->id);
    return sandbox;
}

void sandbox_free(struct sandbox **freed)
{
    SCOPED_FREE struct sandbox *sandbox = TAKE(*freed);

    if (!sandbox)
        return;
    admission_free(&sandbox->admission);
    link_close(&sandbox->own_watch);
    policy_free(&sandbox->session_policy);
    json_release(&sandbox->spec);
    json_release(&sandbox->end_report);
    json_release(&sandbox->volumes);
    json_release(&sandbox->secret_uses);
    manifest_free(&sandbox->baseline);
    baseline_close(&sandbox->copied_in);
    sandbox_command_free(&sandbox->command);
    image_close(&sandbox->image);
    approval_request_free(sandbox);
    buffer_free(&sandbox->input);
    json_release(&sandbox->host_files.paths);
    buffer_free(&sandbox->host_files.input);
    env_files_free(&sandbox->host_files.env);
    audit_context_close(&sandbox->audit);
}

void sandbox_refuse(struct sandbox *sandbox, const struct error *err)
{
    sandbox->refusal = *err;
}

json_object *sandbox_spec(const struct sandbox *sandbox)
{
    return sandbox->spec;
}

void sandbox_await_answer(const struct sandbox *sandbox)
{
    admit_await_answer(sandbox);
}

/* A stored run keeps its answer for as long as a later process may need it. */
static void remove_approval(const struct sandbox *sandbox)
{
    if (sandbox->request.stored.is_repeat || sandbox->approved)
        approval_remove(sandbox->result->id);
}

static int write_spec(struct sandbox *sandbox, struct error *err)
{
    /* With a policy this is not news: it lists this engine, so its operator expects it. */
    if (sandbox->choice.fell_back && !sandbox->request.policy)
        sandbox->result->fallback = sandbox->choice.reason;
    sandbox_prepare_reports(sandbox);
    sandbox->spec = spec_new(sandbox, err);
    return sandbox->spec ? SANDBOX_ADMITTED : -1;
}

static int decide(struct sandbox *sandbox, struct error *err)
{
    if (audit_context_join(&sandbox->audit, &sandbox->request, sandbox->result->id, err) < 0)
        return -1;
    policy_input_read_host_files(sandbox);
    if (audit_context_record_request(&sandbox->audit, &sandbox->request, err) < 0 ||
        admit(sandbox, err) < 0)
        return -1;
    if (sandbox->request.dry_run) {
        sandbox->result->status = STATUS_ALLOWED;
        return SANDBOX_RECORDED;
    }
    if (sandbox->admission)
        return SANDBOX_AWAITING_APPROVAL;
    remove_approval(sandbox);
    return write_spec(sandbox, err);
}

static int await_approval(struct sandbox *sandbox, struct error *err)
{
    return admit_once_approved(sandbox, err) < 0 ? -1 : write_spec(sandbox, err);
}

static int record_start(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_result *result = sandbox->result;

    if (audit_context_add_files(&sandbox->audit, "in", result->inputs, result->input_count, err) <
            0 ||
        admit_copied_inputs(sandbox, err) < 0)
        return -1;
    json_object *details = json_new_object();
    json_set_text(details, "engine", result->engine);
    json_set_text(details, "start", result->start);
    sandbox_result_set_confinement(result, details);
    json_set_text(details, "image", result->image);
    json_set_text(details, "image_digest", result->image_digest);
    json_set(details, "command", json_new_text_array(sandbox->command.argv));
    if (sandbox->volumes)
        json_set(details, "volumes", json_copy(sandbox->volumes));
    if (sandbox->request.session.origin)
        json_set_flag(details, "disk_only", sandbox->request.session.origin->disk_only);
    if (sandbox->request.session.by)
        json_set(details, "by", json_copy(sandbox->request.session.by));
    return audit_context_write(&sandbox->audit, "start", details, err);
}

static int start(struct sandbox *sandbox, struct error *err)
{
    remove_approval(sandbox);
    if (sandbox_start(sandbox, err) < 0 || sandbox_copy_in(sandbox, err) < 0 ||
        record_start(sandbox, err) < 0)
        return -1;
    if (sandbox->request.session.wanted)
        return sandbox_detach(sandbox, err) < 0 ? -1 : SANDBOX_DONE;

    SCOPED_JSON json_object *request = json_new_object();
    json_set(request, "command", json_new_text_array(sandbox->command.argv));
    if (build_mounts_make(sandbox, request, err) < 0)
        return -1;
    sandbox->result->may_have_run = true;
    if (process_start(&sandbox->client, TAKE(request), &sandbox->request.io, sandbox->audit.streams,
                      sandbox->result, err) < 0)
        return -1;
    return SANDBOX_STARTED;
}

static int follow(struct sandbox *sandbox, struct error *err)
{
    if (process_follow(sandbox->result, err) < 0 ||
        (sandbox->tool && tool_call_check_output(sandbox, err) < 0) ||
        sandbox_copy_out(sandbox, err) < 0 || sandbox_save_layer(sandbox, err) < 0 ||
        volume_mounts_finish(sandbox, err) < 0)
        return -1;
    return SANDBOX_RECORDED;
}

/* Tells a cancellation from a failure. A run's supervisor knows who has killed it. */
static void note_cancellation(struct sandbox *sandbox)
{
    struct sandbox_result *result = sandbox->result;
    json_object *by = sandbox->request.cancelled_by ? *sandbox->request.cancelled_by : NULL;
    const char *reason = json_get_text(sandbox->end_report, "reason");

    if (result->status != STATUS_ERROR || result->error.code != ERROR_INTERRUPTED ||
        !(by || (reason && !strcmp(reason, "killed"))))
        return;
    result->status = STATUS_CANCELLED;
    result->cancelled_by = json_copy(by ? by : spec_part(sandbox->end_report, "by"));
}

/* Ends the sandbox, and takes from its end report what its command's exit would have said. */
static void note_failure(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_result *result = sandbox->result;

    sandbox_explain(sandbox, err);
    process_fail(result, sandbox->failure, err);
    sandbox_note_uncopied(sandbox);
    /* A server tells its client that nothing ran, and to try again. But a session that has failed
     * to start may have been resumed, with its commands running. */
    if (sandbox->request.key_id && !result->may_have_run &&
        (!result->is_session || sandbox->refusal.code))
        admit_withdraw(sandbox);
    /* A server answers before the teardown, and its client may want the volumes at once. */
    if (result->may_have_run)
        (void)!volume_mounts_finish(sandbox, &(struct error){0});
    if (!result->may_have_run || result->process.ended_at || sandbox->request.within)
        return;
    shutdown(sandbox->supervisor->lifeline.fd, SHUT_WR);
    if (sandbox_await_end(sandbox, END_REPORT_TIMEOUT))
        process_read_usage(result, sandbox->end_report);
}

static void record_result(struct sandbox *sandbox)
{
    struct sandbox_result *result = sandbox->result;
    struct error err;

    result->finished_at = clock_now();
    note_cancellation(sandbox);
    if (sandbox->request.within)
        return;
    if (sandbox->entry.folder >= 0)
        result->totals = usage_file_totals(sandbox->entry.folder);
    if (sandbox->audit.context && audit_context_write_result(&sandbox->audit, result, &err) < 0)
        sandbox->unrecorded = err;
    else if (sandbox->entry.folder >= 0)
        store_hide(sandbox->entry.folder);
}

/* The VM is destroyed even if recording has failed. */
static void tear_down(struct sandbox *sandbox)
{
    struct sandbox_result *result = sandbox->result;
    struct error *unrecorded = &sandbox->unrecorded;
    const bool had_vm = result->start && !sandbox->request.within;
    struct error err;

    if (sandbox->supervisor)
        supervisor_destroy(sandbox->supervisor);
    store_remove(&sandbox->entry);
    if (!had_vm)
        remove_approval(sandbox);
    if (had_vm && !unrecorded->code &&
        audit_context_write(&sandbox->audit, "teardown", NULL, &err) < 0)
        *unrecorded = err;
    if (process_deliver(&result->process, sandbox->request.cancel, &err) < 0)
        sandbox_result_fail(result, STATUS_ERROR, &err);
    if (sandbox->tool)
        tool_call_withhold(sandbox);
    if (unrecorded->code && (sandbox->result->may_have_run || sandbox_result_is_ok(result))) {
        if (sandbox->result->may_have_run)
            error_prefix(unrecorded, "the command ran, but its end is not on record");
        sandbox_result_fail(result, STATUS_ERROR, unrecorded);
        result->is_unrecorded = true;
    }
}

enum sandbox_stage sandbox_advance(struct sandbox *sandbox)
{
    /* For each stage: the step in a new VM, and the step within a session. */
    static sandbox_step *const steps[][2] = {
        [SANDBOX_NEW] = {decide, exec_enter},
        [SANDBOX_AWAITING_APPROVAL] = {await_approval},
        [SANDBOX_ADMITTED] = {start, exec_start},
        [SANDBOX_STARTED] = {follow, exec_follow},
    };
    const struct process_io *io = &sandbox->request.io;
    struct error err = sandbox->refusal;

    if (sandbox->stage < SANDBOX_RECORDED) {
        const int reached =
            err.code ? -1 : steps[sandbox->stage][sandbox->request.within != NULL](sandbox, &err);
        if (reached >= 0 && reached != SANDBOX_RECORDED)
            return sandbox->stage = (enum sandbox_stage)reached;
        if (reached < 0)
            note_failure(sandbox, &err);
        record_result(sandbox);
        /* With no stream left to deliver, the caller need not wait for the teardown. */
        if (!sandbox->unrecorded.code && io->outputs[0] < 0 && io->outputs[1] < 0) {
            if (sandbox->tool)
                tool_call_withhold(sandbox);
            return sandbox->stage = SANDBOX_RECORDED;
        }
    }
    if (sandbox->stage != SANDBOX_DONE)
        tear_down(sandbox);
    return sandbox->stage = SANDBOX_DONE;
}
