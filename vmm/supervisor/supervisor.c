#include "vmm/supervisor/supervisor.h"

#include <signal.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/changes.h"
#include "vmm/copy/collisions.h"
#include "vmm/supervisor/admission.h"
#include "vmm/supervisor/approval_request.h"
#include "vmm/supervisor/policy_input.h"
#include "vmm/supervisor/pool.h"
#include "vmm/supervisor/session_state.h"
#include "vmm/supervisor/tool_call.h"

/* Long enough for an emulated guest that is short of memory, on a busy host. */
#define SILENCE_MAX (15 * SECOND)
/* A layer has a header for each file, and holds a renamed folder of the image whole. */
#define LAYER_SIZE_FACTOR 2

static void task_close(struct task *task)
{
    egress_free(&task->egress);
    guest_close(&task->guest);
    manifest_free(&task->baseline);
    task_command_free(&task->command);
    warm_up_free(&task->warm_up);
    image_close(&task->image);
    consent_free(task);
    buffer_free(&task->input);
    buffer_free(&task->input_file.content);
    trail_close(&task->trail);
}

static int prepare_reports(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    struct sandbox_result *result = task->result;

    result->inputs = calloc(request->input_count + 1, sizeof(*result->inputs));
    result->outputs = calloc(request->output_count + 1, sizeof(*result->outputs));
    if (!result->inputs || !result->outputs)
        return fail_memory(err);
    result->input_count = request->input_count;
    result->output_count = request->output_count + (request->changes != NULL);
    return 0;
}

struct vm_spec task_vm_spec(const struct task *task)
{
    const struct sandbox_request *request = &task->request;
    const bool may_save = request->session && (!request->policy || request->policy->snapshots.max);

    return (struct vm_spec){.shape = request->shape,
                            .root = task->image.root,
                            .root_digest = task->image.digest,
                            .allow_weak_jail = request->allow_weak_jail,
                            .cold = request->cold,
                            .may_idle = request->session != NULL,
                            .can_save = may_save && engine_can_save(task->choice.engine),
                            .snapshot = request->origin ? &request->origin->file : NULL};
}

static bool is_python(const char *program)
{
    return !strncmp(basename(program), "python", strlen("python"));
}

static int start_vm(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    struct vm_spec spec = task_vm_spec(task);

    /* What a warm-up writes must not become part of a new image. */
    if (request->layer < 0 && warm_up_plan(&task->warm_up, task->choice.engine, &task->image,
                                           request->session != NULL, &spec, err) < 0)
        return -1;
    spec.expects_python =
        request->session ? task->warm_up.has_kernel : is_python(task->command.argv[0]);
    /* A policy that has come this far lists the engine, so its operator knows. */
    if (task->choice.fell_back && !request->policy && request->on_fallback)
        request->on_fallback(request->context, &task->choice.reason);
    if (request->before_vm && request->before_vm(request->context, err) < 0)
        return -1;
    task->vm = pool_take(request->pool, task->choice.engine, &spec, &task->guest);
    const bool pooled = task->vm != NULL;
    spec.cancel = &request->cancel; /* only now, as the pool keeps a copy of the spec */
    if (!pooled && !(task->vm = vm_start(task->choice.engine, &spec, err)))
        return -1;
    task->result->start = pooled ? "pool" : vm_start_kind(task->vm);
    task->result->confinement = *vm_confinement(task->vm);
    if (request->policy &&
        confinement_require(&task->result->confinement, request->policy->jail, err) < 0)
        return -1;
    /* The decision reaches the disk while the VM comes up, and before it is told anything. */
    if (audit_sync(&task->trail.log, err) < 0)
        return -1;
    return guest_open(&task->guest, task->vm, request->cancel, err);
}

static int copy_in(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    struct copier copier = task_copier(task);
    char path[PATH_MAX];

    for (size_t i = 0; i < request->input_count; i++) {
        struct copy_report *report = &task->result->inputs[i];

        report->place = &request->inputs[i];
        if (task_command_path(&task->command, report->place->guest, path, err) < 0 ||
            files_put(&copier, report->place, path, &report->manifest, err) < 0)
            return fail_within(err, "cannot copy %s to %s in the guest", report->place->host,
                               report->place->guest);
    }
    if (collisions_check_inputs(task->result->inputs, request->input_count, err) < 0)
        return -1;
    if (request->changes &&
        (task_command_path(&task->command, request->changes->guest, path, err) < 0 ||
         changes_begin(&copier, path, &task->baseline, err) < 0))
        return fail_within(err, "cannot watch %s for changes", request->changes->guest);
    return 0;
}

static int record_start(struct task *task, struct error *err)
{
    const struct sandbox_result *result = task->result;

    if (trail_add_files(&task->trail, "in", result->inputs, result->input_count, err) < 0 ||
        admit_copied_inputs(task, err) < 0)
        return -1;
    json_object *details = json_new_object();
    json_set_text(details, "engine", result->engine);
    json_set_text(details, "start", result->start);
    confinement_report(&result->confinement, details);
    json_set_text(details, "image", result->image);
    json_set_text(details, "image_digest", result->image_digest);
    json_set(details, "command", json_new_text_array(task->command.argv));
    return trail_write(&task->trail, "start", details, err);
}

