#include "vmm/server/api/native/run_request.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/webhook.h"
#include "vmm/server/node.h"
#include "vmm/server/share.h"

#define OUTPUT_ALWAYS_HELD (256 * KIB)
#define FILE_MODE 0644

static void upload_free(struct upload *upload)
{
    for (size_t i = 0; i < upload->entry_count; i++)
        buffer_free(&upload->entries[i].content);
    free(upload->entries);
    buffer_free(&upload->content);
}

void run_request_free(struct run_request **freed)
{
    SCOPED_FREE struct run_request *run_request = TAKE(*freed);

    if (!run_request)
        return;
    for (size_t i = 0; i < run_request->copy_path_count; i++)
        copy_path_close(&run_request->copy_paths[i]);
    for (size_t i = 0; i < run_request->upload_count; i++)
        upload_free(&run_request->uploads[i]);
    free(run_request->copy_paths);
    free(run_request->uploads);
    free((void *)run_request->request.command);
    free((void *)run_request->request.env);
    free((void *)run_request->request.labels);
    free((void *)run_request->request.exclude);
    free((void *)run_request->request.requested_egress.allow);
    free((void *)run_request->request.requested_egress.secrets);
    free((void *)run_request->request.volumes);
    free((void *)run_request->collect);
    buffer_free(&run_request->input);
    json_release(&run_request->fields);
    json_release(&run_request->texts);
    output_files_free(&run_request->output_files);
    exchange_return_held(run_request->held);
    tenant_release(&run_request->tenant);
}

const char *run_request_keep_text(struct run_request *run_request, const char *text)
{
    json_append_text(run_request->texts, text);
    return json_text(json_object_array_get_idx(run_request->texts,
                                               json_object_array_length(run_request->texts) - 1));
}

struct upload *run_request_add_upload(struct run_request *run_request, const char *path,
                                      struct error *err)
{
    if (run_request->upload_count == RUN_REQUEST_FILES_MAX) {
        error_set(err, ERROR_TOO_LARGE, "there are over %d files: use an archive",
                  RUN_REQUEST_FILES_MAX);
        return NULL;
    }
    if (powerof2(run_request->upload_count))
        run_request->uploads = memory_resize(
            run_request->uploads, 2 * run_request->upload_count + 1, sizeof(*run_request->uploads));
    run_request->uploads[run_request->upload_count] =
        (struct upload){run_request_keep_text(run_request, path), .mode = FILE_MODE};
    return &run_request->uploads[run_request->upload_count++];
}

static int add_copy_path(struct run_request *run_request, const char *path,
                         struct inline_file inline_file, struct error *err)
{
    if (copy_path_inline(&run_request->copy_paths[run_request->copy_path_count], path, inline_file,
                         err) < 0)
        return fail_within(err, "'%.200s'", path);
    run_request->copy_path_count++;
    return 0;
}

/* The default outputs of a tool: each path in its `returns` that is not a pattern, if the tool has
 * made it. */
static int add_returns(struct run_request *run_request, const struct tool *tool, struct error *err)
{
    const struct inline_file output = {.sink = &run_request->output_files.sink, .optional = true};
    const size_t workdir = strlen(TOOL_WORKDIR "/");

    for (size_t i = 0; i < tool->returns.count; i++) {
        const char *path = tool->returns.items[i];
        if (!strpbrk(path, "*?[\\") &&
            add_copy_path(run_request,
                          strncmp(path, TOOL_WORKDIR "/", workdir) ? path : path + workdir, output,
                          err) < 0)
            return -1;
    }
    return 0;
}

static int build_copy_paths(struct run_request *run_request, struct error *err)
{
    struct sandbox_request *request = &run_request->request;
    const struct tool *tool =
        request->tool ? policy_tool(run_request->tenant->policy, request->tool) : NULL;
    const struct inline_file output = {.sink = &run_request->output_files.sink};
    const size_t wanted = text_list_length(run_request->collect);

    run_request->copy_paths =
        memory_new(run_request->upload_count + wanted + (tool ? tool->returns.count : 0) + 1,
                   sizeof(*run_request->copy_paths));
    for (size_t i = 0; i < run_request->upload_count; i++) {
        const struct upload *file = &run_request->uploads[i];
        const struct inline_file sent = {.data = file->content.data,
                                         .size = file->content.size,
                                         .mode = file->mode,
                                         .entries = file->entries,
                                         .entry_count = file->entry_count};
        if (add_copy_path(run_request, file->path, sent, err) < 0)
            return fail_within(err, "files");
    }
    for (size_t i = 0; i < wanted; i++) {
        if (add_copy_path(run_request, run_request->collect[i], output, err) < 0)
            return fail_within(err, "collect");
    }
    if (tool && !run_request->collect && add_returns(run_request, tool, err) < 0)
        return -1;
    request->inputs = run_request->copy_paths;
    request->input_count = run_request->upload_count;
    request->outputs = run_request->copy_paths + run_request->upload_count;
    request->output_count = run_request->copy_path_count - run_request->upload_count;
    if (!run_request->changes)
        return 0;
    request->changes = run_request->copy_paths + run_request->copy_path_count;
    return add_copy_path(run_request, run_request->changes, output, err);
}

static void hash_item(struct sha256 *hash, const void *data, uint64_t size)
{
    sha256_add(hash, &size, sizeof(size));
    sha256_add(hash, data, size);
}

