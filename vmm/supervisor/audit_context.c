#include "vmm/supervisor/audit_context.h"

#include <string.h>

#include "vmm/base/identity.h"
#include "vmm/base/json_list.h"
#include "vmm/base/unicode.h"
#include "vmm/copy/real_path.h"
#include "vmm/protocol/guest_text.h"

#define TASK_ID_MAX 256
#define LABELS_MAX 64
#define LABEL_SIZE_MAX 1024
#define TEXT_KEPT_MAX (8 * MIB)
#define FILES_PER_EVENT 1000
#define FILES_LISTED_MAX (16 * MIB) /* of JSON, in one direction */

void witness_begin(struct witness *witness, bool keeps_text)
{
    *witness = (struct witness){.keeps_text = keeps_text};
    sha256_begin(&witness->hash);
}

void witness_add(struct witness *witness, const void *data, size_t size)
{
    struct error ignored;

    witness->size += size;
    sha256_add(&witness->hash, data, size);
    /* Without memory for more, the record says that its text is truncated. */
    if (witness->keeps_text &&
        buffer_append(&witness->text, data, MIN(size, TEXT_KEPT_MAX - witness->text.size),
                      &ignored) < 0)
        witness->keeps_text = false;
}

json_object *witness_end(struct witness *witness)
{
    json_object *record = json_new_object();

    json_set_int(record, "size", (int64_t)witness->size);
    json_set_text(record, "sha256", sha256_end(&witness->hash).hex);
    if (witness->keeps_text || witness->text.data) {
        json_set_bytes(record, "text", witness->text.data, witness->text.size);
        json_set_flag(record, "truncated", witness->text.size < witness->size);
    }
    buffer_free(&witness->text);
    return record;
}

void trail_witness(struct trail *trail, int stream, const void *data, size_t size)
{
    witness_add(&trail->streams[stream], data, size);
}

/* Two names that differ only in bad bytes would be recorded as one. */
static bool is_one_line(const char *text, size_t limit)
{
    size_t size = strlen(text);
    uint32_t point;

    for (size_t at = 0, length; at < size; at += length) {
        length = unicode_decode(text + at, size - at, &point);
        if (length == 0 || point < ' ')
            return false;
    }
    return size > 0 && size <= limit;
}

int trail_check_task(const char *task, struct error *err)
{
    if (is_one_line(task, TASK_ID_MAX))
        return 0;
    return fail(err, "bad_usage", "a task id is one line of 1 to %d bytes of UTF-8", TASK_ID_MAX);
}

int trail_check_label(const char *label, struct error *err)
{
    if (*label != '=' && strchr(label, '=') && is_one_line(label, LABEL_SIZE_MAX))
        return 0;
    return fail(err, "bad_usage",
                "the label '%.80s' is not KEY=VALUE in one line of at most %d bytes of UTF-8",
                label, LABEL_SIZE_MAX);
}

static int add_labels(json_object *context, const char *const *list, struct error *err)
{
    SCOPED_JSON json_object *labels = json_new_object();

    for (size_t i = 0; list[i]; i++) {
        size_t length = strcspn(list[i], "=");
        SCOPED_FREE char *key = strndup(list[i], length);
        if (!key)
            return fail_memory(err);
        if (i == LABELS_MAX)
            return fail(err, "bad_usage", "there are more than %d labels", LABELS_MAX);
        if (trail_check_label(list[i], err) < 0)
            return -1;
        if (json_get_text(labels, key))
            return fail(err, "bad_usage", "the label '%s' is given twice", key);
        json_set_text(labels, key, list[i] + length + 1);
    }
    json_set(context, "labels", TAKE(labels));
    return 0;
}

static json_object *describe_caller(const struct sandbox_request *request)
{
    if (!request->key_id)
        return identity_describe();
    json_object *caller = json_new_object();
    json_set_text(caller, "key", request->key_name);
    json_set_text(caller, "key_id", request->key_id);
    json_set_text(caller, "peer", request->peer);
    return caller;
}

static json_object *make_context(const struct sandbox_request *request, const char *id,
                                 struct error *err)
{
    SCOPED_JSON json_object *context = json_new_object();

    json_set_text(context, "id", id);
    json_set(context, "caller", describe_caller(request));
    if (request->task && trail_check_task(request->task, err) < 0)
        return NULL;
    if (request->task)
        json_set_text(context, "task", request->task);
    if (request->labels && add_labels(context, request->labels, err) < 0)
        return NULL;
    if (request->tool)
        json_set_text(context, "tool", request->tool);
    return TAKE(context);
}

static json_object *describe_places(const struct place *places, size_t count)
{
    json_object *list = json_new_array();
    char real[PATH_MAX];

    for (size_t i = 0; i < count; i++) {
        json_object *entry = json_new_object();
        json_set_path(entry, "host", place_real_path(&places[i], real) ? real : places[i].host, "");
        json_set_path(entry, "guest", places[i].guest, "");
        json_append(list, entry);
    }
    return list;
}

void trail_set_copies(json_object *details, const struct sandbox_request *request)
{
    json_set(details, "inputs", describe_places(request->inputs, request->input_count));
    json_set(details, "outputs", describe_places(request->outputs, request->output_count));
    if (request->changes)
        json_set(details, "changes", describe_places(request->changes, 1));
    if (request->reach.allow)
        json_set(details, "allow", json_new_text_array(request->reach.allow));
    if (request->reach.secrets)
        json_set(details, "secrets", json_new_text_array(request->reach.secrets));
    if (request->layer >= 0)
        json_set_flag(details, "build", true);
    if (request->layer_name)
        json_set_text(details, "build_name", request->layer_name);
    if (request->exclude && *request->exclude)
        json_set(details, "exclude", json_new_text_array(request->exclude));
}