int task_open_egress(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    const struct egress_spec spec = {request, &task->trail, task->image.digest, request->timeout};

    if (egress_start(&task->egress, &spec, &task->guest, err) < 0)
        return -1;
    return task_command_add_env(&task->command, request, &task->image, task->egress.env, err);
}

/* If egress ended early the task has failed, but its files still come back. */
static void close_egress(struct task *task)
{
    struct error err;

    if (egress_stop(&task->egress, &task->result->denials, &err) < 0 && !task->result->error.code)
        sandbox_result_fail(task->result, STATUS_ERROR, &err);
}

static void witness(void *context, int stream, const void *data, size_t size)
{
    struct task *task = context;

    trail_witness(&task->trail, stream, data, size);
}

static int64_t cpu_used(void *context)
{
    struct task *task = context;

    return vm_usage(task->vm).cpu_time - task->cpu_before;
}

static void announce_start(void *context)
{
    const struct task *task = context;

    if (task->request.on_start)
        task->request.on_start(task->request.context);
}

static enum sandbox_status judge(const struct process_outcome *outcome)
{
    /* A shell reports a child that was killed as 128 plus the signal. */
    bool killed = outcome->signal == SIGKILL || outcome->exit_code == 128 + SIGKILL;

    if (outcome->limit != LIMIT_NONE)
        return STATUS_TIMED_OUT;
    if (killed && outcome->oom_kills > 0)
        return STATUS_OUT_OF_MEMORY;
    return outcome->signal ? STATUS_SIGNALED : STATUS_EXITED;
}

static int run_command(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    struct sandbox_result *result = task->result;
    const struct process_spec spec = {
        .command = task->command.argv,
        .env = task->command.env,
        .workdir = task->command.workdir,
        .make_workdir = task->command.make_workdir,
        .user = task->command.user,
        .io = request->io,
        .timeout = request->timeout,
        .cpu_time = request->cpu_time,
        .cpus = request->shape.cpus,
        .cpu_used = cpu_used,
        .silence_max = SILENCE_MAX,
        .on_start = announce_start,
        .tap = witness,
        .context = task,
    };

    if (request->session)
        return session_serve(task, err);
    task->cpu_before = vm_usage(task->vm).cpu_time;
    task->guest.task_started = true;
    if (process_request(&task->guest.control, &spec, err) < 0 ||
        guest_confirm(&task->guest, err) < 0)
        return -1;
    int status = process_follow(&task->guest.control, &spec, &result->process, err);
    result->usage = vm_usage(task->vm);
    result->usage.cpu_time = MAX(result->usage.cpu_time - task->cpu_before, 0);
    /* Whatever a guest does after it was stopped for a limit, that limit is how it ended. */
    if (status < 0 && result->process.limit != LIMIT_NONE && !strncmp(err->code, "guest_", 6))
        status = 0;
    if (status == 0)
        result->status = judge(&result->process);
    return status;
}

static int fetch(struct task *task, struct copier *copier, struct copy_report *report,
                 struct error *err)
{
    char path[PATH_MAX];

    if (task_command_path(&task->command, report->place->guest, path, err) < 0)
        return -1;
    /* As the policy judged it: in the guest, ".." after a link would lead somewhere else. */
    if (task->tool && !pathname_fold(TOOL_WORKDIR, report->place->guest, path))
        return fail_errno(err, "cannot find it");
    if (report->place == task->request.changes)
        return changes_collect(copier, path, report->place, &task->baseline, &report->manifest,
                               &task->result->changes, err);
    return files_get(copier, path, report->place, NULL, &report->manifest, err);
}

/* Returns all that it can. A file that is missing fails the task only if nothing else has, but a
 * VM that the host's own failure has ended always does. */
static int copy_out(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    struct sandbox_result *result = task->result;
    struct copier copier = task_copier(task);
    const struct error *first = NULL;
    bool hopeless = false;
    bool host_failed = false;

    copier.run_failed = !sandbox_result_is_ok(result);
    copier.earlier = result->outputs;
    for (size_t i = 0; i < result->output_count; i++) {
        struct copy_report *report = &result->outputs[i];

        report->place = i < request->output_count ? &request->outputs[i] : request->changes;
        copier.earlier_count = i;
        if (!hopeless) {
            if (fetch(task, &copier, report, err) == 0 ||
                (report->place->carried.optional && !strcmp(err->code, "output_missing")))
                continue;
            if (!strcmp(err->code, "interrupted"))
                return -1;
            hopeless = guest_is_lost(err);
            guest_explain(&task->guest, err);
            host_failed = hopeless && !guest_is_lost(err);
        }
        report->error = *err;
        error_prefix(&report->error, "cannot copy %s out to %s", report->place->guest,
                     report->place->host);
        first = first ? first : &report->error;
        if (host_failed && result->status != STATUS_ERROR)
            sandbox_result_fail(result, STATUS_ERROR, &report->error);
    }
    if (first && sandbox_result_is_ok(result))
        sandbox_result_fail(result, STATUS_ERROR, first);
    return 0;
}

