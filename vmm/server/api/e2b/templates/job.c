#include "vmm/server/api/e2b/templates/job.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/image/build/build.h"
#include "vmm/image/hold.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/base.h"
#include "vmm/server/api/e2b/templates/start.h"
#include "vmm/server/api/e2b/templates/steps.h"
#include "vmm/server/api/e2b/templates/store.h"
#include "vmm/server/front.h"
#include "vmm/server/node.h"
#include "vmm/server/private_images.h"
#include "vmm/server/usage.h"

/* A step waits this long for its key to be within its quotas. */
#define QUOTA_WAIT (60 * SECOND)
#define QUOTA_RETRY_DELAY (1 * SECOND)

/* One call of the builder: for the steps, or to try the start command. */
struct pass {
    struct build_job *job;
    const struct image *base;
    const struct build_plan *plan;
    json_object *steps; /* E2B's; NULL while the start command is tried */
    unsigned step;      /* the one that the log has named */
};

static void begin_step(struct build_job *job, unsigned number)
{
    char name[16];

    snprintf(name, sizeof(name), "%u", number);
    build_log_begin_step(&job->log, number ? name : "base");
}

static void report(void *context, const struct build_event *event)
{
    struct pass *pass = context;
    struct build_log *log = &pass->job->log;
    const bool is_planned = event->line > 0 && event->line <= pass->plan->file.count;
    const unsigned step = is_planned ? pass->plan->step_of[event->line - 1] : 0;

    if (event->kind == BUILD_STEP_STARTED && step > pass->step) {
        SCOPED_FREE char *text = steps_describe(json_object_array_get_idx(pass->steps, step - 1));

        begin_step(pass->job, pass->step = step);
        build_log_say(log, "info", "[%u/%zu] %s", step, json_length(pass->steps), text);
    }
    if (event->kind == BUILD_OUTPUT)
        build_log_output(log, event->text, event->size);
    if (event->kind == BUILD_NOTICE)
        build_log_say(log, "warn", "%.*s", (int)event->size, event->text);
    if (event->kind == BUILD_STEP_ENDED && step > 0 && !strcmp(event->outcome, "cached"))
        build_log_say(log, "info", "[%u/%zu] CACHED", step, json_length(pass->steps));
}

static struct reservation *reserve(const struct build_job *job,
                                   const struct sandbox_request *request, struct error *err)
{
    const int64_t deadline = clock_now() + QUOTA_WAIT;

    for (;;) {
        struct reservation *reservation =
            capacity_enter(job->tenant, front_request_memory(request), err);

        if (reservation)
            capacity_promise(reservation);
        if (reservation || clock_now() > deadline ||
            (err->code != ERROR_QUOTA_EXCEEDED && err->code != ERROR_OVERLOADED) ||
            fd_wait(job->cancel, POLLIN, clock_now() + QUOTA_RETRY_DELAY) == 0)
            return reservation;
    }
}

static void run_sandbox(void *context, const struct sandbox_request *request,
                        struct sandbox_result *result)
{
    struct build_job *job = ((struct pass *)context)->job;
    SCOPED_RESERVATION struct reservation *reservation = NULL;
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    struct error err;

    node_tag(result->id);
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, &supervisor, result);
    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage == SANDBOX_ADMITTED && (reservation = reserve(job, request, &err)))
            front_provide_vm(sandbox, reservation, request->cancel, &supervisor);
        else if (stage == SANDBOX_ADMITTED)
            sandbox_refuse(sandbox, &err);
        else if (reservation)
            capacity_end_turn(reservation);
    }
    usage_end(result->id, result->totals);
}

static int open_base(void *context, const char *name, struct image *image, struct error *err)
{
    (void)name;
    return image_copy(image, ((struct pass *)context)->base, err) < 0 ? -1 : 1;
}

/* The builder's message names an instruction, which the client never saw. A command's failure is
 * worded as on E2B, since programs match on that. */
static void reword(const struct pass *pass, const struct sandbox_result *failed, struct error *err)
{
    json_object *step = pass->step ? json_object_array_get_idx(pass->steps, pass->step - 1) : NULL;
    const char *command = step ? steps_command(step) : NULL;
    const char *cause = err->message;
    int skipped = 0;

    sscanf(cause, "line %*u: %n", &skipped);
    memmove(err->message, cause + skipped, strlen(cause + skipped) + 1);
    if (!command)
        return;
    const char *user =
        json_text(json_object_array_get_idx(json_get(step, "args", json_type_array), 1));
    if (user && failed->error.code == ERROR_BAD_USER)
        error_set(err, ERROR_BAD_USER,
                  "command failed: unauthenticated: invalid username: '%.100s'", user);
    error_prefix(err, "failed to run command '%.300s'", command);
}

