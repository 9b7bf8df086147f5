#include "vmm/sandbox/result.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/document.h"
#include "vmm/base/hex.h"
#include "vmm/base/random.h"
#include "vmm/base/unicode.h"
#include "vmm/protocol/guest_text.h"

/* The limit on the total size of the paths in a result's "skipped", before escaping. */
#define SKIPPED_BYTES_MAX (128 * KIB)

enum {
    EXIT_TIMED_OUT = 124,
    EXIT_REFUSED = 125,
    EXIT_NOT_EXECUTABLE = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNAL_BASE = 128,
};

static const char *const status_names[] = {
    [STATUS_ERROR] = "error",
    [STATUS_EXITED] = "exited",
    [STATUS_SIGNALED] = "signaled",
    [STATUS_TIMED_OUT] = "timed_out",
    [STATUS_OUT_OF_MEMORY] = "out_of_memory",
    [STATUS_ALLOWED] = "allowed",
    [STATUS_CLOSED] = "closed",
    [STATUS_SPAWN_FAILED] = "spawn_failed",
    [STATUS_DENIED] = "denied",
    [STATUS_INVALID_INPUT] = "invalid_input",
    [STATUS_INVALID_OUTPUT] = "invalid_output",
    [STATUS_CANCELLED] = "cancelled",
};

const char *sandbox_status_name(size_t status)
{
    return status < ARRAY_LEN(status_names) ? status_names[status] : NULL;
}

void sandbox_result_init(struct sandbox_result *result)
{
    *result = (struct sandbox_result){.requested_at = clock_now()};
    random_hex(result->id, 2 * SANDBOX_ID_BYTES);
}

static void free_reports(struct copy_report *reports, size_t count)
{
    for (size_t i = 0; i < count; i++)
        manifest_free(&reports[i].manifest);
    free(reports);
}

void sandbox_result_free(struct sandbox_result *result)
{
    process_outcome_free(&result->process);
    free_reports(result->inputs, result->input_count);
    free_reports(result->outputs, result->output_count);
    for (size_t i = 0; i < result->copy_path_count; i++)
        copy_path_close(&result->copy_paths[i]);
    free(result->copy_paths);
    json_release(&result->changes);
    json_release(&result->output);
    json_release(&result->denials);
    json_release(&result->decision);
    json_release(&result->cancelled_by);
    json_release(&result->confinement);
    json_release(&result->totals);
    free(result->image);
    *result = (struct sandbox_result){0};
}

void sandbox_result_fail(struct sandbox_result *result, enum sandbox_status status,
                         const struct error *err)
{
    result->status = err->code == ERROR_DENIED ? STATUS_DENIED : status;
    result->error = *err;
}

bool sandbox_result_is_ok(const struct sandbox_result *result)
{
    return result->status == STATUS_ALLOWED || result->status == STATUS_CLOSED ||
           (result->status == STATUS_EXITED && result->process.exit_code == 0);
}

bool sandbox_result_has_error(const struct sandbox_result *result)
{
    return result->status == STATUS_ERROR || result->status >= STATUS_SPAWN_FAILED;
}

int sandbox_result_exit_status(const struct sandbox_result *result)
{
    switch (result->status) {
    case STATUS_ALLOWED:
        return 0;
    case STATUS_EXITED:
        return result->process.exit_code;
    case STATUS_SIGNALED:
        return EXIT_SIGNAL_BASE + result->process.signal;
    case STATUS_TIMED_OUT:
        return EXIT_TIMED_OUT;
    case STATUS_OUT_OF_MEMORY:
        return EXIT_SIGNAL_BASE + SIGKILL;
    case STATUS_SPAWN_FAILED:
        if (result->error.code == ERROR_COMMAND_NOT_FOUND)
            return EXIT_NOT_FOUND;
        return result->error.code == ERROR_NOT_EXECUTABLE ? EXIT_NOT_EXECUTABLE : EXIT_REFUSED;
    default:
        return EXIT_REFUSED;
    }
}

