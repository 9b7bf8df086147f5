#include "vmm/sandbox/tool_call.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"

static bool is_given(const char *const *list)
{
    return list && *list;
}

const char *tool_call_override(const struct sandbox_request *request)
{
    const struct {
        const char *name;
        bool given;
    } overrides[] = {
        {"command", is_given(request->command)}, {"env", is_given(request->env)},
        {"exclude", is_given(request->exclude)}, {"user", request->user},
        {"workdir", request->workdir},           {"image", request->image},
        {"terminal", request->io.terminal},      {"changes", request->changes},
        {"build", request->layer >= 0},          {"volumes", is_given(request->volumes)},
    };

    for (size_t i = 0; i < ARRAY_LEN(overrides); i++) {
        if (overrides[i].given)
            return overrides[i].name;
    }
    return NULL;
}

/* A relative path that does not already lead into the inbox is taken as relative to the inbox. */
static int copy_path_in_inbox(struct copy_path *copy, const struct copy_path *given,
                              struct error *err)
{
    char guest[PATH_MAX];

    if (!pathname_fold(TOOL_WORKDIR, given->guest, guest) ||
        (!pathname_is_within(guest, TOOL_INBOX) && !pathname_fold(TOOL_INBOX, given->guest, guest)))
        return fail(err, ERROR_BAD_USAGE, "the guest's path for %s is too long", given->host);
    *copy = (struct copy_path){text_copy(given->host), text_copy(guest),
                               .fd = fcntl(given->fd, F_DUPFD_CLOEXEC, 0),
                               .inline_file = given->inline_file};
    return copy->fd >= 0 || given->fd < 0 ? 0 : fail_errno(err, "cannot hold %s", given->host);
}

static int prepare_inputs(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;
    const struct names *own = &sandbox->tool->files;
    struct copy_path *copy_paths =
        memory_new(own->count + request->input_count, sizeof(*copy_paths));

    result->copy_paths = copy_paths;
    while (result->copy_path_count < own->count + request->input_count)
        copy_paths[result->copy_path_count++] = COPY_PATH_NONE;
    for (size_t i = 0; i < request->input_count; i++) {
        if (copy_path_in_inbox(&copy_paths[own->count + i], &request->inputs[i], err) < 0)
            return -1;
    }
    request->inputs = copy_paths;
    request->input_count = result->copy_path_count;
    sandbox->own_input_count = own->count;
    for (size_t i = 0; i < own->count; i++) {
        char guest[PATH_MAX];
        snprintf(guest, sizeof(guest), TOOL_OWN_FOLDER "/%s", pathname_last(own->items[i]));
        if (copy_path_open_input(&copy_paths[i], own->items[i], guest, err) < 0)
            return fail_within(err, "tools.%s.files", sandbox->tool->name);
    }
    return 0;
}

int tool_call_prepare(struct sandbox *sandbox, struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    const struct tool *tool = sandbox->tool;

    request->command = tool->command.items;
    request->env = tool->env.items;
    request->user = tool->user;
    request->image = tool->image;
    request->workdir = TOOL_WORKDIR;
    request->io.input = request->io.outputs[0] = request->io.outputs[1] = -1;
    request->io.merge_stderr = false;
    return prepare_inputs(sandbox, err);
}

int tool_call_check_input(struct sandbox *sandbox, struct error *err)
{
    struct process_io *io = &sandbox->request.io;
    const struct schema *schema = sandbox->tool->input_schema;
    SCOPED_JSON json_object *value = NULL;
    size_t size;

    if (io->input_size > TOOL_INPUT_MAX)
        return fail(err, ERROR_TOO_LARGE, "the input is over 16M: pass large data as a file");
    if (document_parse(io->input_data, io->input_size, &value, err) < 0)
        return fail_within(err, "the input is not valid JSON");
    if (schema && schema_check(schema, value, SCHEMA_QUOTE_KEYS, err) < 0)
        return fail_within(err, "the input does not pass tools.%s.input_schema",
                           sandbox->tool->name);
    const char *text = json_format(value, false, &size);
    buffer_append(&sandbox->input, text, size);
    buffer_append(&sandbox->input, "\n", 1);
    io->input_data = sandbox->input.data;
    io->input_size = sandbox->input.size;
    return 0;
}

