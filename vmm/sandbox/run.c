#include "vmm/sandbox/run.h"

#include <signal.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/changes.h"
#include "vmm/copy/collisions.h"
#include "vmm/sandbox/admission.h"
#include "vmm/sandbox/approval_request.h"
#include "vmm/sandbox/policy_input.h"
#include "vmm/server/pool.h"
#include "vmm/supervisor/session_state.h"
#include "vmm/sandbox/tool_call.h"

/* Long enough for an emulated guest that is short of memory, on a busy host. */
#define SILENCE_MAX (15 * SECOND)
/* A layer can exceed the disk's size: it has a header for each file, and a full copy of each image
 * folder that was renamed. */
#define LAYER_SIZE_FACTOR 2

static void sandbox_close(struct sandbox *sandbox)
{
    egress_free(&sandbox->egress);
    guest_close(&sandbox->guest);
    manifest_free(&sandbox->baseline);
    sandbox_command_free(&sandbox->command);
    warm_up_free(&sandbox->warm_up);
    image_close(&sandbox->image);
    approval_request_free(sandbox);
    buffer_free(&sandbox->input);
    buffer_free(&sandbox->input_file.content);
    audit_context_close(&sandbox->audit);
}

static int prepare_reports(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;

    result->inputs = calloc(request->input_count + 1, sizeof(*result->inputs));
    result->outputs = calloc(request->output_count + 1, sizeof(*result->outputs));
    if (!result->inputs || !result->outputs)
        return fail_memory(err);
    result->input_count = request->input_count;
    result->output_count = request->output_count + (request->changes != NULL);
    return 0;
}

struct vm_spec sandbox_vm_spec(const struct sandbox *sandbox)
{
    const struct sandbox_request *request = &sandbox->request;
    const bool may_save = request->session && (!request->policy || request->policy->snapshots.max);

    return (struct vm_spec){.vm_size = request->vm_size,
                            .root = sandbox->image.root,
                            .root_digest = sandbox->image.digest,
                            .allow_weak_jail = request->allow_weak_jail,
                            .cold = request->cold,
                            .may_idle = request->session != NULL,
                            .can_save = may_save && engine_can_save(sandbox->choice.engine),
                            .snapshot = request->origin ? &request->origin->file : NULL};
}

static bool is_python(const char *program)
{
    return !strncmp(basename(program), "python", strlen("python"));
}

static int start_vm(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct vm_spec spec = sandbox_vm_spec(sandbox);

    /* What a warm-up writes must not become part of a new image. */
    if (request->layer < 0 &&
        warm_up_plan(&sandbox->warm_up, sandbox->choice.engine, &sandbox->image,
                     request->session != NULL, &spec, err) < 0)
        return -1;
    spec.expects_python =
        request->session ? sandbox->warm_up.has_interpreter : is_python(sandbox->command.argv[0]);
    /* With a policy there is no warning: it lists this engine, so its operator expects it. */
    if (sandbox->choice.fell_back && !request->policy && request->on_fallback)
        request->on_fallback(request->context, &sandbox->choice.reason);
    if (request->before_vm && request->before_vm(request->context, err) < 0)
        return -1;
    sandbox->vm = pool_take(request->pool, sandbox->choice.engine, &spec, &sandbox->guest);
    const bool pooled = sandbox->vm != NULL;
    /* Set only after pool_take(), because the pool keeps a copy of the spec. */
    spec.cancel = &request->cancel;
    if (!pooled && !(sandbox->vm = vm_start(sandbox->choice.engine, &spec, err)))
        return -1;
    sandbox->result->start = pooled ? "pool" : vm_start_kind(sandbox->vm);
    sandbox->result->confinement = *vm_confinement(sandbox->vm);
    if (request->policy &&
        confinement_require(&sandbox->result->confinement, request->policy->jail, err) < 0)
        return -1;
    /* Sync the decision to disk while the VM boots, and before the guest is sent anything. */
    if (audit_sync(&sandbox->audit.log, err) < 0)
        return -1;
    return guest_open(&sandbox->guest, sandbox->vm, request->cancel, err);
}

