#include "vmm/supervisor/tool_call.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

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
        {"build", request->layer >= 0},
    };

    for (size_t i = 0; i < ARRAY_LEN(overrides); i++) {
        if (overrides[i].given)
            return overrides[i].name;
    }
    return NULL;
}

/* A relative name that does not lead into the inbox is meant as a name within it. */
static int place_in_inbox(struct place *copy, const struct place *given, struct error *err)
{
    char guest[PATH_MAX];

    if (!pathname_fold(TOOL_WORKDIR, given->guest, guest) ||
        (!pathname_is_within(guest, TOOL_INBOX) && !pathname_fold(TOOL_INBOX, given->guest, guest)))
        return fail(err, "bad_usage", "the guest's path for %s is too long", given->host);
    *copy = (struct place){strdup(given->host), strdup(guest),
                           .fd = fcntl(given->fd, F_DUPFD_CLOEXEC, 0), .carried = given->carried};
    return copy->host && copy->guest && (copy->fd >= 0 || given->fd < 0)
               ? 0
               : fail_errno(err, "cannot hold %s", given->host);
}

static int prepare_inputs(struct task *task, struct error *err)
{
    struct sandbox_request *request = &task->request;
    struct sandbox_result *result = task->result;
    const struct names *own = &task->tool->files;
    struct place *places = calloc(own->count + request->input_count + 1, sizeof(*places));

    if (!places)
        return fail_memory(err);
    result->places = places;
    while (result->place_count < own->count + request->input_count)
        places[result->place_count++] = PLACE_NONE;
    for (size_t i = 0; i < request->input_count; i++) {
        if (place_in_inbox(&places[own->count + i], &request->inputs[i], err) < 0)
            return -1;
    }
    request->inputs = places;
    request->input_count = result->place_count;
    task->own_input_count = own->count;
    for (size_t i = 0; i < own->count; i++) {
        char guest[PATH_MAX];
        snprintf(guest, sizeof(guest), TOOL_OWN_FOLDER "/%s", pathname_last(own->items[i]));
        if (place_open_input(&places[i], own->items[i], guest, err) < 0)
            return fail_within(err, "tools.%s.files", task->tool->name);
    }
    return 0;
}

int tool_call_prepare(struct task *task, struct error *err)
{
    struct sandbox_request *request = &task->request;
    const struct tool *tool = task->tool;

    request->command = tool->command.items;
    request->env = tool->env.items;
    request->user = tool->user;
    request->image = tool->image;
    request->workdir = TOOL_WORKDIR;
    request->io.input = request->io.outputs[0] = request->io.outputs[1] = -1;
    request->io.merge_stderr = false;
    return prepare_inputs(task, err);
}

int tool_call_check_input(struct task *task, struct error *err)
{
    struct process_io *io = &task->request.io;
    const struct schema *schema = task->tool->input_schema;
    SCOPED_JSON json_object *value = NULL;
    size_t size;

    if (io->input_size > TOOL_INPUT_MAX)
        return fail(err, "too_large", "the input is over 16M: pass large data as a file");
    if (document_parse(io->input_data, io->input_size, &value, err) < 0)
        return fail_within(err, "the input is not valid JSON");
    if (schema && schema_check(schema, value, SCHEMA_QUOTE_KEYS, err) < 0)
        return fail_within(err, "the input does not pass tools.%s.input_schema", task->tool->name);
    const char *text = json_format(value, false, &size);
    if (buffer_append(&task->input, text, size, err) < 0 ||
        buffer_append(&task->input, "\n", 1, err) < 0)
        return -1;
    io->input_data = task->input.data;
    io->input_size = task->input.size;
    return 0;
}

static int read_output(const struct task *task, json_object **value, struct error *err)
{
    const struct capture *out = &task->result->process.outputs[0];
    const struct schema *schema = task->tool->output_schema;

    if (out->truncated)
        return fail(err, "too_large", "the tool's output is over its max_output of %s",
                    units_format_size(task->request.io.max_output).text);
    if (document_parse(out->bytes.data, out->bytes.size, value, err) < 0)
        return fail_within(err, "the tool's output is not valid JSON");
    if (schema && schema_check(schema, *value, SCHEMA_QUOTE_NOTHING, err) < 0)
        return fail_within(err, "the tool's output does not pass tools.%s.output_schema",
                           task->tool->name);
    return 0;
}

int tool_call_check_output(struct task *task, struct error *err)
{
    SCOPED_JSON json_object *value = NULL;

    if (!sandbox_result_is_ok(task->result))
        return 0;
    if (read_output(task, &value, err) == 0)
        task->result->output = TAKE(value);
    else if (task->tool->output_schema)
        task->failure = STATUS_INVALID_OUTPUT;
    return task->failure == STATUS_INVALID_OUTPUT ? -1 : 0;
}

/* A code is always one of mayfly's own words, but a message may hold the guest's. */
static void reword(struct error *err, const struct task *task)
{
    const char *code = err->code;

    if (!strcmp(code, "interrupted"))
        error_set(err, code, "the task was interrupted");
    else if (task->result->status == STATUS_SPAWN_FAILED)
        error_set(err, code, "cannot start the tool's command '%s' (%s)",
                  task->tool->command.items[0], code);
    else
        error_set(err, code, "the tool failed (%s): the audit log has the details", code);
}

/* A guest can make any path a folder, and say what it likes in the names of the files there. */
static bool hides_names(const struct tool *tool, const struct place *output)
{
    char guest[PATH_MAX];

    return tool->output_schema && !(output && pathname_fold(TOOL_WORKDIR, output->guest, guest) &&
                                    names_find_path(&tool->returns_names, guest) >= 0);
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

/* The name of any other host is the guest's own text. */
static void withhold_hosts(const struct task *task)
{
    json_object *denials = task->result->denials;

    for (size_t i = 0; denials && i < json_object_array_length(denials); i++) {
        json_object *denial = json_object_array_get_idx(denials, i);
        if (!is_named_in_policy(task->request.policy, json_get_text(denial, "target")))
            json_set_text(denial, "target", "(in the audit log)");
    }
}

void tool_call_withhold(struct task *task)
{
    struct sandbox_result *result = task->result;
    struct capture *outputs = result->process.outputs;

    if (task->tool->output_schema)
        buffer_free(&outputs[0].bytes);
    if (!task->tool->returns_stderr) {
        buffer_free(&outputs[1].bytes);
        outputs[1].truncated = false;
    }
    if (!task->guest.task_started)
        return;
    if (task->tool->output_schema)
        withhold_hosts(task);
    bool has_error = result->status == STATUS_ERROR || result->status == STATUS_SPAWN_FAILED;
    for (size_t i = 0; i < result->output_count; i++) {
        struct copy_report *report = &result->outputs[i];
        report->hides_names = hides_names(task->tool, report->place);
        if (!report->error.code)
            continue;
        bool is_cause = has_error && !strcmp(report->error.message, result->error.message);
        error_set(&report->error, report->error.code,
                  "cannot copy %s out to %s (%s): the audit log has the details",
                  report->place->guest, report->place->host, report->error.code);
        if (is_cause) {
            result->error = report->error;
            has_error = false;
        }
    }
    if (has_error)
        reword(&result->error, task);
}
