#include "vmm/sandbox/audit_context.h"

#include <string.h>

#include "vmm/audit/payer.h"
#include "vmm/base/identity.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/copy/real_path.h"
#include "vmm/protocol/guest_text.h"

#define TASK_ID_MAX 256
#define LABELS_MAX 64
#define LABEL_SIZE_MAX 1024
#define OWN_LABEL_PREFIX "mayfly."
/* A shorter value of a variable is no secret, and masking it would garble ordinary text. */
#define MASKED_VALUE_MIN 8
#define FILES_PER_EVENT 1000
#define FILES_LISTED_MAX (16 * MIB) /* of JSON, in one direction */

/* Invalid UTF-8 is refused too: two names that differ only in bad bytes would be recorded as
 * one. */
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

int audit_context_check_task(const char *task, struct error *err)
{
    if (is_one_line(task, TASK_ID_MAX))
        return 0;
    return fail(err, ERROR_BAD_USAGE, "a task id is one line of 1 to %d bytes of UTF-8",
                TASK_ID_MAX);
}

int audit_context_check_label(const char *label, struct error *err)
{
    if (*label != '=' && strchr(label, '=') && is_one_line(label, LABEL_SIZE_MAX))
        return 0;
    return fail(err, ERROR_BAD_USAGE,
                "the label '%.80s' is not KEY=VALUE in one line of at most %d bytes of UTF-8",
                label, LABEL_SIZE_MAX);
}

json_object *audit_context_labels_from(json_object *metadata)
{
    json_object *labels = json_new_array();
    size_t omitted = 0;

    if (!metadata)
        return labels;
    json_object_object_foreach (metadata, key, value) {
        if (!strncmp(key, OWN_LABEL_PREFIX, strlen(OWN_LABEL_PREFIX)))
            continue;
        SCOPED_FREE char *label = text_format("%s=%s", key, json_text(value) ?: "");
        if (*key && !strchr(key, '=') && json_text(value) && is_one_line(label, LABEL_SIZE_MAX) &&
            json_length(labels) < LABELS_MAX - 1)
            json_append_text(labels, label);
        else
            omitted++;
    }
    SCOPED_FREE char *count = text_format(OWN_LABEL_PREFIX "omitted=%zu", omitted);
    if (omitted > 0)
        json_append_text(labels, count);
    return labels;
}

static int add_labels(json_object *context, const char *const *list, struct error *err)
{
    SCOPED_JSON json_object *labels = json_new_object();

    for (size_t i = 0; list[i]; i++) {
        size_t length = strcspn(list[i], "=");
        SCOPED_FREE char *key = text_copy_n(list[i], length);
        if (i == LABELS_MAX)
            return fail(err, ERROR_BAD_USAGE, "there are more than %d labels", LABELS_MAX);
        if (audit_context_check_label(list[i], err) < 0)
            return -1;
        if (json_get_text(labels, key))
            return fail(err, ERROR_BAD_USAGE, "the label '%s' is given twice", key);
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
    if (request->task && audit_context_check_task(request->task, err) < 0)
        return NULL;
    if (request->task)
        json_set_text(context, "task", request->task);
    if (request->labels && add_labels(context, request->labels, err) < 0)
        return NULL;
    if (request->tool)
        json_set_text(context, "tool", request->tool);
    return TAKE(context);
}

static json_object *describe_copy_paths(const struct copy_path *copy_paths, size_t count)
{
    json_object *list = json_new_array();
    char real[PATH_MAX];

    for (size_t i = 0; i < count; i++) {
        json_object *entry = json_new_object();
        json_set_path(entry, "host",
                      copy_path_real(&copy_paths[i], real) ? real : copy_paths[i].host, "");
        json_set_path(entry, "guest", copy_paths[i].guest, "");
        json_append(list, entry);
    }
    return list;
}

void audit_context_set_copies(json_object *details, const struct sandbox_request *request)
{
    json_set(details, "inputs", describe_copy_paths(request->inputs, request->input_count));
    json_set(details, "outputs", describe_copy_paths(request->outputs, request->output_count));
    if (request->changes)
        json_set(details, "changes", describe_copy_paths(request->changes, 1));
    const char *const *hosts = request->requested_egress.changed ?: request->requested_egress.allow;
    if (hosts)
        json_set(details, "allow", json_new_text_array(hosts));
    if (request->requested_egress.secrets)
        json_set(details, "secrets", json_new_text_array(request->requested_egress.secrets));
    if (request->layer >= 0)
        json_set_flag(details, "build", true);
    if (request->volumes)
        json_set(details, "volumes", json_new_text_array(request->volumes));
    if (request->layer_name)
        json_set_text(details, "build_name", request->layer_name);
    if (request->exclude && *request->exclude)
        json_set(details, "exclude", json_new_text_array(request->exclude));
}

json_object *audit_context_describe_limits(const struct limits *limits)
{
    json_object *object = json_new_object();

    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++) {
        if (limits->of[limit] != LIMIT_UNSET)
            json_set_text(object, limit_kinds[limit].name,
                          limit_format(limit, limits->of[limit]).text);
    }
    return object;
}

