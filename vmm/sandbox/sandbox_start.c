/* The creator's side of the requests in launch.h. sandbox.h declares it. */
#include <fcntl.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/lock.h"
#include "vmm/base/room.h"
#include "vmm/engine/guest.h"
#include "vmm/sandbox/egress_plan.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/sandbox.h"
#include "vmm/sandbox/spec.h"

/* After a connection to the guest ends, the supervisor may wait 2 s for its monitor to say why. */
#define EXPLAIN_TIMEOUT (5 * SECOND)

static bool expects_python(const struct sandbox *sandbox)
{
    json_object *warm_up = spec_part(spec_part(sandbox->spec, "vm"), "warm_up");

    if (sandbox->request.session.wanted)
        return json_get_text(warm_up, "imports");
    return !strncmp(basename(sandbox->command.argv[0]), "python", strlen("python"));
}

json_object *sandbox_poolable_vm(const struct sandbox *sandbox, const struct image **image)
{
    *image = &sandbox->image;
    return sandbox->request.cold || sandbox->request.session.origin
               ? NULL
               : spec_part(sandbox->spec, "vm");
}

static int send_boot(struct sandbox *sandbox, struct error *err)
{
    const struct origin_vm *origin = sandbox->request.session.origin;
    struct message_fds fds = {{sandbox->image.root}, 1};
    json_object *request = json_new_object();

    if (origin)
        fds.fds[fds.count++] = origin->file;
    if (origin && origin->base >= 0)
        fds.fds[fds.count++] = origin->base;
    json_set_flag(request, "disk_only", origin && origin->disk_only);
    json_set(request, "vm", json_object_get(spec_part(sandbox->spec, "vm")));
    json_set_int(request, "volumes", (int64_t)json_length(sandbox->volumes));
    json_set_flag(request, "may_idle", sandbox->request.session.wanted);
    json_set_flag(request, "expects_python", expects_python(sandbox));
    return supervisor_send_boot(sandbox->supervisor, request, &fds, sandbox->image.layers, err);
}

/* The count at admission is repeated under the lock, since other commands may be starting too. */
static int check_room_for_session(const struct sandbox_request *request, struct error *err)
{
    struct store_usage usage;

    if (store_check_name(request->key_id, request->session.name, false, err) < 0)
        return -1;
    if (!request->policy || request->key_id)
        return 0;
    if (store_measure(NULL, &usage, err) < 0)
        return -1;
    if (usage.sessions < request->policy->sessions_max)
        return 0;
    return fail(err, ERROR_QUOTA_EXCEEDED, "as many are open as the policy's sessions.max allows");
}