static int copy_in(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct copier copier = sandbox_copier(sandbox);
    char path[PATH_MAX];

    for (size_t i = 0; i < request->input_count; i++) {
        struct copy_report *report = &sandbox->result->inputs[i];

        report->copy_path = &request->inputs[i];
        if (sandbox_command_path(&sandbox->command, report->copy_path->guest, path, err) < 0 ||
            files_put(&copier, report->copy_path, path, &report->manifest, err) < 0)
            return fail_within(err, "cannot copy %s to %s in the guest", report->copy_path->host,
                               report->copy_path->guest);
    }
    if (collisions_check_inputs(sandbox->result->inputs, request->input_count, err) < 0)
        return -1;
    if (request->changes &&
        (sandbox_command_path(&sandbox->command, request->changes->guest, path, err) < 0 ||
         changes_begin(&copier, path, &sandbox->baseline, err) < 0))
        return fail_within(err, "cannot watch %s for changes", request->changes->guest);
    return 0;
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
    confinement_report(&result->confinement, details);
    json_set_text(details, "image", result->image);
    json_set_text(details, "image_digest", result->image_digest);
    json_set(details, "command", json_new_text_array(sandbox->command.argv));
    return audit_context_write(&sandbox->audit, "start", details, err);
}

int sandbox_open_egress(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const struct egress_spec spec = {request, &sandbox->audit, sandbox->image.digest,
                                     request->timeout};

    if (egress_start(&sandbox->egress, &spec, &sandbox->guest, err) < 0)
        return -1;
    return sandbox_command_add_env(&sandbox->command, request, &sandbox->image, sandbox->egress.env,
                                   err);
}

/* If egress ended early the run fails, but its output files are still copied back. */
static void close_egress(struct sandbox *sandbox)
{
    struct error err;

    if (egress_stop(&sandbox->egress, &sandbox->result->denials, &err) < 0 &&
        !sandbox->result->error.code)
        sandbox_result_fail(sandbox->result, STATUS_ERROR, &err);
}

static void hash_stream(void *context, int stream, const void *data, size_t size)
{
    struct sandbox *sandbox = context;

    audit_context_hash_stream(&sandbox->audit, stream, data, size);
}

static int64_t cpu_used(void *context)
{
    struct sandbox *sandbox = context;

    return vm_usage(sandbox->vm).cpu_time - sandbox->cpu_before;
}

static void announce_start(void *context)
{
    const struct sandbox *sandbox = context;

    if (sandbox->request.on_start)
        sandbox->request.on_start(sandbox->request.context);
}

static enum sandbox_status status_of_outcome(const struct process_outcome *outcome)
{
    /* A shell reports a child that was killed as 128 plus the signal. */
    bool killed = outcome->signal == SIGKILL || outcome->exit_code == 128 + SIGKILL;

    if (outcome->limit != LIMIT_NONE)
        return STATUS_TIMED_OUT;
    if (killed && outcome->oom_kills > 0)
        return STATUS_OUT_OF_MEMORY;
    return outcome->signal ? STATUS_SIGNALED : STATUS_EXITED;
}

static bool is_guest_failure(const struct error *err)
{
    return guest_is_lost(err) || err->code == ERROR_GUEST_PROTOCOL ||
           err->code == ERROR_GUEST_ERROR;
}

static int run_command(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;
    const struct process_spec spec = {
        .command = sandbox->command.argv,
        .env = sandbox->command.env,
        .workdir = sandbox->command.workdir,
        .make_workdir = sandbox->command.make_workdir,
        .user = sandbox->command.user,
        .io = request->io,
        .timeout = request->timeout,
        .cpu_time = request->cpu_time,
        .cpus = request->vm_size.cpus,
        .cpu_used = cpu_used,
        .silence_max = SILENCE_MAX,
        .on_start = announce_start,
        .tap = hash_stream,
        .context = sandbox,
    };

    if (request->session)
        return session_serve(sandbox, err);
    sandbox->cpu_before = vm_usage(sandbox->vm).cpu_time;
    sandbox->guest.command_started = true;
    if (process_request(&sandbox->guest.control, &spec, err) < 0 ||
        guest_confirm(&sandbox->guest, err) < 0)
        return -1;
    int status = process_follow(&sandbox->guest.control, &spec, &result->process, err);
    result->usage = vm_usage(sandbox->vm);
    result->usage.cpu_time = MAX(result->usage.cpu_time - sandbox->cpu_before, 0);
    /* Once a limit has stopped the command, report that limit, even if the guest then fails. */
    if (status < 0 && result->process.limit != LIMIT_NONE && is_guest_failure(err))
        status = 0;
    if (status == 0)
        result->status = status_of_outcome(&result->process);
    return status;
}