json_object *copy_reports_json(const struct copy_report *reports, size_t count)
{
    json_object *list = json_new_array();

    for (const struct copy_report *report = reports; count-- > 0; report++) {
        for (size_t i = 0; i < report->manifest.count; i++) {
            const struct manifest_entry *entry = &report->manifest.entries[i];
            char hex[2 * SHA256_SIZE + 1];

            if (!entry->kept || !manifest_entry_is_file(entry))
                continue;
            json_object *file = json_new_object();
            hex_encode(hex, entry->sha256, sizeof(entry->sha256));
            json_set_path(file, "path", copy_report_root(report),
                          report->hides_names && *entry->path ? "*" : entry->path);
            json_set_int(file, "size", (int64_t)entry->size);
            json_set_text(file, "sha256", hex);
            json_append(list, file);
        }
    }
    return list;
}

size_t sandbox_result_each_skipped(const struct sandbox_result *result, size_t limit,
                                   skipped_visitor *visit, void *context)
{
    size_t omitted = 0;
    size_t bytes = 0;

    for (size_t i = 0; i < result->output_count + result->input_count; i++) {
        const bool is_input = i >= result->output_count;
        const struct copy_report *report =
            is_input ? &result->inputs[i - result->output_count] : &result->outputs[i];
        const struct skip_list *list = &report->manifest.skipped;

        omitted += list->omitted;
        for (size_t j = 0; j < list->count; j++) {
            const char *path = list->entries[j].path;
            const struct skipped_path skipped = {copy_report_root(report),
                                                 report->hides_names && *path ? "*" : path,
                                                 list->entries[j].reason, is_input};

            bytes += strlen(skipped.root) + strlen(skipped.path);
            if (limit == 0 || bytes > SKIPPED_BYTES_MAX) {
                omitted++;
                continue;
            }
            limit--;
            visit(context, &skipped);
        }
    }
    return omitted;
}

static void add_skipped(void *list, const struct skipped_path *skipped)
{
    json_object *item = json_new_object();

    json_set_path(item, "path", skipped->root, skipped->path);
    json_set_text(item, "reason", skip_reason_name(skipped->reason));
    json_set_text(item, "direction", skipped->is_input ? "in" : "out");
    json_append(list, item);
}

static void set_skipped(json_object *document, const struct sandbox_result *result)
{
    json_object *list = json_new_array();
    const size_t omitted = sandbox_result_each_skipped(result, SKIP_LIST_MAX, add_skipped, list);

    json_set(document, "skipped", list);
    json_set_int(document, "skipped_omitted", (int64_t)omitted);
}

static json_object *error_json(const struct error *error)
{
    json_object *object = json_new_object();

    json_set_text(object, "code", error_code_name(error->code));
    json_set_path(object, "message", error->message, "");
    json_object_object_del(object, "message_base64");
    return object;
}

static json_object *file_errors_json(const struct sandbox_result *result)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < result->output_count; i++) {
        if (!result->outputs[i].error.code)
            continue;
        json_object *item = error_json(&result->outputs[i].error);
        json_set_path(item, "path", copy_report_root(&result->outputs[i]), "");
        json_append(list, item);
    }
    return list;
}

static json_object *milliseconds_json(int64_t nanoseconds)
{
    double value = (double)nanoseconds / (double)MILLISECOND;
    char text[32];

    snprintf(text, sizeof(text), "%.1f", value);
    return json_object_new_double_s(value, text);
}

static json_object *usage_json(const struct sandbox_result *result)
{
    const struct process_outcome *process = &result->process;
    int64_t end = process->ended_at     ? process->ended_at
                  : result->finished_at ? result->finished_at
                                        : result->requested_at;
    json_object *usage = json_new_object();

    json_set(usage, "start_ms",
             process->started_at ? milliseconds_json(process->started_at - result->requested_at)
                                 : NULL);
    json_set(usage, "wall_ms", milliseconds_json(end - result->requested_at));
    json_set(usage, "cpu_ms", milliseconds_json(result->usage.cpu_time));
    json_set_int(usage, "max_memory_bytes", (int64_t)result->usage.max_memory);
    json_set_int(usage, "oom_kills", process->oom_kills);
    return usage;
}

void sandbox_result_set_confinement(const struct sandbox_result *result, json_object *object)
{
    static const char *const keys[] = {"jail", "accelerator", "confinement", "driver", "domain"};
    json_object *value;

    json_set(object, "jail", json_new_array());
    for (size_t i = 0; i < ARRAY_LEN(keys); i++) {
        if (json_object_object_get_ex(result->confinement, keys[i], &value))
            json_set(object, keys[i], json_object_get(value));
    }
}

