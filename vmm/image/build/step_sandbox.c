/* The sandbox of a RUN or a download, and what to say when it fails. builder.h declares these. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/egress/messages.h"
#include "vmm/image/build/builder.h"
#include "vmm/sandbox/run.h"

#define HOSTS_SHOWN 8

static uint64_t usual_memory(void)
{
    const uint64_t host = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);

    return MIN(BUILD_MEMORY, MAX(host / 2 / DEFAULT_MEMORY, 1) * DEFAULT_MEMORY);
}

/* With several CPUs, QEMU 7's emulator can let one run kernel code that another is patching, which
 * now and then panics a guest as it boots. A build boots many, so under emulation it gets one CPU.
 */
static unsigned usual_cpus(const struct sandbox_request *request)
{
    struct engine_choice choice;
    struct error ignored;

    if (engine_choose(request->engine ?: "auto", &choice, &ignored) < 0 ||
        engine_is_emulated(choice.engine))
        return 1;
    const long online = sysconf(_SC_NPROCESSORS_ONLN);
    const uint64_t ceiling =
        request->policy ? policy_ceiling(request->policy, NULL, LIMIT_OF_CPUS) : UNLIMITED;
    return (unsigned)MIN((uint64_t)MAX(online, 1), MIN(ceiling, BUILD_CPUS_MAX));
}

/* A VM is booted afresh. A template of each step's image would be used once, would cost a boot and
 * a copy of its memory, and would push out the templates that runs need. */
struct sandbox_request step_sandbox_request(const struct step *step)
{
    const struct limits usual = {{
        [LIMIT_OF_TIMEOUT] = BUILD_TIMEOUT,
        [LIMIT_OF_CPU_TIME] = UNLIMITED,
        [LIMIT_OF_MEMORY] = usual_memory(),
        [LIMIT_OF_DISK] = BUILD_DISK,
        [LIMIT_OF_CPUS] = LIMIT_UNSET, /* until it runs, so that a cached step probes no engine */
        [LIMIT_OF_MAX_OUTPUT] = 64 * KIB,
    }};
    struct sandbox_request request = step->builder->request->sandbox;
    struct limits limits = sandbox_request_limits(&request);

    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++) {
        if (limits.of[limit] == LIMIT_UNSET)
            limits.of[limit] =
                MIN(usual.of[limit],
                    request.policy ? policy_ceiling(request.policy, NULL, limit) : UNLIMITED);
    }
    request.io = PROCESS_IO_NONE;
    sandbox_request_set_limits(&request, &limits);
    request.io.merge_stderr = true;
    request.cold = true;
    request.unlisted = !request.key_id;
    request.build.reports_denials = true;
    return request;
}

struct step_listener {
    struct output_listener listener;
    const struct step *step;
};

static void hear(struct output_listener *listener, const char *data, size_t size)
{
    step_report(CONTAINER_OF(listener, struct step_listener, listener)->step, BUILD_OUTPUT, data,
                size);
}

static void run_alone(const struct step *step, const struct sandbox_request *request,
                      struct sandbox_result *result)
{
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, &supervisor, result);

    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage == SANDBOX_AWAITING_APPROVAL)
            step_notice(step, "waiting for 'mayfly approvals allow %s'", result->id);
        if (stage == SANDBOX_ADMITTED && result->fallback.code && !step->builder->has_run)
            step_notice(step, "using the slower qemu engine (--engine qemu hides this): %s",
                        result->fallback.message);
    }
}

void step_sandbox_run(struct step *step, struct sandbox_request request,
                      struct sandbox_result *result)
{
    const struct build_hooks *hooks = &step->builder->request->hooks;
    struct step_listener listener = {{hear}, step};
    SCOPED_JSON json_object *labels = json_new_text_array(request.labels);
    SCOPED_FREE char *build = text_format("mayfly.build=%s", step->builder->id);
    SCOPED_FREE char *line = text_format("mayfly.line=%u", step->event.line);

