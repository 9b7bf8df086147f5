#include "vmm/sandbox/export.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/base/room.h"
#include "vmm/copy/real_path.h"
#include "vmm/engine/snapshot.h"
#include "vmm/policy/excerpt.h"
#include "vmm/sandbox/admission.h"
#include "vmm/sandbox/archive.h"
#include "vmm/sandbox/saved.h"
#include "vmm/sandbox/spec.h"

/* The file, under another name until it is whole. */
struct output {
    struct copy_path path;
    int file;
    char draft[32];
};

static void output_close(struct output *output)
{
    if (*output->draft)
        unlinkat(output->path.fd, output->draft, 0);
    fd_close(&output->file);
    copy_path_close(&output->path);
}

static int output_begin(struct output *output, struct error *err)
{
    const char *name = output->path.host;

    if (!name) {
        output->file = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
        return output->file < 0 ? fail_errno(err, "cannot write to standard output") : 0;
    }
    if (strchr(output->path.rest, '/') || !strcmp(output->path.rest, "."))
        return fail(err, ERROR_BAD_PATH, "%s must be a file, in a folder that exists", name);
    random_hex(stpcpy(output->draft, ".mayfly-"), 16);
    output->file =
        openat(output->path.fd, output->draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return output->file < 0 ? fail_errno(err, "cannot write %s", name) : 0;
}

static int output_finish(struct output *output, struct error *err)
{
    const struct copy_path *path = &output->path;

    if (!path->host)
        return 0;
    if (fsync(output->file) < 0 || renameat(path->fd, output->draft, path->fd, path->rest) < 0)
        return fail_errno(err, "cannot write %s", path->host);
    return store_sync(path->fd, ".", err);
}

/* An error in the path is reported only if the policy grants the path. */
static int admit_export(struct sandbox *sandbox, struct copy_path *output, const char *path,
                        struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    struct error unopened = {0};

    if (path && copy_path_open_output(output, path, "/", true, &unopened) < 0)
        *output = (struct copy_path){text_copy(path), text_copy("/"), .fd = -1};
    else
        unopened.code = ERROR_NONE;
    request->outputs = output;
    request->output_count = path != NULL;
    request->policy = sandbox->session_policy =
        policy_from_excerpt(spec_part(request->within->spec, "policy"));
    if (exec_join_log(sandbox, err) < 0 ||
        admit_saved_files(sandbox, request->within->spec, err) < 0 ||
        admit_copies(sandbox, err) < 0)
        return -1;
    *err = unopened;
    return err->code ? -1 : 0;
}

static json_object *list_variables(int flat, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (snapshot_read_session(flat, &text, err) < 0)
        return NULL;
    SCOPED_JSON json_object *state =
        text.size ? json_parse_object(text.data, text.size, err) : NULL;
    SCOPED_FREE const char **env = json_text_list(json_get(state, "env", json_type_array), 0);
    return audit_context_variable_names(env);
}

/* This comes before the first byte leaves. */
static int record_export(struct sandbox *sandbox, const struct output *output, bool disk_only,
                         struct error *err)
{
    json_object *details = json_new_object();
    char path[PATH_MAX];

    json_set_text(details, "purpose", "export");
    json_set_text(details, "name", sandbox->request.within->id);
    json_set_flag(details, "disk_only", disk_only);
    json_set_text(details, "file",
                  output->path.host && copy_path_real(&output->path, path) ? path : NULL);
    if (audit_context_write(&sandbox->audit, "snapshot", details, err) < 0)
        return -1;
    return audit_sync(&sandbox->audit.log, err);
}

json_object *snapshot_export(struct sandbox_entry *snapshot, const char *path, bool disk_only,
                             struct error *err)
{
    SCOPED(output_close) struct output output = {COPY_PATH_NONE, .file = -1};
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    const struct saved_order order = {disk_only, .cancel = -1};
    struct sandbox_request request = SANDBOX_REQUEST_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    request.within = snapshot;
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(&request, NULL, &result);
    if (admit_export(sandbox, &output.path, path, err) < 0 || output_begin(&output, err) < 0 ||
        saved_open_origin(snapshot, &order, &origin, err) < 0)
        return NULL;
    SCOPED_FD int flat = openat(snapshot->folder, "..", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (flat < 0) {
        room_set_error(err, "cannot copy the snapshot");
        return NULL;
    }
    const struct vm_snapshot from = {origin.file, origin.base, origin.disk_only};
    if (snapshot_flatten(&from, !disk_only, flat, err) < 0 ||
        record_export(sandbox, &output, origin.disk_only, err) < 0 ||
        archive_write(output.file, &origin, flat, err) < 0 || output_finish(&output, err) < 0)
        return NULL;
    return list_variables(flat, err);
}
