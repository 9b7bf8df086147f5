/* The steps of a request within a session that is open. sandbox.h declares them. */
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
        return fail(err, ERROR_CONFLICT, "the sandbox %s is %s%s", entry->id,
                    sandbox_state_name(entry->state),
                    entry->state == SANDBOX_PAUSED ? ": resume it first" : "");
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

/* The records name this process, which need not be the sandbox's owner. A key is always that. */
int exec_join_log(struct sandbox *sandbox, struct error *err)
{
    json_object *spec = sandbox->request.within->spec;

    if (sandbox->audit.context)
        return 0;
    if (spec_open_log(spec, &sandbox->audit.log, err) < 0)
        return -1;
    sandbox->audit.context = json_copy(spec_part(spec, "context"));
    if (!sandbox->request.key_id)
        json_set(sandbox->audit.context, "caller", identity_describe());
    return 0;
}

/* A user who is under a policy may work only in a sandbox that the same policy file admitted. */
static int check_policy(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const struct sandbox_entry *entry = request->within;
    const char *path = json_get_text(spec_part(entry->spec, "policy"), "path");
    struct error denial;

    if (request->key_id || !request->policy || (path && !strcmp(path, request->policy->path)))
        return 0;
    error_set(&denial, ERROR_DENIED, "the %s %s was not created under the policy %s",
              entry->state == SANDBOX_SNAPSHOT ? "snapshot" : "sandbox", entry->id,
              request->policy->path);
    if (exec_join_log(sandbox, err) < 0 ||
        admit_record_denial(sandbox, "sessions", &denial, err) < 0)
        return -1;
    return fail(err, ERROR_DENIED, "denied: %s", denial.message);
}

int sandbox_check_policy(struct sandbox_entry *entry, const struct policy *policy,
                         struct error *err)
{
    struct sandbox_request request = SANDBOX_REQUEST_INIT;
    struct sandbox_result result = {0};

    request.within = entry;
    request.policy = policy;
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(&request, NULL, &result);
    return check_policy(sandbox, err);
}

static int check_caller(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    const struct sandbox_entry *entry = request->within;
    const char *workdir = json_get_text(entry->spec, "workdir");

    sandbox->client = CLIENT_OF(entry, request->cancel);
    sandbox->client.names_caller = !request->key_id;
    sandbox->command.user = request->user ? request->user : json_get_text(entry->spec, "user");
    request->vm_size = spec_vm_size(spec_part(entry->spec, "vm"));
    if (check_open(entry, err) < 0 ||
        guest_path_join(workdir ? workdir : "/", request->workdir ? request->workdir : "",
                        sandbox->command.workdir, err) < 0)
        return -1;
    return check_policy(sandbox, err);
}

static json_object *describe_command(const struct sandbox_request *request)
{
    json_object *command = json_new_object();

    json_set(command, "command", json_new_text_array(request->command));
    json_set(command, "env", json_new_text_array(request->env));
    json_set_text(command, "workdir", request->workdir);
    json_set_text(command, "user", request->user);
    json_set_flag(command, request->detach ? "detach" : "owned", true);
    if (request->timeout != NO_DEADLINE)
        json_set_int(command, "timeout", request->timeout);
    return command;
}

static bool has_copies(const struct sandbox_request *request)
{
    return request->input_count > 0 || request->output_count > 0 || request->changes;
}

/* Reads the request's `env_files`, and checks those and its copies against the policy that the
 * session began with. */
static int admit_host_paths(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    json_object *spec = request->within->spec;
    SCOPED_FREE const char **secrets =
        json_text_list(json_get(spec, "secrets", json_type_array), 0);

    if (exec_join_log(sandbox, err) < 0)
        return -1;
    request->policy = sandbox->session_policy = policy_from_excerpt(spec_part(spec, "policy"));
    request->requested_egress.secrets = secrets;
    policy_input_read_host_files(sandbox);
    request->requested_egress.secrets = NULL;
    if (admit_copies(sandbox, err) < 0)
        return -1;
    *err = request->unopened ? *request->unopened : sandbox->host_files.error;
    return err->code ? -1 : 0;
}

int exec_enter(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_request *request = &sandbox->request;

    describe_sandbox(request->within, sandbox->result);
    request->cpu_time = spec_number(request->within->spec, "cpu_time");
    if (request->detach) {
        request->timeout = request->timeout ? request->timeout : NO_DEADLINE;
        request->io.input = -1;
    }
    if (check_caller(sandbox, err) < 0 || admit_command(sandbox, err) < 0 ||
        sandbox_request_complete(request, err) < 0)
        return -1;
    sandbox->result->limits = sandbox_request_limits(request);
    if ((request->env_files || has_copies(request)) && admit_host_paths(sandbox, err) < 0)
        return -1;
    sandbox_prepare_reports(sandbox);
    return SANDBOX_ADMITTED;
}

/* The files that did pass are recorded even if the copy failed. */
static int copy(struct sandbox *sandbox, bool inwards, struct error *err)
{
    const struct sandbox_result *result = sandbox->result;
    struct error unrecorded;

    if (!has_copies(&sandbox->request))
        return 0;
    if (!sandbox->end_watch) {
        if (client_dial(&sandbox->client, &sandbox->own_watch, "wait", NULL, err) < 0)
            return -1;
        control_send_queued(sandbox->end_watch = &sandbox->own_watch);
    }
    const int status = inwards ? sandbox_copy_in(sandbox, err) : sandbox_copy_out(sandbox, err);
    if (audit_context_add_files(
            &sandbox->audit, inwards ? "in" : "out", inwards ? result->inputs : result->outputs,
            inwards ? result->input_count : result->output_count, &unrecorded) == 0 &&
        audit_flush(&sandbox->audit.log, &unrecorded) == 0)
        return status;
    *err = unrecorded;
    return -1;
}

int exec_start(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;

    if (copy(sandbox, true, err) < 0)
        return -1;
    if (!request->command || !*request->command) {
        result->status = STATUS_ALLOWED;
        return copy(sandbox, false, err) < 0 ? -1 : SANDBOX_RECORDED;
    }
    const int status =
        process_start(&sandbox->client, describe_command(request), &request->io, NULL, result, err);
    /* A supervisor that answers with one of these has sent the guest nothing. */
    result->may_have_run =
        status == 0 || (err->code != ERROR_OVERLOADED && err->code != ERROR_DENIED);
    if (status < 0 || !request->detach)
        return status < 0 ? -1 : SANDBOX_STARTED;
    result->detached = true;
    result->status = STATUS_ALLOWED;
    return SANDBOX_RECORDED;
}

int exec_follow(struct sandbox *sandbox, struct error *err)
{
    if (process_follow(sandbox->result, err) < 0 || copy(sandbox, false, err) < 0)
        return -1;
    return SANDBOX_RECORDED;
}

int sandbox_is_folder(const struct sandbox_request *given, const char *path, struct error *err)
{
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(given, NULL, &(struct sandbox_result){0});
    SCOPED_LINK struct link link = {.fd = -1};
    char absolute[PATH_MAX];
    struct frame frame;

    if (check_caller(sandbox, err) < 0 ||
        guest_path_join(sandbox->command.workdir, path, absolute, err) < 0)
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