    json_append_text(labels, build);
    json_append_text(labels, line);
    SCOPED_FREE const char **list = json_text_list(labels, 0);
    if (request.vm_size.cpus == LIMIT_UNSET)
        request.vm_size.cpus = usual_cpus(&request);
    request.labels = list;
    request.io.listener = &listener.listener;
    if (hooks->run_sandbox)
        hooks->run_sandbox(hooks->context, &request, result);
    else
        run_alone(step, &request, result);
    step->builder->has_run = true;
    memcpy(step->sandbox, result->id, sizeof(step->sandbox));
}

/* --allow HOST grants both of the web's ports. */
static char *grant_for(const char *target)
{
    const char *port = strrchr(target, ':');
    const bool is_web = port && (!strcmp(port, ":80") || !strcmp(port, ":443"));

    return text_copy_n(target, is_web ? (size_t)(port - target) : strlen(target));
}

/* Many programs hide the proxy's reason, and some, like apt-get update, even succeed. */
static void note_denials(const struct step *step, const struct sandbox_result *result)
{
    for (size_t i = 0; result->process.started_at && i < json_length(result->denials); i++) {
        json_object *denial = json_object_array_get_idx(result->denials, i);
        const char *reason = json_get_text(denial, "reason");
        SCOPED_FREE char *grant = grant_for(json_get_text(denial, "target"));

        if (i < HOSTS_SHOWN)
            step_notice(step, "denied egress to %s: %s", json_get_text(denial, "target"), reason);
        if (!strcmp(reason, REASON_HOST) || !strcmp(reason, REASON_PORT))
            json_set_flag(step->builder->denied, grant, true);
    }
}

static void add_egress_advice(const struct builder *builder, struct error *err)
{
    const struct sandbox_request *caller = &builder->request->sandbox;
    SCOPED_BUFFER struct buffer hosts = {0};
    size_t count = 0;

    json_object_object_foreach (builder->denied, host, unused) {
        (void)unused;
        if (count++ < HOSTS_SHOWN)
            buffer_printf(&hosts, caller->policy ? " %.80s" : " --allow %.80s", host);
    }
    if (count > 0)
        error_set(err, err->code, "%s. The build was denied egress, and may need%s%s", err->message,
                  caller->policy ? " these in the policy's \"egress\":" : "", hosts.data);
}

static void describe_failure(const struct sandbox_result *result, struct error *err)
{
    const bool is_cpu = result->process.limit == LIMIT_CPU_TIME;
    const enum limit limit = result->status != STATUS_TIMED_OUT ? LIMIT_OF_MEMORY
                             : is_cpu                           ? LIMIT_OF_CPU_TIME
                                                                : LIMIT_OF_TIMEOUT;
    const struct units_text value = limit_format(limit, result->limits.of[limit]);

    if (sandbox_result_has_error(result))
        *err = result->error;
    else if (result->status == STATUS_TIMED_OUT)
        error_set(err, ERROR_TIMED_OUT, "the command timed out (%s %s)",
                  is_cpu ? "--cpu-time" : "--timeout", value.text);
    else if (result->status == STATUS_OUT_OF_MEMORY || result->process.oom_kills > 0)
        error_set(err, ERROR_GUEST_ERROR, "the command ran out of memory (--memory %s)",
                  value.text);
    else if (result->status == STATUS_SIGNALED)
        error_set(err, ERROR_GUEST_ERROR, "the command was killed by signal %d",
                  result->process.signal);
    else
        error_set(err, ERROR_GUEST_ERROR, "the command exited with %d", result->process.exit_code);
}

int step_sandbox_check(const struct step *step, struct sandbox_result *result, struct error *err)
{
    note_denials(step, result);
    if (sandbox_result_is_ok(result))
        return 0;
    describe_failure(result, err);
    if (!sandbox_result_has_error(result))
        add_egress_advice(step->builder, err);
    step->builder->result->failed = *result;
    *result = (struct sandbox_result){0};
    return -1;
}
