#include "vmm/sandbox/exec.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/identity.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/policy/excerpt.h"
#include "vmm/sandbox/admission.h"
#include "vmm/sandbox/policy_input.h"
#include "vmm/sandbox/spec.h"

static int check_open(const struct sandbox_entry *entry, struct error *err)
{
    if (!entry->is_session)
        return fail(err, ERROR_CONFLICT, "%s is a run, which takes no other command or copy",
                    entry->id);
    if (entry->state != SANDBOX_RUNNING)
        return fail(err, ERROR_CONFLICT, "the sandbox %s is %s", entry->id,
                    sandbox_state_name(entry->state));
    return 0;
}

static void describe_sandbox(const struct sandbox_entry *entry, struct sandbox_result *result)
{
    json_object *vm = spec_part(entry->spec, "vm");
    const char *engine = json_get_text(vm, "engine");

    snprintf(result->id, sizeof(result->id), "%s", entry->id);
    snprintf(result->image_digest, sizeof(result->image_digest), "%s",
             json_get_text(vm, "image_digest"));
    result->image = text_copy(json_get_text(entry->spec, "image"));
    for (const struct engine *const *each = engines; engine && *each; each++) {
        if (!strcmp(engine, engine_name(*each)))
            result->engine = engine_name(*each);
    }
    sandbox_result_read_vm(result, spec_part(entry->status, "vm"));
}

/* Its records name this process, which need not be the sandbox's owner. */
static int join_log(struct sandbox *sandbox, const struct sandbox_entry *entry, struct error *err)
{
    if (sandbox->audit.context)
        return 0;
    if (spec_open_log(entry->spec, &sandbox->audit.log, err) < 0)
        return -1;
    sandbox->audit.context = json_copy(spec_part(entry->spec, "context"));
    json_set(sandbox->audit.context, "caller", identity_describe());
    return 0;
}

/* A caller that is under a policy may work only in a sandbox that the same policy file admitted. */
static int enter(struct sandbox *sandbox, const struct sandbox_entry *entry, struct error *err)
{
    const char *path = json_get_text(spec_part(entry->spec, "policy"), "path");
    const struct policy *policy = sandbox->request.policy;
    struct error denial;

    sandbox->client = CLIENT_OF(entry, sandbox->request.cancel);
    sandbox->client.names_caller = true;
    sandbox->request.vm_size = spec_vm_size(spec_part(entry->spec, "vm"));
    if (check_open(entry, err) < 0)
        return -1;
    if (!policy || (path && !strcmp(path, policy->path)))
        return 0;
    error_set(&denial, ERROR_DENIED, "the sandbox %s was not created under the policy %s",
              entry->id, policy->path);
    if (join_log(sandbox, entry, err) < 0 ||
        admit_record_denial(sandbox, "sessions", &denial, err) < 0)
        return -1;
    return fail(err, ERROR_DENIED, "denied: %s", denial.message);
}

static json_object *describe_command(const struct sandbox_request *request, bool detach)
{
    json_object *command = json_new_object();

    json_set(command, "command", json_new_text_array(request->command));
    json_set(command, "env", json_new_text_array(request->env));
    json_set_text(command, "workdir", request->workdir);
    json_set_text(command, "user", request->user);
    json_set_flag(command, detach ? "detach" : "owned", true);
    if (request->timeout != NO_DEADLINE)
        json_set_int(command, "timeout", request->timeout);
    return command;
}

/* Reads the request's `env_files`, and checks those and its copies against the session's policy. */
static int admit_host_paths(struct sandbox *sandbox, const struct sandbox_entry *entry,
                            struct policy **policy, struct error *err)
{
    SCOPED_FREE const char **secrets =
        json_text_list(json_get(entry->spec, "secrets", json_type_array), 0);
    struct sandbox_request *request = &sandbox->request;

    if (join_log(sandbox, entry, err) < 0)
        return -1;
    request->policy = *policy = policy_from_excerpt(spec_part(entry->spec, "policy"));
    request->requested_egress.secrets = secrets;
    policy_input_read_host_files(sandbox);
    request->requested_egress.secrets = NULL;
    if (*policy && admit_copies(sandbox, err) < 0)
        return -1;
    *err = request->unopened ? *request->unopened : sandbox->host_files.error;
    return err->code ? -1 : 0;
}