json_object *audit_context_variable_names(const char *const *env)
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
    const struct origin_vm *origin = request->session.origin;
    struct stream_digest input;

    if (request->tool) {
        stream_digest_begin(&input, full_input);
        stream_digest_add(&input, request->io.input_data, request->io.input_size);
        json_set(details, "input", stream_digest_end(&input));
        if (request->input_file)
            json_set_path(details, "input_file", request->input_file, "");
    } else {
        json_set(details, "command", json_new_text_array(request->command));
        json_set(details, "env", audit_context_variable_names(request->env));
        if (request->env_files)
            json_set(details, "env_files", json_new_text_array(request->env_files));
        json_set_text(details, "user", request->user);
        json_set_text(details, "workdir", request->workdir);
        json_set_text(details, "image", request->image);
    }
    json_set_text(details, "engine", request->engine);
    json_set(details, "limits", audit_context_describe_limits(&limits));
    audit_context_set_copies(details, request);
    if (request->publish)
        json_set(details, "publish", json_new_text_array(request->publish));
    if (request->session.wanted)
        json_set_flag(details, "session", true);
    if (request->session.wanted && request->session.expires_in > 0)
        json_set_text(details, "lifetime", units_format_duration(request->session.expires_in).text);
    if (request->session.name)
        json_set_text(details, "name", request->session.name);
    if (origin) {
        const char *source = json_get_text(origin->spec, "source");
        json_set_text(details, "resumes", source ? source : json_get_text(origin->spec, "id"));
    }
    if (request->is_volume_helper)
        json_set_flag(details, "volume_helper", true);
    if (request->stored.is_repeat)
        json_set_flag(details, "after_restart", true);
    if (request->dry_run)
        json_set_flag(details, "dry_run", true);
    return details;
}

int audit_context_join(struct audit_context *audit, const struct sandbox_request *request,
                       const char *id, struct error *err)
{
    const struct policy *policy = request->policy;
    struct audit_settings settings = {request->audit_file, .key_file = request->audit_key_file};
    SCOPED_JSON json_object *context = make_context(request, id, err);

    if (policy)
        policy_complete_audit(policy, &settings);
    for (size_t i = 0; i < ARRAY_LEN(audit->streams); i++)
        stream_digest_begin(&audit->streams[i], policy && (i == 0 ? policy->audit.full_input
                                                                  : policy->audit.full_output));
    audit->tool = policy && request->tool ? policy_tool(policy, request->tool) : NULL;
    audit->streams[2].keeps_tail = audit->tool && !policy->audit.hash_output;
    if (!context || audit_payer_admit(err) < 0 || audit_open(&audit->log, &settings, err) < 0)
        return -1;
    audit->context = TAKE(context);
    return 0;
}

int audit_context_record_request(struct audit_context *audit, const struct sandbox_request *request,
                                 struct error *err)
{
    SCOPED_JSON json_object *details = describe_request(request, audit->streams[0].keeps_text);

    return audit_add(&audit->log, "request", audit->context, details, err);
}

void audit_context_close(struct audit_context *audit)
{
    for (size_t i = 0; i < ARRAY_LEN(audit->streams); i++)
        stream_digest_free(&audit->streams[i]);
    json_release(&audit->context);
    audit_close(&audit->log);
}

int audit_context_write(struct audit_context *audit, const char *event, json_object *details,
                        struct error *err)
{
    SCOPED_JSON json_object *taken = details;

    if (audit_add(&audit->log, event, audit->context, taken, err) < 0)
        return -1;
    return audit_flush(&audit->log, err);
}

/* Summarises the files from `first` on: their count, and a hash of their JSON entries, one to a
 * line. */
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

void audit_context_set_files(json_object *details, json_object *all, size_t max)
{
    json_object *files = json_new_array();

    for (size_t i = 0; i < MIN(json_length(all), max); i++)
        json_append(files, json_object_get(json_object_array_get_idx(all, i)));
    json_set(details, "files", files);
    if (json_length(all) > max)
        json_set(details, "omitted", summarise_files(all, max));
}

int audit_context_add_files(struct audit_context *audit, const char *direction,
                            const struct copy_report *reports, size_t count, struct error *err)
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
        if (audit_add(&audit->log, "files", audit->context, details, err) < 0)
            return -1;
    }
    return 0;
}

/* A tool's caller does not get its stderr, so the log keeps the end of it for the operator, if the
 * tool has failed. The tool may have printed its variables, whose values are not to be recorded. */
static void prepare_stderr(struct audit_context *audit, const struct sandbox_result *result)
{
    struct stream_digest *digest = &audit->streams[2];

    digest->keeps_tail &= !sandbox_result_is_ok(result);
    for (size_t i = 0; digest->keeps_tail && i < audit->tool->env.count; i++) {
        const char *value = strchr(audit->tool->env.items[i], '=') + 1;
        if (strlen(value) >= MASKED_VALUE_MIN)
            stream_digest_mask_tail(digest, value);
    }
}

int audit_context_write_result(struct audit_context *audit, const struct sandbox_result *result,
                               struct error *err)
{
    static const char *const names[] = {"stdin", "stdout", "stderr"};

    if (audit_context_add_files(audit, "out", result->outputs, result->output_count, err) < 0)
        return -1;
    prepare_stderr(audit, result);
    json_object *details = sandbox_result_summary(result);
    if (result->cancelled_by)
        json_set(details, "by", json_object_get(result->cancelled_by));
    for (size_t i = 0; result->process.started_at && !result->is_session && i < ARRAY_LEN(names);
         i++)
        json_set(details, names[i], stream_digest_end(&audit->streams[i]));
    return audit_context_write(audit, "result", details, err);
}