/* `timeout` is for each command, or 0 for the builder's. */
static int run_pass(struct pass *pass, int64_t timeout, struct build_result *result,
                    struct error *err)
{
    const struct build_job *job = pass->job;
    const char *id = json_get_text(job->build, "id");
    SCOPED_FREE char *template =
        text_format("mayfly.template=%s", json_get_text(job->template, "name"));
    SCOPED_FREE char *build = text_format("mayfly.template_build=%s", id);
    const char *const labels[] = {template, build, NULL};
    struct build_request request = {
        .name = id,
        .sandbox = front_request(job->tenant),
        .steps = &pass->plan->file,
        .image = template_image_options(job->tenant),
        .is_unnamed = true,
        .hooks = {report, run_sandbox, open_base, .context = pass},
    };

    request.sandbox.peer = job->peer;
    request.sandbox.labels = labels;
    request.sandbox.cancel = job->cancel;
    request.sandbox.timeout = timeout;
    request.sandbox.vm_size = spec_vm_size(job->build);
    request.sandbox.vm_size.disk = 0;
    request.sandbox.build.is_own_command = true;
    if (build_image(&request, result, err) == 0)
        return 0;
    reword(pass, &result->failed, err);
    return -1;
}

/* What the start command writes is not kept, since every sandbox runs it afresh. */
static int try_start(struct build_job *job, const struct image *image, bool no_cache,
                     struct error *err)
{
    const char *start = json_get_text(job->build, "start");
    const char *ready = json_get_text(job->build, "ready");
    const uint64_t ceiling = policy_ceiling(job->tenant->policy, NULL, LIMIT_OF_TIMEOUT);
    SCOPED_BUILD_PLAN struct build_plan plan = {.no_cache = no_cache};
    SCOPED_BUILD_RESULT struct build_result result = BUILD_RESULT_INIT;
    struct pass pass = {job, image, &plan, .steps = NULL};

    if (!start && !ready)
        return 0;
    build_log_say(&job->log, "info", "Running the start command: %s", start ?: "(none)");
    build_log_say(&job->log, "info", "Waiting for the ready command: %s", ready ?: "(none)");
    if (build_plan_begin(&plan, json_get_text(job->build, "base"), image, true, err) < 0 ||
        build_plan_add_start(&plan, start, ready, err) < 0)
        return -1;
    if (run_pass(&pass, (int64_t)MIN(ceiling, TEMPLATE_READY_TIMEOUT), &result, err) == 0)
        return 0;
    return fail_within(err, result.failed.status == STATUS_TIMED_OUT
                                ? "the ready command never succeeded"
                                : "the start command failed");
}

/* A template that is built on another has its start command, unless it has its own. */
static void inherit(struct build_job *job, json_object *base)
{
    const char *start = json_text(member_find(job->order, "startCmd"));
    const char *ready = json_text(member_find(job->order, "readyCmd"));
    const bool has_start = start && *start;

    json_set_text(job->build, "base", json_get_text(base, "base"));
    json_set_text(job->build, "start", has_start ? start : json_get_text(base, "start"));
    json_set_text(job->build, "ready",
                  ready && *ready ? ready
                  : has_start     ? NULL
                                  : json_get_text(base, "ready"));
}

int build_job_run(struct build_job *job, struct error *err)
{
    const struct image_options options = template_image_options(job->tenant);
    SCOPED_TEMPLATE_BASE struct template_base base = TEMPLATE_BASE_NONE;
    SCOPED_BUILD_PLAN struct build_plan plan = {job->tenant,
                                                .no_cache = json_get_flag(job->order, "force")};
    SCOPED_BUILD_RESULT struct build_result result = BUILD_RESULT_INIT;
    struct pass pass = {job, &base.image, &plan,
                        .steps = json_get(job->order, "steps", json_type_array)};

    begin_step(job, 0);
    build_log_say(&job->log, "info", "FROM %s", template_base_name(job->order));
    if (usage_check_disk(job->tenant, err) < 0 ||
        template_base_open(&base, job->tenant, job->order, job->cancel, err) < 0)
        return -1;
    image_hold(&base.image);
    inherit(job, base.build);
    if (build_plan_begin(&plan, json_get_text(job->build, "base"), &base.image, base.is_template,
                         err) < 0 ||
        build_plan_add_steps(&plan, pass.steps, err) < 0) {
        begin_step(job, plan.step);
        return -1;
    }
    if (run_pass(&pass, 0, &result, err) < 0)
        return -1;
    image_hold(&result.image);
    build_log_begin_step(&job->log, "finalize");
    json_set_text(job->build, "digest", result.image.digest);
    if (private_images_give_name(json_get_text(job->build, "id"), &result.image, &options, err) < 0)
        return -1;
    return try_start(job, &result.image, plan.no_cache, err);
}
