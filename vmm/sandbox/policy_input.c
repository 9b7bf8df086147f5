#include "vmm/sandbox/policy_input.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/copy/collisions.h"
#include "vmm/copy/real_path.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/sandbox/tool_call.h"

void policy_input_defer_error(struct policy_input *policy_input, const struct error *err)
{
    if (!policy_input->deferred_error.code)
        policy_input->deferred_error = *err;
}

static void gather_tool(struct policy_input *policy_input)
{
    struct sandbox *sandbox = policy_input->sandbox;
    struct error err;

    policy_input->override = tool_call_override(&sandbox->request);
    sandbox->tool = policy_tool(sandbox->request.policy, sandbox->request.tool);
    if (!sandbox->tool)
        return;
    policy_input->deferred_error = sandbox->host_files.error;
    policy_input->bad_input = policy_input->deferred_error.code ||
                              tool_call_check_input(sandbox, &policy_input->deferred_error) < 0;
    if (tool_call_prepare(sandbox, &err) < 0)
        policy_input_defer_error(policy_input, &err);
}

/* An engine that the policy does not list is not even probed. */
static void gather_engine(struct policy_input *policy_input)
{
    struct sandbox *sandbox = policy_input->sandbox;
    const struct names *listed = sandbox->request.policy ? &sandbox->request.policy->engines : NULL;
    const char *name = sandbox->request.engine ? sandbox->request.engine : "auto";
    bool automatic = !strcmp(name, "auto");
    struct error err;

    if (automatic && listed && names_find(listed, "kvm") < 0) {
        name = listed->count > 0 ? listed->items[0] : name;
        automatic = false;
    }
    policy_input->question.engine = automatic ? "kvm" : name;
    if (listed && names_find(listed, policy_input->question.engine) < 0)
        return;
    if (engine_choose(name, &sandbox->choice, &err) < 0)
        policy_input_defer_error(policy_input, &err);
    else
        sandbox->result->engine = policy_input->question.engine =
            engine_name(sandbox->choice.engine);
}

int policy_input_resolve_command(struct sandbox *sandbox, struct error *err)
{
    snprintf(sandbox->result->image_digest, sizeof(sandbox->result->image_digest), "%s",
             sandbox->image.digest);
    if (sandbox_command_resolve(&sandbox->command, &sandbox->request, &sandbox->image, err) < 0)
        return -1;
    sandbox->command.make_workdir |= sandbox->tool != NULL;
    return 0;
}

static void gather_image(struct policy_input *policy_input)
{
    struct sandbox *sandbox = policy_input->sandbox;
    struct sandbox_request *request = &sandbox->request;
    const struct origin_vm *origin = request->session.origin;
    struct image_reference reference;
    struct error err;
    struct error ignored;

    if (!request->image)
        request->image = IMAGE_DEFAULT;
    sandbox->result->image = text_copy(request->image);
    policy_input->question.image = request->image;
    policy_input->question.program =
        request->command && *request->command ? *request->command : "(the image's own)";
    /* An import is admitted before its image has been read. */
    if (origin && request->session.is_import) {
        sandbox->image.record = json_copy(origin->image.record);
        if (image_record_read(&sandbox->image, &err) < 0 ||
            policy_input_resolve_command(sandbox, &err) < 0)
            policy_input_defer_error(policy_input, &err);
        return;
    }
    const struct image *opened = origin ? &origin->image : request->opened_image;
    if ((opened ? image_copy(&sandbox->image, opened, &err)
                : image_open(&sandbox->image, request->image, &err)) == 0 &&
        policy_input_resolve_command(sandbox, &err) == 0)
        policy_input->question.program = sandbox->command.argv[0];
    else if (!opened && err.code == ERROR_IMAGE_NOT_FOUND &&
             image_reference_parse(&reference, request->image, &ignored) == 0 && reference.remote)
        policy_input->question.needs_pull = true;
    else
        policy_input_defer_error(policy_input, &err);
}

