#include "vmm/sandbox/approval_request.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/guest_text.h"

/* How much of a request the "approval" event holds. Its hashes cover the rest. */
#define RECORDED_INPUT_MAX (64 * KIB)
#define RECORDED_FILES_MAX 100
#define STDIN_SILENCE_MAX (10 * SECOND)

/* Reads all of stdin into memory, because an approval covers stdin as well as the arguments. */
static int buffer_stdin(struct sandbox *sandbox, struct error *err)
{
    struct process_io *io = &sandbox->request.io;
    struct pollfd waits[] = {{io->input, POLLIN, 0}, {sandbox->request.cancel, POLLIN, 0}};
    char chunk[16 * KIB];

    while (io->input >= 0) {
        int timeout = clock_poll_timeout(clock_now() + STDIN_SILENCE_MAX);
        if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), timeout)) == 0)
            return fail(err, ERROR_BAD_USAGE,
                        "this command needs approval, which covers its stdin, but that stays open "
                        "and silent: close it, or pass -n");
        if (waits[1].revents)
            return fail_interrupted(err);
        ssize_t count = read(io->input, chunk, sizeof(chunk));
        if (count < 0 && errno != EAGAIN && errno != EINTR)
            return fail_errno(err, "cannot read the command's input");
        buffer_append(&sandbox->input, chunk, (size_t)MAX(count, 0));
        if (sandbox->input.size > TOOL_INPUT_MAX)
            return fail(err, ERROR_TOO_LARGE,
                        "stdin is over 16M, too much to approve: pass it as a file");
        io->input_data = sandbox->input.data;
        io->input_size = sandbox->input.size;
        if (count == 0)
            io->input = -1;
    }
    return 0;
}

static int measure_inputs(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct copier copier = sandbox_copier(sandbox);

    sandbox->approved = memory_new(request->input_count, sizeof(*sandbox->approved));
    for (size_t i = 0; i < request->input_count; i++) {
        struct copy_report *report = &sandbox->approved[i];
        report->copy_path = &request->inputs[i];
        if (files_measure(&copier, report->copy_path, &report->manifest, err) < 0)
            return fail_within(err, "cannot read %s", report->copy_path->host);
        for (size_t j = 0; j < report->manifest.count; j++)
            report->manifest.entries[j].kept = true;
    }
    return 0;
}

/* A tool's input is shown without the newline that follows it. */
static size_t shown_input_size(const struct sandbox *sandbox)
{
    return sandbox->request.io.input_size - (sandbox->tool != NULL);
}

static json_object *describe(const struct sandbox *sandbox, const struct decision *decision)
{
    const struct sandbox_request *request = &sandbox->request;
    const struct process_io *io = &request->io;
    json_object *shown = json_new_object();

    json_object_object_foreach (sandbox->audit.context, key, value) {
        json_set(shown, key, json_object_get(value));
    }
    json_set_text(shown, "rule", decision->rule);
    json_set_text(shown, "reason", decision->reason.message);
    json_set(shown, "command", json_new_text_array(sandbox->command.argv));
    if (!sandbox->tool) {
        json_set(shown, "env", json_new_text_array(request->env));
        json_set_text(shown, "user", sandbox->command.user);
        json_set_text(shown, "workdir", sandbox->command.workdir);
    }
    json_set_bytes(shown, "input", io->input_data, shown_input_size(sandbox));
    audit_context_set_copies(shown, request);
    json_set(shown, "files", copy_reports_json(sandbox->approved, request->input_count));
    json_set(shown, "grants", json_object_get(decision->grants));
    json_set_text(shown, "engine", sandbox->result->engine);
    json_set_text(shown, "image", request->image);
    json_set_text(shown, "image_digest", sandbox->image.digest);
    json_set(shown, "limits", audit_context_describe_limits(&sandbox->result->limits));
    json_set_text(shown, "policy_sha256", request->policy->hash.hex);
    return shown;
}

int approval_request_open(struct sandbox *sandbox, const struct decision *decision,
                          struct approval *approval, struct error *err)
{
    if (buffer_stdin(sandbox, err) < 0 || measure_inputs(sandbox, err) < 0)
        return -1;
    SCOPED_JSON json_object *shown = describe(sandbox, decision);
    return approval_open(approval, &sandbox->request.policy->approvals, shown,
                         sandbox->request.stored.is_stored, err);
}

static json_object *describe_input(const struct sandbox *sandbox)
{
    const struct policy_audit *settings = &sandbox->request.policy->audit;
    const char *data = sandbox->request.io.input_data ?: "";
    const size_t size = shown_input_size(sandbox);
    struct stream_digest digest;

    stream_digest_begin(&digest, settings->full_input);
    stream_digest_add(&digest, data, size);
    json_object *input = stream_digest_end(&digest);
    if (settings->full_input || settings->hash_input)
        return input;
    const bool is_cut = size > RECORDED_INPUT_MAX;
    json_set_bytes(input, "text", data, is_cut ? text_whole_size(data, RECORDED_INPUT_MAX) : size);
    json_set_flag(input, "truncated", is_cut);
    return input;
}

void approval_request_describe(const struct sandbox *sandbox, json_object *event)
{
    SCOPED_JSON json_object *files =
        copy_reports_json(sandbox->approved, sandbox->request.input_count);

    json_set(event, "command", json_new_text_array(sandbox->command.argv));
    json_set(event, "input", describe_input(sandbox));
    audit_context_set_files(event, files, RECORDED_FILES_MAX);
}

static bool is_same(const struct manifest *a, const struct manifest *b)
{
    for (size_t i = 0; i < MIN(a->count, b->count); i++) {
        if (strcmp(a->entries[i].path, b->entries[i].path) != 0 ||
            !manifest_entries_match(&a->entries[i], &b->entries[i]))
            return false;
    }
    return a->count == b->count;
}

const struct copy_path *approval_request_find_change(const struct sandbox *sandbox)
{
    for (size_t i = 0; i < sandbox->request.input_count; i++) {
        if (!is_same(&sandbox->approved[i].manifest, &sandbox->result->inputs[i].manifest))
            return &sandbox->request.inputs[i];
    }
    return NULL;
}

void approval_request_free(struct sandbox *sandbox)
{
    for (size_t i = 0; sandbox->approved && i < sandbox->request.input_count; i++)
        manifest_free(&sandbox->approved[i].manifest);
    free(TAKE(sandbox->approved));
}