json_object *trail_describe_limits(const struct limits *limits)
{
    json_object *object = json_new_object();

    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++) {
        if (limits->of[limit] != LIMIT_UNSET)
            json_set_text(object, limit_kinds[limit].name,
                          limit_format(limit, limits->of[limit]).text);
    }
    return object;
}

json_object *trail_variable_names(const char *const *env)
{
    json_object *names = json_new_array();

    for (; env && *env; env++)
        json_append(names, json_object_new_string_len(*env, (int)strcspn(*env, "=")));
    return names;
}

static json_object *describe_request(const struct sandbox_request *request, bool full_input)
{
    json_object *details = json_new_object();
    const struct limits limits = sandbox_request_limits(request);
    struct witness input;

    if (request->tool) {
        witness_begin(&input, full_input);
        witness_add(&input, request->io.input_data, request->io.input_size);
        json_set(details, "input", witness_end(&input));
        if (request->input_file)
            json_set_path(details, "input_file", request->input_file, "");
    } else {
        json_set(details, "command", json_new_text_array(request->command));
        json_set(details, "env", trail_variable_names(request->env));
        json_set_text(details, "user", request->user);
        json_set_text(details, "workdir", request->workdir);
        json_set_text(details, "image", request->image);
    }
    json_set_text(details, "engine", request->engine);
    json_set(details, "limits", trail_describe_limits(&limits));
    trail_set_copies(details, request);
    if (request->session)
        json_set_flag(details, "session", true);
    if (request->origin)
        json_set_text(details, "resumes", request->origin->id);
    if (request->dry_run)
        json_set_flag(details, "dry_run", true);
    return details;
}

int trail_join(struct trail *trail, const struct sandbox_request *request, const char *id,
               struct error *err)
{
    const struct policy *policy = request->policy;
    struct audit_settings settings = {request->audit_file, .key_file = request->audit_key_file};
    SCOPED_JSON json_object *context = make_context(request, id, err);

    if (policy)
        policy_complete_audit(policy, &settings);
    for (size_t i = 0; i < ARRAY_LEN(trail->streams); i++)
        witness_begin(&trail->streams[i],
                      policy && (i == 0 ? policy->audit.full_input : policy->audit.full_output));
    if (!context || audit_open(&trail->log, &settings, err) < 0)
        return -1;
    trail->context = TAKE(context);
    return 0;
}

int trail_record_request(struct trail *trail, const struct sandbox_request *request,
                         struct error *err)
{
    SCOPED_JSON json_object *details = describe_request(request, trail->streams[0].keeps_text);

    return audit_add(&trail->log, "request", trail->context, details, err);
}

void trail_close(struct trail *trail)
{
    for (size_t i = 0; i < ARRAY_LEN(trail->streams); i++)
        buffer_free(&trail->streams[i].text);
    json_release(&trail->context);
    audit_close(&trail->log);
}

int trail_write(struct trail *trail, const char *event, json_object *details, struct error *err)
{
    SCOPED_JSON json_object *taken = details;

    if (audit_add(&trail->log, event, trail->context, taken, err) < 0)
        return -1;
    return audit_flush(&trail->log, err);
}

/* Stands for the files from `first` on: their number, and a hash of their entries, a line each. */
static json_object *summarise_files(json_object *all, size_t first)
{
    json_object *omitted = json_new_object();
    struct sha256 hash;
    size_t size;

    sha256_begin(&hash);
    for (size_t i = first; i < json_object_array_length(all); i++) {
        const char *text = json_format(json_object_array_get_idx(all, i), false, &size);
        sha256_add(&hash, text, size);
        sha256_add(&hash, "\n", 1);
    }
    json_set_int(omitted, "count", (int64_t)(json_object_array_length(all) - first));
    json_set_text(omitted, "sha256", sha256_end(&hash).hex);
    return omitted;
}

int trail_add_files(struct trail *trail, const char *direction, const struct copy_report *reports,
                    size_t count, struct error *err)
{
    SCOPED_JSON json_object *all = copy_reports_json(reports, count);
    const size_t total = json_object_array_length(all);
    size_t listed = 0;

    for (size_t next = 0; next < total && listed < FILES_LISTED_MAX;) {
        SCOPED_JSON json_object *details = json_new_object();
        json_object *files = json_new_array();
        const size_t end = MIN(total, next + FILES_PER_EVENT);

        for (; next < end && listed < FILES_LISTED_MAX; next++) {
            json_object *file = json_object_array_get_idx(all, next);
            listed += strlen(json_format(file, false, NULL));
            json_append(files, json_object_get(file));
        }
        json_set_text(details, "direction", direction);
        json_set(details, "files", files);
        if (next < total && listed >= FILES_LISTED_MAX)
            json_set(details, "omitted", summarise_files(all, next));
        if (audit_add(&trail->log, "files", trail->context, details, err) < 0)
            return -1;
    }
    return 0;
}

int trail_write_result(struct trail *trail, const struct sandbox_result *result, struct error *err)
{
    static const char *const names[] = {"stdin", "stdout", "stderr"};

    if (trail_add_files(trail, "out", result->outputs, result->output_count, err) < 0)
        return -1;
    json_object *details = sandbox_result_summary(result);
    for (size_t i = 0; result->process.started_at && !result->is_session && i < ARRAY_LEN(names);
         i++)
        json_set(details, names[i], witness_end(&trail->streams[i]));
    return trail_write(trail, "result", details, err);
}