static int copy_out_one(struct sandbox *sandbox, struct copier *copier, struct copy_report *report,
                        struct error *err)
{
    char path[PATH_MAX];

    if (sandbox_command_path(&sandbox->command, report->copy_path->guest, path, err) < 0)
        return -1;
    /* Fold the path as the policy did. In the guest, ".." after a link would lead elsewhere. */
    if (sandbox->tool && !pathname_fold(TOOL_WORKDIR, report->copy_path->guest, path))
        return fail_errno(err, "cannot find it");
    if (report->copy_path == sandbox->request.changes)
        return changes_collect(copier, path, report->copy_path, &sandbox->baseline,
                               &report->manifest, &sandbox->result->changes, err);
    return files_get(copier, path, report->copy_path, NULL, &report->manifest, err);
}

/* Copies back as many outputs as it can. A failed copy fails the run only if nothing else has. The
 * exception is a host failure that ended the VM, which always becomes the run's error. */
static int copy_out(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;
    struct copier copier = sandbox_copier(sandbox);
    const struct error *first = NULL;
    bool guest_gone = false;
    bool host_failed = false;

    copier.run_failed = !sandbox_result_is_ok(result);
    copier.earlier = result->outputs;
    for (size_t i = 0; i < result->output_count; i++) {
        struct copy_report *report = &result->outputs[i];

        report->copy_path = i < request->output_count ? &request->outputs[i] : request->changes;
        copier.earlier_count = i;
        if (!guest_gone) {
            if (copy_out_one(sandbox, &copier, report, err) == 0 ||
                (report->copy_path->inline_file.optional && err->code == ERROR_OUTPUT_MISSING))
                continue;
            if (err->code == ERROR_INTERRUPTED)
                return -1;
            guest_gone = guest_is_lost(err);
            guest_explain(&sandbox->guest, err);
            host_failed = guest_gone && !guest_is_lost(err);
        }
        report->error = *err;
        error_prefix(&report->error, "cannot copy %s out to %s", report->copy_path->guest,
                     report->copy_path->host);
        first = first ? first : &report->error;
        if (host_failed && result->status != STATUS_ERROR)
            sandbox_result_fail(result, STATUS_ERROR, &report->error);
    }
    if (first && sandbox_result_is_ok(result))
        sandbox_result_fail(result, STATUS_ERROR, first);
    return 0;
}

static int save_layer(struct sandbox *sandbox, struct error *err)
{
    struct copier copier = sandbox_copier(sandbox);

    copier.budget.limit *= LAYER_SIZE_FACTOR;
    if (sandbox->request.layer < 0 || !sandbox_result_is_ok(sandbox->result))
        return 0;
    SCOPED_JSON json_object *lent = json_new_array();
    for (size_t i = 0; i < sandbox->result->input_count; i++) {
        struct copy_report *input = &sandbox->result->inputs[i];
        if (!input->copy_path->lent)
            continue;
        json_append_text(lent, input->manifest.root);
        skip_list_add(&input->manifest.skipped, "", SKIP_LENT);
    }
    if (files_get_layer(&copier, sandbox->request.layer, lent, err) == 0)
        return 0;
    return fail_within(err, "cannot keep the command's changes");
}

/* If the run ended before its copies, lists each output that already exists on the host as skipped.
 * Otherwise a file from an earlier run could be mistaken for this run's. */
