#include "vmm/supervisor/session_snapshot.h"

#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/engine/scratch.h"
#include "vmm/supervisor/session_stream.h"

struct session_snapshot {
    atomic_uint references;
    struct resumable resumable;
    uint64_t size;

    const char *engine;
    char *image_name;
    struct vm_size vm_size;

    /* The host's state for each process. Here `kill_at` is the time that was left, not a
     * deadline. */
    struct session_process *processes;
    size_t process_count;
    uint32_t last_number;
};

/* A request to save, passed to the session's thread. The caller waits for `done`. */
struct session_save {
    const struct session_saving *saving;
    bool done;
    struct session_snapshot *snapshot;
    struct error failure;
};

struct session_snapshot *session_snapshot_hold(struct session_snapshot *snapshot)
{
    snapshot->references++;
    return snapshot;
}

void session_snapshot_release(struct session_snapshot **reference)
{
    struct session_snapshot *snapshot = TAKE(*reference);

    if (!snapshot || --snapshot->references > 0)
        return;
    for (size_t i = 0; i < snapshot->process_count; i++) {
        free(snapshot->processes[i].note);
        free(snapshot->processes[i].tag);
    }
    free(snapshot->processes);
    fd_close(&snapshot->resumable.file);
    image_close(&snapshot->resumable.image);
    free(snapshot->image_name);
    free(snapshot);
}

uint64_t session_snapshot_size(const struct session_snapshot *snapshot)
{
    return snapshot->size;
}

void session_start_from(struct session *session, struct session_snapshot *snapshot,
                        struct sandbox_request *request)
{
    session->origin = session_snapshot_hold(snapshot);
    request->engine = snapshot->engine;
    request->image = snapshot->image_name;
    request->vm_size = snapshot->vm_size;
    request->origin = &snapshot->resumable;
}

int session_record_discard(const struct sandbox_request *request, const char *id,
                           const char *reason, struct error *err)
{
    SCOPED(audit_context_close) struct audit_context audit = AUDIT_CONTEXT_NONE;

    if (audit_context_join(&audit, request, id, err) < 0)
        return -1;
    json_object *details = json_new_object();
    json_set_text(details, "reason", reason);
    return audit_context_write(&audit, "discard", details, err);
}

static int64_t shifted(int64_t time, int64_t by)
{
    return time == NO_DEADLINE ? time : time + by;
}

int session_inherit(struct session *session, struct error *err)
{
    const struct session_snapshot *origin = session->origin;
    const struct session_process warm = {
        .agent.id = WARM_INTERPRETER_PROCESS, .private_input = true, .kill_at = NO_DEADLINE};

    if (session->sandbox->warm_up.has_interpreter && !session_process_add(session, &warm, err))
        return -1;
    for (size_t i = origin ? origin->process_count : 0; i-- > 0;) {
        struct session_process *process = session_process_add(session, &origin->processes[i], err);
        if (!process)
            return -1;
        process->kill_at = shifted(process->kill_at, clock_now());
    }
    session->last_number = origin ? origin->last_number : 0;
    return session_processes_attach(session, err);
}

static int copy_processes(const struct session *session, struct session_snapshot *snapshot,
                          struct error *err)
{
    snapshot->last_number = session->last_number;
    snapshot->processes = calloc(session->process_count + 1, sizeof(*snapshot->processes));
    if (!snapshot->processes)
        return fail_memory(err);
    for (const struct session_process *each = session->processes; each; each = each->next) {
        struct session_process *copy = &snapshot->processes[snapshot->process_count++];
        if (session_process_copy(copy, each, err) < 0)
            return -1;
        copy->kill_at = shifted(copy->kill_at, -clock_now());
    }
    return 0;
}

/* Builds a snapshot of everything but the VM's file. */
static struct session_snapshot *snapshot_new(const struct session *session, struct error *err)
{
    const struct sandbox *sandbox = session->sandbox;
    SCOPED_SNAPSHOT struct session_snapshot *snapshot = malloc(sizeof(*snapshot));

    if (snapshot)
        *snapshot = (struct session_snapshot){.references = 1,
                                              .resumable = {.file = -1, .image = IMAGE_NONE},
                                              .engine = engine_name(sandbox->choice.engine),
                                              .image_name = strdup(sandbox->request.image),
                                              .vm_size = sandbox->request.vm_size};
    if (!snapshot || !snapshot->image_name) {
        (void)fail_memory(err);
        return NULL;
    }
    memcpy(snapshot->resumable.id, sandbox->result->id, sizeof(snapshot->resumable.id));
    if (image_copy(&snapshot->resumable.image, &sandbox->image, err) < 0 ||
        copy_processes(session, snapshot, err) < 0)
        return NULL;
    return TAKE(snapshot);
}

static int record_snapshot(struct session *session, const struct session_save *save,
                           struct error *err)
{
    json_object *details = json_new_object();