/* A copy, since the snapshot of a fork has lost its name by now. */
static int inherit_baseline(const struct sandbox *sandbox, struct error *err)
{
    const int baseline = sandbox->request.session.origin->baseline;
    struct stat info;

    if (baseline < 0)
        return 0;
    SCOPED_FD int copy = openat(sandbox->entry.folder, STORE_BASELINE,
                                O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (copy < 0 || fstat(baseline, &info) < 0 || room_check(copy, 0, (uint64_t)info.st_size) < 0)
        return fail_state_write(err, "cannot copy the sandbox's baseline");
    for (off_t done = 0; done < info.st_size;) {
        if (sendfile(copy, baseline, &done, (size_t)(info.st_size - done)) <= 0)
            return fail_state_write(err, "cannot copy the sandbox's baseline");
    }
    return 0;
}

static int make_folder(struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    const bool checks_name = request->session.name && !request->session.name_is_free;
    const bool counts = request->session.wanted && (checks_name || !request->key_id);
    SCOPED_FD int lock = counts ? store_lock_key(request->key_id, err) : -1;

    if ((counts && (lock < 0 || check_room_for_session(request, err) < 0)) ||
        store_create(&sandbox->entry, sandbox->spec, request->session.note, err) < 0)
        return -1;
    /* If this fails, the first save copies the image: see pinned_image_complete(). The recorder
     * links the layers that are in the image store, which a snapshot's may not be. */
    if (json_get_flag(spec_part(sandbox->spec, "vm"), "can_save"))
        pinned_image_link(sandbox->image.root,
                          request->session.origin ? sandbox->image.layers : NULL,
                          sandbox->entry.folder);
    return request->session.origin ? inherit_baseline(sandbox, err) : 0;
}

/* Sets *entry to the sandbox's locked folder, or to NULL for a run that needs none. */
static int prepare_folder(struct sandbox *sandbox, const struct sandbox_entry **entry,
                          struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;

    *entry = request->session.resumes;
    if (*entry) {
        unlinkat((*entry)->folder, STORE_CONTROL, 0);
        return 0;
    }
    if (request->unlisted)
        return 0;
    *entry = &sandbox->entry;
    return make_folder(sandbox, err);
}

static int send_open(struct sandbox *sandbox, const struct sandbox_entry *entry, struct error *err)
{
    SCOPED_JSON json_object *plan = NULL;
    struct message_fds fds = {0};

    if (egress_plan_make(sandbox, &plan, err) < 0)
        return -1;
    json_object *sources = spec_part(spec_part(plan, "private"), "sources");
    SCOPED_FD int environment = plan ? supervisor_gateway_environment(sources, err) : -1;
    if (plan && environment < 0)
        return -1;
    if (plan)
        fds.fds[fds.count++] = environment;
    if (entry && lock_try(entry->lock, LOCK_OF_SUPERVISOR) < 0)
        return fail_errno(err, "cannot lock the sandbox's folder");
    if (entry) {
        fds.fds[fds.count++] = entry->folder;
        fds.fds[fds.count++] = entry->lock;
    }

    json_object *request = json_new_object();
    json_set(request, "spec", json_object_get(sandbox->spec));
    json_set(request, "image_env", json_object_get(sandbox->image.env));
    json_set(request, "env", json_new_text_array(sandbox->request.env));
    json_set(request, "egress", TAKE(plan));
    json_set_int(request, "requested", sandbox->result->requested_at);
    return supervisor_send(sandbox->supervisor, "open", request, &fds, err);
}

int sandbox_start(struct sandbox *sandbox, struct error *err)
{
    struct supervisor_handle *supervisor = sandbox->supervisor;
    const struct sandbox_entry *entry;

    if (supervisor->process.pidfd < 0 && supervisor_spawn(supervisor, err) < 0)
        return -1;
    sandbox->end_watch = &supervisor->lifeline;
    sandbox->client =
        (struct sandbox_client){-1, supervisor->launcher, .cancel = sandbox->request.cancel};
    supervisor->lifeline.cancel = sandbox->request.cancel;
    /* The decision is synced to disk while the VM boots, and before the guest is sent anything. */
    if ((!supervisor->booted && send_boot(sandbox, err) < 0) ||
        prepare_folder(sandbox, &entry, err) < 0 || audit_sync(&sandbox->audit.log, err) < 0 ||
        send_open(sandbox, entry, err) < 0)
        return -1;
    /* A server must not hold these descriptors for as long as a run lasts. */
    layer_files_release(&sandbox->image.layers);

    SCOPED_JSON json_object *answer = control_answer(&supervisor->lifeline, err);
    supervisor->lifeline.cancel = -1;
    supervisor->opened = answer && !control_error_read(spec_part(answer, "error"), err);
    sandbox_result_read_vm(sandbox->result, answer);
    return supervisor->opened ? 0 : -1;
}

/* Nothing cancels this wait, since the answer decides who records the sandbox's end. */
int sandbox_detach(struct sandbox *sandbox, struct error *err)
{
    struct supervisor_handle *supervisor = sandbox->supervisor;
    const struct sandbox_entry *resumed = sandbox->request.session.resumes;

    /* This is done last, so that a snapshot that is refused is left as it was. */
    if ((resumed && store_write_synced(resumed->folder, STORE_SPEC, sandbox->spec, err) < 0) ||
        supervisor_send(supervisor, "detach", NULL, NULL, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer = control_answer(&supervisor->lifeline, err);
    if (!answer)
        return -1;
    if (json_get_text(answer, "reason")) {
        sandbox->end_report = TAKE(answer);
        return fail_ended(err);
    }
    link_close(&supervisor->lifeline);
    fd_close(&supervisor->launcher);
    store_close(&sandbox->entry);
    if (sandbox->request.session.resumes)
        fd_close(&sandbox->request.session.resumes->lock);
    sandbox->result->detached = true;
    sandbox->result->status = STATUS_ALLOWED;
    return 0;
}

bool sandbox_await_end(struct sandbox *sandbox, int64_t timeout)
{
    struct error ignored;

    if (!sandbox->end_report && sandbox->end_watch) {
        sandbox->end_watch->timeout_left = timeout;
        sandbox->end_report = control_answer(sandbox->end_watch, &ignored);
    }
    return sandbox->end_report;
}

bool sandbox_is_lost(const struct error *err)
{
    return guest_is_lost(err) || err->code == ERROR_SESSION_ENDED;
}

void sandbox_explain(struct sandbox *sandbox, struct error *err)
{
    if (!sandbox_is_lost(err))
        return;
    if (sandbox_await_end(sandbox, EXPLAIN_TIMEOUT))
        control_error_read(spec_part(sandbox->end_report, "error"), err);
    else if (sandbox->supervisor && sandbox->end_watch &&
             fd_wait(sandbox->end_watch->fd, POLLRDHUP, clock_now()) == 0)
        error_set(err, ERROR_HOST_ERROR, "the sandbox's supervisor was killed, or crashed");
}