static void note_uncopied_outputs(struct sandbox *sandbox)
{
    for (size_t i = 0; sandbox->result->process.started_at && i < sandbox->request.output_count;
         i++) {
        struct copy_report *report = &sandbox->result->outputs[i];

        if (report->copy_path || !copy_path_holds_file(&sandbox->request.outputs[i]))
            continue;
        report->copy_path = &sandbox->request.outputs[i];
        skip_list_add(&report->manifest.skipped, "", SKIP_NOT_COPIED);
    }
}

static bool is_spawn_failure(const struct error *err)
{
    return err->code == ERROR_COMMAND_NOT_FOUND || err->code == ERROR_NOT_EXECUTABLE ||
           err->code == ERROR_BAD_WORKDIR || err->code == ERROR_BAD_USER;
}

static int run_steps(struct sandbox *sandbox, struct error *err)
{
    if (audit_context_join(&sandbox->audit, &sandbox->request, sandbox->result->id, err) < 0)
        return -1;
    policy_input_read_input_file(sandbox);
    if (audit_context_record_request(&sandbox->audit, &sandbox->request, err) < 0 ||
        admit(sandbox, err) < 0)
        return -1;
    if (sandbox->request.dry_run) {
        sandbox->result->status = STATUS_ALLOWED;
        return 0;
    }
    if (prepare_reports(sandbox, err) < 0 || start_vm(sandbox, err) < 0 ||
        copy_in(sandbox, err) < 0 || record_start(sandbox, err) < 0 ||
        sandbox_open_egress(sandbox, err) < 0 || run_command(sandbox, err) < 0)
        return -1;
    close_egress(sandbox);
    if ((sandbox->tool && tool_call_check_output(sandbox, err) < 0) || copy_out(sandbox, err) < 0)
        return -1;
    return save_layer(sandbox, err);
}

/* Records the result and destroys the VM. The VM is destroyed even if recording fails. */
static int record_end(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const bool had_vm = sandbox->vm != NULL;
    /* With no stream left to deliver, the caller need not wait for the teardown. */
    const bool result_before_teardown =
        request->on_result && request->io.outputs[0] < 0 && request->io.outputs[1] < 0;

    if (!result_before_teardown)
        vm_kill(sandbox->vm);
    int status = sandbox->audit.context
                     ? audit_context_write_result(&sandbox->audit, sandbox->result, err)
                     : 0;
    if (status == 0 && result_before_teardown) {
        if (sandbox->tool)
            tool_call_withhold(sandbox);
        request->on_result(request->context);
    }
    vm_destroy(&sandbox->vm);
    return status == 0 && had_vm ? audit_context_write(&sandbox->audit, "teardown", NULL, err)
                                 : status;
}

void sandbox_run(const struct sandbox_request *request, struct sandbox_result *result)
{
    SCOPED(sandbox_close)
    struct sandbox sandbox = {.request = *request,
                              .result = result,
                              .audit = AUDIT_CONTEXT_NONE,
                              .failure = STATUS_ERROR,
                              .image = IMAGE_NONE,
                              .guest = GUEST_NONE};
    struct error err = {0};

    result->is_session = request->session != NULL;
    result->is_call = request->tool != NULL;
    if (run_steps(&sandbox, &err) < 0) {
        bool spawn_failed = !result->process.started_at && is_spawn_failure(&err);
        guest_explain(&sandbox.guest, &err);
        sandbox_result_fail(result, spawn_failed ? STATUS_SPAWN_FAILED : sandbox.failure, &err);
        note_uncopied_outputs(&sandbox);
    }
    close_egress(&sandbox);
    result->finished_at = clock_now();
    int recorded = record_end(&sandbox, &err);
    struct error undelivered;
    if (process_deliver(&result->process, request->cancel, &undelivered) < 0)
        sandbox_result_fail(result, STATUS_ERROR, &undelivered);
    if (sandbox.tool)
        tool_call_withhold(&sandbox);
    if (recorded < 0 && (sandbox.guest.command_started || sandbox_result_is_ok(result))) {
        if (sandbox.guest.command_started)
            error_prefix(&err, "the task ran, but its end is not on record");
        sandbox_result_fail(result, STATUS_ERROR, &err);
    }
}