static int keep_layer(struct task *task, struct error *err)
{
    struct copier copier = task_copier(task);

    copier.budget.limit *= LAYER_SIZE_FACTOR;
    if (task->request.layer < 0 || !sandbox_result_is_ok(task->result))
        return 0;
    SCOPED_JSON json_object *lent = json_new_array();
    for (size_t i = 0; i < task->result->input_count; i++) {
        struct copy_report *input = &task->result->inputs[i];
        if (!input->place->lent)
            continue;
        json_append_text(lent, input->manifest.root);
        skip_list_add(&input->manifest.skipped, "", SKIP_LENT);
    }
    if (files_get_layer(&copier, task->request.layer, lent, err) == 0)
        return 0;
    return fail_within(err, "cannot keep the command's changes");
}

/* A file of an earlier run must not pass for the output of one that never got to its copies. */
static void note_uncopied_outputs(struct task *task)
{
    for (size_t i = 0; task->result->process.started_at && i < task->request.output_count; i++) {
        struct copy_report *report = &task->result->outputs[i];

        if (report->place || !place_holds_file(&task->request.outputs[i]))
            continue;
        report->place = &task->request.outputs[i];
        skip_list_add(&report->manifest.skipped, "", SKIP_NOT_COPIED);
    }
}

static bool is_spawn_failure(const struct error *err)
{
    return !strcmp(err->code, "command_not_found") || !strcmp(err->code, "not_executable") ||
           !strcmp(err->code, "bad_workdir") || !strcmp(err->code, "bad_user");
}

static int perform(struct task *task, struct error *err)
{
    if (trail_join(&task->trail, &task->request, task->result->id, err) < 0)
        return -1;
    survey_read_input_file(task);
    if (trail_record_request(&task->trail, &task->request, err) < 0 || admit(task, err) < 0)
        return -1;
    if (task->request.dry_run) {
        task->result->status = STATUS_ALLOWED;
        return 0;
    }
    if (prepare_reports(task, err) < 0 || start_vm(task, err) < 0 || copy_in(task, err) < 0 ||
        record_start(task, err) < 0 || task_open_egress(task, err) < 0 ||
        run_command(task, err) < 0)
        return -1;
    close_egress(task);
    if ((task->tool && tool_call_check_output(task, err) < 0) || copy_out(task, err) < 0)
        return -1;
    return keep_layer(task, err);
}

/* Destroys the VM, whether or not that can be recorded. */
static int record_end(struct task *task, struct error *err)
{
    const struct sandbox_request *request = &task->request;
    const bool had_vm = task->vm != NULL;
    /* With no stream left to deliver, the caller need not wait for the teardown. */
    const bool answers_first =
        request->on_result && request->io.outputs[0] < 0 && request->io.outputs[1] < 0;

    if (!answers_first)
        vm_kill(task->vm);
    int status = task->trail.context ? trail_write_result(&task->trail, task->result, err) : 0;
    if (status == 0 && answers_first) {
        if (task->tool)
            tool_call_withhold(task);
        request->on_result(request->context);
    }
    vm_destroy(&task->vm);
    return status == 0 && had_vm ? trail_write(&task->trail, "teardown", NULL, err) : status;
}

void sandbox_run(const struct sandbox_request *request, struct sandbox_result *result)
{
    SCOPED(task_close)
    struct task task = {.request = *request,
                        .result = result,
                        .trail = TRAIL_NONE,
                        .failure = STATUS_ERROR,
                        .image = IMAGE_NONE,
                        .guest = GUEST_NONE};
    struct error err = {0};

    result->is_session = request->session != NULL;
    result->is_call = request->tool != NULL;
    if (perform(&task, &err) < 0) {
        bool unborn = !result->process.started_at && is_spawn_failure(&err);
        guest_explain(&task.guest, &err);
        sandbox_result_fail(result, unborn ? STATUS_SPAWN_FAILED : task.failure, &err);
        note_uncopied_outputs(&task);
    }
    close_egress(&task);
    result->finished_at = clock_now();
    int recorded = record_end(&task, &err);
    struct error undelivered;
    if (process_deliver(&result->process, request->cancel, &undelivered) < 0)
        sandbox_result_fail(result, STATUS_ERROR, &undelivered);
    if (task.tool)
        tool_call_withhold(&task);
    if (recorded < 0 && (task.guest.task_started || sandbox_result_is_ok(result))) {
        if (task.guest.task_started)
            error_prefix(&err, "the task ran, but its end is not on record");
        sandbox_result_fail(result, STATUS_ERROR, &err);
    }
}