void sandbox_result_read_vm(struct sandbox_result *result, json_object *vm)
{
    static const char *const starts[] = {"pool", "snapshot", "cold"};
    const char *start = json_get_text(vm, "start");

    for (size_t i = 0; start && i < ARRAY_LEN(starts); i++) {
        if (!strcmp(start, starts[i]))
            result->start = starts[i];
    }
    json_release(&result->confinement);
    result->confinement = json_copy(json_get(vm, "confinement", json_type_object));
}

static json_object *sandbox_json(const struct sandbox_result *result)
{
    json_object *sandbox = json_new_object();

    json_set_text(sandbox, "engine", result->engine);
    json_set_text(sandbox, "start", result->start);
    json_set_text(sandbox, "image", NULL);
    if (result->image)
        json_set_path(sandbox, "image", result->image, "");
    json_set_text(sandbox, "image_digest", *result->image_digest ? result->image_digest : NULL);
    sandbox_result_set_confinement(result, sandbox);
    return sandbox;
}

static void set_status(json_object *document, const struct sandbox_result *result)
{
    const struct process_outcome *process = &result->process;
    bool killed = result->status == STATUS_SIGNALED || result->status == STATUS_OUT_OF_MEMORY;
    const char *limit = process->limit == LIMIT_CPU_TIME ? "cpu_time" : "timeout";

    json_set_flag(document, "ok", sandbox_result_is_ok(result));
    json_set_text(document, "status", status_names[result->status]);
    json_set(document, "exit_code",
             result->status == STATUS_EXITED ? json_object_new_int(process->exit_code) : NULL);
    json_set(document, "signal",
             killed && process->signal ? json_object_new_int(process->signal) : NULL);
    json_set_text(document, "limit", result->status == STATUS_TIMED_OUT ? limit : NULL);
}

static void set_output(json_object *document, const char *key, const struct capture *capture)
{
    const struct buffer *bytes = &capture->bytes;
    size_t size = capture->truncated ? text_whole_size(bytes->data, bytes->size) : bytes->size;

    json_set_bytes(document, key, bytes->data, size);
}

/* Denials quote what the caller asked for, which may not be valid UTF-8. */
static json_object *copy_as_valid_utf8(json_object *value)
{
    SCOPED_BUFFER struct buffer text = {0};
    json_object *copy = NULL;
    struct error err;
    size_t size;
    const char *written = json_format(value, false, &size);

    unicode_append_valid(&text, written, size);
    if (document_parse(text.data, text.size, &copy, &err) < 0)
        abort();
    return copy;
}

static void set_errors_and_usage(json_object *document, const struct sandbox_result *result)
{
    json_set(document, "file_errors", file_errors_json(result));
    json_set(document, "denials",
             result->denials ? copy_as_valid_utf8(result->denials) : json_new_array());
    json_set(document, "usage", usage_json(result));
    json_set(document, "error",
             sandbox_result_has_error(result) ? error_json(&result->error) : NULL);
}

json_object *sandbox_result_summary(const struct sandbox_result *result)
{
    json_object *summary = json_new_object();

    set_status(summary, result);
    set_errors_and_usage(summary, result);
    if (result->totals)
        json_set(summary, "totals", json_object_get(result->totals));
    return summary;
}

json_object *sandbox_result_json(const struct sandbox_result *result)
{
    const struct capture *outputs = result->process.outputs;
    json_object *document = json_new_object();

    json_set_text(document, "id", result->id);
    set_status(document, result);
    set_output(document, "stdout", &outputs[0]);
    set_output(document, "stderr", &outputs[1]);
    json_set_flag(document, "stdout_truncated", outputs[0].truncated);
    json_set_flag(document, "stderr_truncated", outputs[1].truncated);
    if (result->is_call)
        json_set(document, "output", json_object_get(result->output));
    json_set(document, "files", copy_reports_json(result->outputs, result->output_count));
    set_skipped(document, result);
    if (result->changes)
        json_set(document, "changes", json_object_get(result->changes));
    if (result->decision)
        json_set(document, "decision", copy_as_valid_utf8(result->decision));
    json_set(document, "sandbox", sandbox_json(result));
    set_errors_and_usage(document, result);
    return document;
}
