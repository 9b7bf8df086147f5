/* A sandbox's copies in and out. sandbox.h declares them. */
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/changes.h"
#include "vmm/copy/collisions.h"
#include "vmm/patch/patch.h"
#include "vmm/sandbox/input_aliases.h"
#include "vmm/sandbox/sandbox.h"

/* A layer can exceed the disk's size: it has a header for each file, and a full copy of each image
 * folder that was renamed. */
#define LAYER_SIZE_FACTOR 2
/* A baseline holds this many disks' worth of text: what is in use, what has been replaced, and a
 * new copy. */
#define BASELINE_SIZE_FACTOR 3

void sandbox_prepare_reports(struct sandbox *sandbox)
{
    const struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;

    result->input_count = request->input_count;
    result->output_count = request->output_count + (request->changes != NULL);
    result->inputs = memory_new(result->input_count, sizeof(*result->inputs));
    result->outputs = memory_new(result->output_count, sizeof(*result->outputs));
}

static const struct copy_path *find_patch(const struct sandbox_request *request)
{
    for (size_t i = 0; i < request->output_count; i++) {
        if (request->outputs[i].patch)
            return &request->outputs[i];
    }
    return NULL;
}

/* A session's folder, or -1 for a run. */
static int session_folder(const struct sandbox *sandbox)
{
    if (sandbox->request.within)
        return sandbox->request.within->folder;
    return sandbox->request.session.wanted ? sandbox->entry.folder : -1;
}

static int open_patch_base(struct sandbox *sandbox, const struct copy_path *patch,
                           struct patch_base *base, struct error *err)
{
    const bool has_path = patch->patch == PATCH_OF_GUEST_PATH;
    char path[PATH_MAX];

    if (sandbox->request.within) {
        baseline_close(&sandbox->copied_in);
        if (baseline_open(&sandbox->copied_in, session_folder(sandbox), err) < 0)
            return -1;
    }
    if (has_path && guest_path_join(sandbox->command.workdir, patch->guest, path, err) < 0)
        return -1;
    return patch_base_open(base, &sandbox->copied_in, has_path ? path : NULL, err);
}

/* A copy from the host's files joins the baseline, if a patch may be asked for. */
static int put_inputs(struct sandbox *sandbox, struct copier *copier, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const int folder = session_folder(sandbox);
    const bool may_patch = folder >= 0 || find_patch(request);
    const uint64_t size_max = BASELINE_SIZE_FACTOR * request->vm_size.disk;
    struct stat saved = {0};
    char path[PATH_MAX];

    if (folder >= 0 && request->input_count > 0)
        fstatat(folder, BASELINE_FILE, &saved, 0);
    const uint64_t room = size_max - MIN(size_max, (uint64_t)saved.st_size);
    for (size_t i = 0; i < request->input_count; i++) {
        struct copy_report *report = &sandbox->result->inputs[i];
        const struct copy_path *input = report->copy_path = &request->inputs[i];

        if (guest_path_join(sandbox->command.workdir, input->guest, path, err) < 0 ||
            (may_patch && !input->inline_file.is_set
                 ? baseline_put(&sandbox->copied_in, room, copier, input, path, &report->manifest,
                                err)
                 : files_put(copier, input, path, &report->manifest, err)) < 0)
            return fail_within(err, "cannot copy %s to %s in the guest", input->host, input->guest);
    }
    return folder < 0 ? 0 : baseline_save(&sandbox->copied_in, folder, err);
}

int sandbox_copy_in(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct copier copier = sandbox_copier(sandbox);
    const struct copy_path *patch = find_patch(request);
    SCOPED(patch_base_free) struct patch_base base = {0};
    char path[PATH_MAX];

    if (put_inputs(sandbox, &copier, err) < 0 ||
        collisions_check_inputs(sandbox->result->inputs, request->input_count, err) < 0 ||
        input_aliases_place(sandbox, err) < 0)
        return -1;
    /* Refuse now, so that no command runs for a patch that cannot be made. */
    if (patch && !request->within && open_patch_base(sandbox, patch, &base, err) < 0)
        return fail_within(err, "cannot make a patch");
    if (request->changes &&
        (guest_path_join(sandbox->command.workdir, request->changes->guest, path, err) < 0 ||
         changes_begin(&copier, path, &sandbox->baseline, err) < 0))
        return fail_within(err, "cannot watch %s for changes", request->changes->guest);
    return 0;
}