/* Hashes the parsed request, not the raw body, since a form has a new boundary each time. */
static void take_fingerprint(struct run_request *run_request)
{
    const char *target = run_request->target ? run_request->target : "";
    struct sha256 hash;
    size_t size;
    const char *fields = json_format(run_request->fields, false, &size);

    sha256_begin(&hash);
    hash_item(&hash, &run_request->kind, sizeof(run_request->kind));
    hash_item(&hash, target, strlen(target));
    hash_item(&hash, fields, size);
    for (size_t i = 0; i < run_request->upload_count; i++) {
        hash_item(&hash, run_request->uploads[i].path, strlen(run_request->uploads[i].path));
        hash_item(&hash, run_request->uploads[i].content.data,
                  run_request->uploads[i].content.size);
    }
    run_request->fingerprint = sha256_end(&hash);
}

static int check_response_mode(struct run_request *run_request, const struct exchange *x,
                               struct error *err)
{
    const char *preference = exchange_header(x, "Prefer");

    run_request->async |=
        run_request->webhook || (preference && strcasestr(preference, "respond-async"));
    if (run_request->stream && (run_request->async || exchange_header(x, "Idempotency-Key")))
        return fail(err, ERROR_BAD_REQUEST,
                    "a stream is not stored, so it cannot be asynchronous or have a webhook or an "
                    "Idempotency-Key");
    if (run_request->request.detach && (run_request->stream || run_request->request.io.input_data ||
                                        run_request->collect || run_request->changes))
        return fail(err, ERROR_BAD_REQUEST,
                    "a detached command has no stdin or stream, and returns no files");
    return 0;
}

/* What a command in a sandbox brings back is charged to its key. A run's is bounded by its VM's
 * place in the server. */
static int hold_output(struct output_budget *budget, size_t size, struct error *err)
{
    struct run_request *run_request = CONTAINER_OF(budget, struct run_request, budget);
    struct held_memory *held = &run_request->held;

    held->account = held->account ?: account_of(run_request->tenant);
    if (size == 0 || held->size + size <= OUTPUT_ALWAYS_HELD)
        share_charge(held->account, RESOURCE_REQUEST_MEMORY, (int64_t)size);
    else if (share_take(held->account, RESOURCE_REQUEST_MEMORY, size, err) < 0)
        return fail_within(err, "cannot keep the command's output");
    held->size += size;
    return 0;
}

int run_request_complete(struct run_request *run_request, struct tenant *tenant, struct error *err)
{
    struct sandbox_request *request = &run_request->request;

    run_request->tenant = tenant_hold(tenant);
    run_request->form_upload_count = run_request->upload_count;
    *request = front_request(tenant);
    request->peer = run_request->peer;
    request->tool = run_request->kind == REQUEST_TOOL ? run_request->target : NULL;
    output_files_init(&run_request->output_files, service.body_max);
    run_request->budget.hold = hold_output;
    if (run_request->kind == REQUEST_EXEC)
        request->io.budget = run_request->output_files.budget = &run_request->budget;
    if (run_request_apply_fields(run_request, err) < 0)
        return -1;
    request->webhook = run_request->webhook ? &run_request->webhook_endpoint : NULL;
    if (request->webhook && !request->policy)
        return fail(err, ERROR_BAD_REQUEST, "a webhook needs a policy that names its host");
    if (request->webhook && webhook_parse(run_request->webhook, request->policy,
                                          &run_request->webhook_endpoint, err) < 0)
        return fail_within(err, "webhook");
    return node_check_task(request, err) < 0 ? -1 : build_copy_paths(run_request, err);
}

static struct run_request *run_request_new(enum request_kind kind, const char *target,
                                           const char *peer)
{
    struct run_request *run_request = memory_new(1, sizeof(*run_request));

    run_request->texts = json_new_array();
    run_request->kind = kind;
    run_request->target = run_request_keep_text(run_request, target);
    run_request->peer = run_request_keep_text(run_request, peer);
    return run_request;
}

json_object *run_request_describe(const struct run_request *run_request)
{
    json_object *about = json_new_object();
    json_object *paths = json_new_array();

    for (size_t i = 0; i < run_request->form_upload_count; i++)
        json_append_text(paths, run_request->uploads[i].path);
    json_set_int(about, "kind", run_request->kind);
    json_set_text(about, "target", run_request->target);
    json_set_text(about, "peer", run_request->peer);
    json_set(about, "uploads", paths);
    return about;
}

struct run_request *run_request_restore(json_object *about, const struct buffer *fields,
                                        struct error *err)
{
    json_object *paths = json_get(about, "uploads", json_type_array);
    SCOPED_RUN_REQUEST struct run_request *run_request =
        run_request_new((enum request_kind)spec_number(about, "kind"),
                        json_get_text(about, "target"), json_get_text(about, "peer"));

    for (size_t i = 0; i < json_length(paths); i++) {
        if (!run_request_add_upload(run_request, json_text(json_object_array_get_idx(paths, i)),
                                    err))
            return NULL;
    }
    run_request->fields = json_parse_object(fields->data, fields->size, err);
    return run_request->fields ? TAKE(run_request) : NULL;
}

static int read_body(struct run_request *run_request, struct exchange *x, struct error *err)
{
    if (exchange_has_type(x, "multipart/form-data"))
        return run_request_read_form(run_request, x, err);
    run_request->fields = exchange_read_json(x, err);
    return run_request->fields ? 0 : -1;
}

struct run_request *run_request_read(struct http_call *call, enum request_kind kind,
                                     const char *target, struct error *err)
{
    SCOPED_RUN_REQUEST struct run_request *run_request =
        run_request_new(kind, target, exchange_peer(call->x));

    if (read_body(run_request, call->x, err) < 0 || front_renew_key(call, err) < 0 ||
        run_request_complete(run_request, call->tenant, err) < 0 ||
        check_response_mode(run_request, call->x, err) < 0)
        return NULL;
    if (exchange_header(call->x, "Idempotency-Key"))
        take_fingerprint(run_request);
    run_request->held = exchange_take_held(call->x);
    return TAKE(run_request);
}