static const char *keep_text(struct policy_input *policy_input, const char *text)
{
    json_append_text(policy_input->texts, text);
    return json_text(json_object_array_get_idx(policy_input->texts,
                                               json_object_array_length(policy_input->texts) - 1));
}

static int gather_copy(struct policy_input *policy_input, const struct copy_path *copy_path,
                       struct policy_copy *copy, struct error *err)
{
    char host[PATH_MAX];
    char guest[PATH_MAX];

    if (!copy_path_real(copy_path, host) || !pathname_fold(TOOL_WORKDIR, copy_path->guest, guest))
        return fail_errno(err, "cannot tell where %s leads", copy_path->host);
    *copy =
        (struct policy_copy){copy_path->inline_file.is_set ? NULL : keep_text(policy_input, host),
                             keep_text(policy_input, guest), copy_path_is_folder(copy_path)};
    return 0;
}

static int resolve_own_path(struct policy_input *policy_input, const char *path,
                            const char **resolved, struct error *err)
{
    char real[PATH_MAX];

    if (path && !pathname_resolve(path, real))
        return fail_errno(err, "cannot tell where %s leads", path);
    *resolved = path ? keep_text(policy_input, real) : NULL;
    return 0;
}

static int gather_own_paths(struct policy_input *policy_input, struct error *err)
{
    const struct audit *log = &policy_input->sandbox->audit.log;
    struct policy_request *question = &policy_input->question;
    char state[PATH_MAX];

    if (paths_state(state, err) < 0 ||
        resolve_own_path(policy_input, state, &question->state_folder, err) < 0 ||
        resolve_own_path(policy_input, log->path, &question->audit_log, err) < 0)
        return -1;
    return resolve_own_path(policy_input, log->settings.key_file, &question->audit_key, err);
}

/* Opens a file that is read on the host for the guest, if the policy grants it. */
static int open_host_file(struct sandbox *sandbox, const char *name, struct error *err)
{
    SCOPED(policy_input_free)
    struct policy_input policy_input = {.sandbox = sandbox, .texts = json_new_array()};
    SCOPED(copy_path_close) struct copy_path file = COPY_PATH_NONE;
    char path[PATH_MAX];

    if (!sandbox->request.policy) {
        const int fd = open(name, O_RDONLY | O_CLOEXEC | O_NOCTTY);
        return fd < 0 ? fail_errno(err, "cannot read %s", name) : fd;
    }
    /* Open it once, so that the file that the policy checks is the one that is read. */
    const int opened = copy_path_open_stored_file(&file, name, err);
    if (!(opened < 0 ? pathname_resolve(name, path) : copy_path_real(&file, path)))
        return fail_errno(err, "cannot tell where %s leads", name);
    json_append_text(sandbox->host_files.paths, path);
    if (opened < 0 || gather_own_paths(&policy_input, err) < 0)
        return -1;
    if (!policy_allows_reading(sandbox->request.policy, &policy_input.question, path))
        return fail(err, ERROR_DENIED, "the policy does not grant %s", name);
    return fd_take(&file.fd);
}

static int read_host_files(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    struct host_files *files = &sandbox->host_files;

    if (request->input_file && request->policy) {
        SCOPED_FD int fd = open_host_file(sandbox, request->input_file, err);
        if (fd < 0 ||
            buffer_read_fd(&files->input, fd, request->input_file, TOOL_INPUT_MAX, err) < 0)
            return -1;
        request->io.input_data = files->input.data;
        request->io.input_size = files->input.size;
    }
    if (!request->env_files)
        return 0;
    for (const char *const *name = request->env_files; *name; name++) {
        SCOPED_FD int fd = open_host_file(sandbox, *name, err);
        if (fd < 0 || env_files_read(&files->env, fd, *name, !request->policy,
                                     request->requested_egress.secrets, err) < 0)
            return -1;
    }
    request->env = env_files_merge(&files->env, request->env);
    return 0;
}

void policy_input_read_host_files(struct sandbox *sandbox)
{
    struct error err;

    sandbox->host_files.paths = json_new_array();
    if (read_host_files(sandbox, &err) < 0)
        sandbox->host_files.error = err;
}