    json_set_text(details, "purpose", save->saving->purpose);
    json_set_text(details, "name", save->saving->name);
    if (save->snapshot)
        json_set_int(details, "size", (int64_t)save->snapshot->size);
    json_set_text(details, "error", save->snapshot ? NULL : error_code_name(save->failure.code));
    return audit_context_write(&session->sandbox->audit, "snapshot", details, err);
}

/* Returns a read-only descriptor of the snapshot. The VM runs on, whether or not this works. */
static int save_vm(struct sandbox *sandbox, struct error *err)
{
    SCOPED_FD int file = scratch_create(0, err);
    int ends[2];

    if (file < 0)
        return -1;
    SCOPED_FD int reader = open(fd_path(file).text, O_RDONLY | O_CLOEXEC);
    if (reader < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot write a snapshot");
    SCOPED_FD int stream = ends[0];
    const int status = vm_save_begin(sandbox->vm, ends[1], err);
    fd_close(&ends[1]);
    if (status < 0 || snapshot_receive(stream, file, &sandbox->request.vm_size, err) < 0)
        return -1;
    return fd_take(&reader);
}

/* Opens a new control connection after a save, and attaches the processes to it. */
static int resume(struct session *session, struct error *err)
{
    struct sandbox *sandbox = session->sandbox;

    guest_close(&sandbox->guest);
    if (guest_open(&sandbox->guest, sandbox->vm, sandbox->request.cancel, err) < 0)
        return -1;
    sandbox->guest.command_started = true;
    sandbox->guest.control.timeout_left = SESSION_ANSWER_TIMEOUT;
    if (guest_confirm(&sandbox->guest, err) < 0)
        return -1;
    session->asked_at = 0;
    return session_processes_attach(session, err);
}

static int take_frame(void *session, const struct frame *frame, struct error *err)
{
    return session_take_frame(session, frame, err);
}

/* Fails only if the session cannot go on. */
static int perform_save(struct session *session, struct session_save *save, struct error *err)
{
    const struct session_saving *saving = save->saving;
    struct sandbox *sandbox = session->sandbox;
    struct stat info = {0};

    sandbox->guest.control.timeout_left = SESSION_ANSWER_TIMEOUT;
    if (guest_detach(&sandbox->guest, take_frame, session, err) < 0 ||
        session_processes_reap(session, err) < 0)
        return -1;
    SCOPED_SNAPSHOT struct session_snapshot *snapshot = snapshot_new(session, err);
    if (!snapshot)
        return -1;
    const int file = snapshot->resumable.file = save_vm(sandbox, &save->failure);
    if (file < 0)
        save->failure.code = ERROR_NOT_SAVED;
    if (file >= 0 && fstat(file, &info) == 0)
        snapshot->size = (uint64_t)info.st_blocks * 512;
    if (file >= 0 &&
        (!saving->keep || saving->keep(saving->context, snapshot, &save->failure) == 0))
        save->snapshot = session_snapshot_hold(snapshot);
    if (record_snapshot(session, save, err) < 0)
        return -1;
    if (!save->snapshot || !saving->pauses)
        return resume(session, err);
    session_close(session, "paused");
    return 0;
}

int session_serve_save(struct session *session, struct error *err)
{
    struct session_save *save = TAKE(session->save);
    const int status = perform_save(session, save, err);

    if (status < 0) {
        save->failure = *err;
        session_snapshot_release(&save->snapshot);
    }
    save->done = true;
    return status;
}

int session_check_saving(const struct policy *policy, const struct engine *engine,
                         struct error *err)
{
    if (policy && policy->snapshots.max == 0)
        return fail(err, ERROR_DENIED,
                    "denied: pausing, forking and snapshots need "
                    "\"sessions.snapshots\" in the policy");
    if (!engine_can_save(engine))
        return fail(err, ERROR_NOT_SUPPORTED,
                    "pausing, forking and snapshots need the kvm engine, and "
                    "this is %s",
                    engine_name(engine));
    return 0;
}

struct session_snapshot *session_save(struct session *session, const struct session_saving *saving,
                                      struct error *err)
{
    HOLD(&session->lock);
    struct session_save save = {.saving = saving};

    while (session->sandbox && session->save)
        session_wait(session, NO_DEADLINE);
    if (session_check_open(session, err) < 0)
        return NULL;
    if (session_check_saving(session->sandbox->request.policy, session->sandbox->choice.engine,
                             &save.failure) < 0) {
        if (record_snapshot(session, &save, err) == 0)
            *err = save.failure;
        return NULL;
    }
    (void)fail_ended(&save.failure);
    /* cppcheck-suppress autoVariables ; it is taken back before this returns */
    session->save = &save;
    eventfd_write(session->wake, 1);
    while (session->sandbox && !save.done)
        session_wait(session, NO_DEADLINE);
    if (session->save == &save)
        session->save = NULL;
    *err = save.failure;
    return save.snapshot;
}