bool sandbox_exec_start(const struct sandbox_entry *entry, const struct sandbox_request *given,
                        bool detach, struct sandbox_result *result)
{
    SCOPED_POLICY struct policy *policy = NULL;
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(given, NULL, result);
    struct sandbox_request *request = &sandbox->request;
    struct error err;

    describe_sandbox(entry, result);
    request->cpu_time = spec_number(entry->spec, "cpu_time");
    if (detach) {
        request->timeout = request->timeout ? request->timeout : NO_DEADLINE;
        request->io.input = -1;
    }
    const int status =
        enter(sandbox, entry, &err) < 0 ? -1 : sandbox_request_complete(request, &err);
    result->limits = sandbox_request_limits(request);
    if (status < 0 || (request->env_files && admit_host_paths(sandbox, entry, &policy, &err) < 0) ||
        process_start(&sandbox->client, describe_command(request, detach), &request->io, NULL,
                      result, &err) < 0) {
        process_fail(result, STATUS_ERROR, &err);
        return false;
    }
    if (detach) {
        result->detached = true;
        result->status = STATUS_ALLOWED;
    }
    return true;
}

void sandbox_exec_finish(const struct sandbox_request *request, struct sandbox_result *result)
{
    struct error err;

    if (process_follow(result, &err) < 0)
        process_fail(result, STATUS_ERROR, &err);
    result->finished_at = clock_now();
    if (process_deliver(&result->process, request->cancel, &err) < 0)
        sandbox_result_fail(result, STATUS_ERROR, &err);
}

/* The files that did pass are recorded even if the copy failed. */
static int copy_and_record(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_result *result = sandbox->result;
    struct audit_context *audit = &sandbox->audit;
    struct error failure;

    sandbox_prepare_reports(sandbox);
    result->status = STATUS_ALLOWED;
    if (sandbox_copy_in(sandbox, &failure) < 0 || sandbox_copy_out(sandbox, &failure) < 0) {
        sandbox_explain(sandbox, &failure);
        sandbox_result_fail(result, STATUS_ERROR, &failure);
    }
    if (audit_context_add_files(audit, "in", result->inputs, result->input_count, err) < 0 ||
        audit_context_add_files(audit, "out", result->outputs, result->output_count, err) < 0)
        return -1;
    return audit_flush(&audit->log, err);
}

static int copy(struct sandbox *sandbox, const struct sandbox_entry *entry, struct error *err)
{
    SCOPED_POLICY struct policy *policy = NULL;
    SCOPED_LINK struct link watch = {.fd = -1};

    if (enter(sandbox, entry, err) < 0 || admit_host_paths(sandbox, entry, &policy, err) < 0)
        return -1;
    if (client_dial(&sandbox->client, &watch, "wait", NULL, err) < 0)
        return -1;
    control_send_queued(&watch);
    sandbox->end_watch = &watch;
    const int status = copy_and_record(sandbox, err);
    sandbox->end_watch = NULL;
    return status;
}

void sandbox_copy(const struct sandbox_entry *entry, const struct sandbox_request *request,
                  struct sandbox_result *result)
{
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, NULL, result);
    struct error err;

    describe_sandbox(entry, result);
    sandbox->command.user = json_get_text(entry->spec, "user");
    snprintf(sandbox->command.workdir, sizeof(sandbox->command.workdir), "%s",
             json_get_text(entry->spec, "workdir"));
    if (copy(sandbox, entry, &err) < 0)
        sandbox_result_fail(result, STATUS_ERROR, &err);
    result->finished_at = clock_now();
}

int sandbox_is_folder(const struct sandbox_entry *entry, const struct sandbox_request *given,
                      const char *path, struct error *err)
{
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(given, NULL, &(struct sandbox_result){0});
    SCOPED_LINK struct link link = {.fd = -1};
    char absolute[PATH_MAX];
    struct frame frame;

    if (enter(sandbox, entry, err) < 0 ||
        guest_path_join(json_get_text(entry->spec, "workdir"), path, absolute, err) < 0)
        return -1;
    json_object *request = json_new_object();
    json_set_text(request, "call", "stat");
    json_set_text(request, "path", absolute);
    if (client_dial(&sandbox->client, &link, "file", request, err) < 0)
        return -1;
    link.timeout_left = 2 * GUEST_ANSWER_TIMEOUT;
    if (control_receive(&link, &frame, err) < 0)
        return -1;
    SCOPED_JSON json_object *item = frame_json(&frame, err);
    return item ? json_get_flag(item, "is_folder") : -1;
}