int policy_input_gather_copies(struct policy_input *policy_input, struct error *err)
{
    const struct sandbox_request *request = &policy_input->sandbox->request;
    struct policy_request *question = &policy_input->question;
    const size_t inputs = request->input_count - policy_input->sandbox->own_input_count;
    const size_t count = inputs + request->output_count + (request->changes != NULL);

    question->read_files = policy_input->sandbox->host_files.paths;
    if (count == 0 && json_length(question->read_files) == 0)
        return 0;
    policy_input->copies = memory_new(count, sizeof(*policy_input->copies));
    question->inputs = policy_input->copies;
    question->input_count = inputs;
    question->outputs = policy_input->copies + inputs;
    question->output_count = count - inputs;
    for (size_t i = 0; i < count; i++) {
        const struct copy_path *copy_path = request->changes;
        if (i < inputs)
            copy_path = &request->inputs[policy_input->sandbox->own_input_count + i];
        else if (i - inputs < request->output_count)
            copy_path = &request->outputs[i - inputs];
        if (gather_copy(policy_input, copy_path, &policy_input->copies[i], err) < 0)
            return -1;
    }
    return gather_own_paths(policy_input, err);
}

/* `command` is NULL if the image has not been pulled yet. A tool's caller names each input, so for
 * a tool even two folders may not share a destination. */
static int check_collisions(const struct sandbox_request *request,
                            const struct sandbox_command *command, struct error *err)
{
    if (command && collisions_check_input_paths(request->inputs, request->input_count,
                                                command->workdir, !request->tool, err) < 0)
        return -1;
    return collisions_check_output_paths(request->outputs, request->output_count, request->changes,
                                         err);
}

int policy_input_gather(struct policy_input *policy_input, struct sandbox *sandbox,
                        struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;

    *policy_input = (struct policy_input){.sandbox = sandbox, .texts = json_new_array()};
    if (request->tool && !request->policy)
        return fail(err, ERROR_BAD_USAGE,
                    "tools are defined by a policy: give --policy FILE, or set MAYFLY_POLICY");
    policy_input->question = (struct policy_request){.tool = request->tool,
                                                     .session = request->session.wanted,
                                                     .open_sessions = request->session.others,
                                                     .builds = request->layer >= 0,
                                                     .built_name = request->layer_name,
                                                     .weak_jail = request->allow_weak_jail,
                                                     .webhook = request->webhook,
                                                     .requested_egress = request->requested_egress,
                                                     .limits = sandbox_request_limits(request)};
    policy_input->question.publish = request->publish;
    /* A run with a terminal has no default timeout, so it gets the policy's maximum. */
    if (request->policy && request->io.terminal && !request->timeout)
        policy_input->question.limits.of[LIMIT_OF_TIMEOUT] =
            policy_ceiling(request->policy, NULL, LIMIT_OF_TIMEOUT);
    if (request->session.refuse_cap)
        policy_input->question.lifetime = (uint64_t)request->session.expires_in;
    if (request->tool)
        gather_tool(policy_input);
    else
        policy_input->deferred_error = sandbox->host_files.error;
    if (request->unopened && !policy_input->bad_input)
        policy_input->deferred_error = *request->unopened;
    if (volume_mounts_gather(sandbox, err) < 0)
        policy_input_defer_error(policy_input, err);
    policy_input->question.volumes = sandbox->volumes;
    policy_input->question.is_volume_helper = request->is_volume_helper;
    policy_input->question.is_build_step = request->build.is_own_command;
    policy_input->question.is_own_image = request->is_own_image;
    gather_engine(policy_input);
    gather_image(policy_input);
    if (!policy_input->deferred_error.code &&
        check_collisions(request, sandbox->command.argv ? &sandbox->command : NULL, err) < 0)
        policy_input->deferred_error = *err;
    return request->policy ? policy_input_gather_copies(policy_input, err) : 0;
}

void policy_input_free(struct policy_input *policy_input)
{
    free(TAKE(policy_input->copies));
    json_release(&policy_input->texts);
}