static int copy_out_one(struct sandbox *sandbox, struct copier *copier, struct copy_report *report,
                        struct error *err)
{
    SCOPED(patch_base_free) struct patch_base base = {0};
    char path[PATH_MAX];

    if (report->copy_path->patch)
        return open_patch_base(sandbox, report->copy_path, &base, err) < 0
                   ? -1
                   : patch_collect(&base, copier, report->copy_path, &report->manifest, err);
    if (guest_path_join(sandbox->command.workdir, report->copy_path->guest, path, err) < 0)
        return -1;
    /* Fold the path as the policy did. In the guest, ".." after a link would lead elsewhere. */
    if (sandbox->tool && !pathname_fold(TOOL_WORKDIR, report->copy_path->guest, path))
        return fail_errno(err, "cannot find it");
    if (report->copy_path == sandbox->request.changes)
        return changes_collect(copier, path, report->copy_path, &sandbox->baseline,
                               &report->manifest, &sandbox->result->changes, err);
    return files_get(copier, path, report->copy_path, NULL, &report->manifest, err);
}

/* A host failure that ended the VM becomes the run's error, whatever the command's status was. */
int sandbox_copy_out(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    struct sandbox_result *result = sandbox->result;
    struct copier copier = sandbox_copier(sandbox);
    const struct error *first = NULL;
    bool guest_gone = false;
    bool host_failed = false;

    copier.run_failed = !sandbox_result_is_ok(result);
    copier.earlier = result->outputs;
    for (size_t i = 0; i < result->output_count; i++) {
        struct copy_report *report = &result->outputs[i];

        report->copy_path = i < request->output_count ? &request->outputs[i] : request->changes;
        copier.earlier_count = i;
        if (!guest_gone) {
            if (copy_out_one(sandbox, &copier, report, err) == 0 ||
                (report->copy_path->inline_file.optional && err->code == ERROR_OUTPUT_MISSING))
                continue;
            if (err->code == ERROR_INTERRUPTED)
                return -1;
            guest_gone = sandbox_is_lost(err);
            sandbox_explain(sandbox, err);
            host_failed = guest_gone && !sandbox_is_lost(err);
        }
        report->error = *err;
        if (report->copy_path->patch)
            error_prefix(&report->error, "cannot make a patch");
        else
            error_prefix(&report->error, "cannot copy %s out to %s", report->copy_path->guest,
                         report->copy_path->host);
        first = first ? first : &report->error;
        if (host_failed && result->status != STATUS_ERROR)
            sandbox_result_fail(result, STATUS_ERROR, &report->error);
    }
    if (first && sandbox_result_is_ok(result))
        sandbox_result_fail(result, STATUS_ERROR, first);
    return 0;
}

int sandbox_save_layer(struct sandbox *sandbox, struct error *err)
{
    struct copier copier = sandbox_copier(sandbox);

    copier.budget.limit *= LAYER_SIZE_FACTOR;
    if (sandbox->request.layer < 0 || !sandbox_result_is_ok(sandbox->result))
        return 0;
    SCOPED_JSON json_object *lent = json_new_array();
    for (size_t i = 0; i < sandbox->result->input_count; i++) {
        struct copy_report *input = &sandbox->result->inputs[i];
        if (!input->copy_path->lent)
            continue;
        json_append_text(lent, input->manifest.root);
        if (input->manifest.alias)
            json_append_text(lent, input->manifest.alias);
        skip_list_add(&input->manifest.skipped, "", SKIP_LENT);
    }
    if (files_get_layer(&copier, sandbox->request.layer, lent, err) == 0)
        return 0;
    return fail_within(err, "cannot keep the command's changes");
}

void sandbox_note_uncopied(struct sandbox *sandbox)
{
    for (size_t i = 0; sandbox->result->process.started_at && i < sandbox->request.output_count;
         i++) {
        struct copy_report *report = &sandbox->result->outputs[i];

        if (report->copy_path || !copy_path_holds_file(&sandbox->request.outputs[i]))
            continue;
        report->copy_path = &sandbox->request.outputs[i];
        skip_list_add(&report->manifest.skipped, "", SKIP_NOT_COPIED);
    }
}