static int read_output(const struct sandbox *sandbox, json_object **value, struct error *err)
{
    const struct capture *out = &sandbox->result->process.outputs[0];
    const struct schema *schema = sandbox->tool->output_schema;

    if (out->truncated)
        return fail(err, ERROR_TOO_LARGE, "the tool's output is over its max_output of %s",
                    units_format_size(sandbox->request.io.max_output).text);
    if (document_parse(out->bytes.data, out->bytes.size, value, err) < 0)
        return fail_within(err, "the tool's output is not valid JSON");
    if (schema && schema_check(schema, *value, SCHEMA_QUOTE_NOTHING, err) < 0)
        return fail_within(err, "the tool's output does not pass tools.%s.output_schema",
                           sandbox->tool->name);
    return 0;
}

int tool_call_check_output(struct sandbox *sandbox, struct error *err)
{
    SCOPED_JSON json_object *value = NULL;

    if (!sandbox_result_is_ok(sandbox->result))
        return 0;
    if (read_output(sandbox, &value, err) == 0)
        sandbox->result->output = TAKE(value);
    else if (sandbox->tool->output_schema)
        sandbox->failure = STATUS_INVALID_OUTPUT;
    return sandbox->failure == STATUS_INVALID_OUTPUT ? -1 : 0;
}

/* Replaces the message, which may hold text from the guest. The code is always mayfly's own, so it
 * stays. */
static void redact_error(struct error *err, const struct sandbox *sandbox)
{
    enum error_code code = err->code;

    if (code == ERROR_INTERRUPTED)
        error_set(err, code, "the run was interrupted");
    else if (sandbox->result->status == STATUS_SPAWN_FAILED)
        error_set(err, code, "cannot start the tool's command '%s' (%s)",
                  sandbox->tool->command.items[0], error_code_name(code));
    else
        error_set(err, code, "the tool failed (%s): the audit log has the details",
                  error_code_name(code));
}

/* A guest can turn any output into a folder, and pass text around the output schema in the file
 * names. */
static bool hides_names(const struct tool *tool, const struct copy_path *output)
{
    char guest[PATH_MAX];

    return tool->output_schema && !(output && pathname_fold(TOOL_WORKDIR, output->guest, guest) &&
                                    names_find_path(&tool->returned_folders, guest) >= 0);
}

static bool is_named_in_policy(const struct policy *policy, const char *target)
{
    struct endpoint endpoint;

    if (!endpoint_parse(target, strlen(target), 0, &endpoint))
        return false;
    for (const struct egress_rule *rule = policy->egress; rule; rule = rule->next) {
        if (!strcmp(rule->host, endpoint.host))
            return true;
    }
    return false;
}

/* Hides denied hosts that the policy does not name, since the guest chose those names. */
static void withhold_hosts(const struct sandbox *sandbox)
{
    json_object *denials = sandbox->result->denials;

    for (size_t i = 0; denials && i < json_object_array_length(denials); i++) {
        json_object *denial = json_object_array_get_idx(denials, i);
        if (!is_named_in_policy(sandbox->request.policy, json_get_text(denial, "target")))
            json_set_text(denial, "target", "(in the audit log)");
    }
}

void tool_call_withhold(struct sandbox *sandbox)
{
    struct sandbox_result *result = sandbox->result;
    struct capture *outputs = result->process.outputs;

    if (sandbox->tool->output_schema)
        buffer_free(&outputs[0].bytes);
    if (!sandbox->tool->returns_stderr) {
        buffer_free(&outputs[1].bytes);
        outputs[1].truncated = false;
    }
    if (!sandbox->result->may_have_run)
        return;
    if (sandbox->tool->output_schema)
        withhold_hosts(sandbox);
    bool has_error = result->status == STATUS_ERROR || result->status == STATUS_SPAWN_FAILED;
    for (size_t i = 0; i < result->output_count; i++) {
        struct copy_report *report = &result->outputs[i];
        report->hides_names = hides_names(sandbox->tool, report->copy_path);
        if (!report->error.code)
            continue;
        bool is_cause = has_error && !strcmp(report->error.message, result->error.message);
        error_set(&report->error, report->error.code,
                  "cannot copy %s out to %s (%s): the audit log has the details",
                  report->copy_path->guest, report->copy_path->host,
                  error_code_name(report->error.code));
        if (is_cause) {
            result->error = report->error;
            has_error = false;
        }
    }
    if (has_error)
        redact_error(&result->error, sandbox);
}
