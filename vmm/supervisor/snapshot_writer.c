#include "vmm/supervisor/snapshot_writer.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/room.h"
#include "vmm/engine/snapshot.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"

/* Its client opens it and removes it at once. This is for a client that is killed first. */
#define FORK_SNAPSHOT_LIFETIME (120 * SECOND)
#define FORK_SNAPSHOTS_MAX 32
#define NAME_SIZE_MAX 128

struct job {
    json_object *spec;
    json_object *request;
    int folder;
    int base; /* what the snapshot rests on, or -1 */
    uint64_t size;
    bool pauses;
    bool for_fork;
};

/* A sandbox that pauses at its expiry has no client to be refused, so the quota cannot apply. Its
 * front end bounds how many such sandboxes a key may start. */
static int check_quota(const struct job *job, struct error *err)
{
    json_object *limits = spec_part(job->spec, "snapshots");
    const uint64_t max = (uint64_t)spec_number(limits, "max");
    const uint64_t max_size = (uint64_t)spec_number(limits, "max_size");
    struct store_usage usage;

    if (job->pauses && json_get_flag(job->request, "at_expiry") &&
        json_get_flag(limits, "at_expiry"))
        return 0;
    if (store_measure(json_get_text(job->spec, "key_id"), &usage, err) < 0)
        return -1;
    if (job->for_fork)
        return usage.for_forks < FORK_SNAPSHOTS_MAX
                   ? 0
                   : fail(err, ERROR_OVERLOADED, "too many forks are starting: try again shortly");
    if (usage.saved >= max)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the policy's sessions.snapshots.max of %" PRIu64 " are kept already", max);
    if (usage.saved_size + job->size > max_size)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "this would take more than the policy's sessions.snapshots.max_size of %s",
                    units_format_size(max_size).text);
    return 0;
}

/* The state is written last: it is what makes the folder count as saved. */
static int fill(const struct job *job, int folder, enum sandbox_state state, struct error *err)
{
    const int64_t lifetime = job->for_fork
                                 ? FORK_SNAPSHOT_LIFETIME
                                 : spec_number(spec_part(job->spec, "snapshots"), "lifetime");
    SCOPED_JSON json_object *status = store_read(job->folder, STORE_STATE, err);

    if (!status || (job->base >= 0 && snapshot_pin_base(job->base, folder, STORE_BASE, err) < 0))
        return -1;
    if (job->base < 0)
        unlinkat(folder, STORE_BASE, 0);
    json_set_flag(status, "disk_only", json_get_flag(job->request, "disk_only"));
    json_set_flag(status, "frozen", job->pauses && json_get_flag(job->request, "frozen"));
    if (renameat(job->folder, STORE_UNFINISHED, folder, STORE_SNAPSHOT) < 0)
        return fail_state_write(err, "cannot store the snapshot");
    return store_set_state(folder, status, state, calendar_now() + lifetime, err);
}

static int keep_as_paused(const struct job *job, struct error *err)
{
    if (fill(job, job->folder, SANDBOX_PAUSED, err) == 0)
        return 0;
    unlinkat(job->folder, STORE_SNAPSHOT, 0);
    return -1;
}

static int keep_as_snapshot(const struct job *job, struct error *err)
{
    const char *id = json_get_text(job->request, "id");
    const char *name = json_get_text(job->request, "name");
    SCOPED_JSON json_object *spec = json_copy(job->spec);
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

    json_set_text(spec, "source", json_get_text(job->spec, "id"));
    json_set_text(spec, "id", id);
    json_set_text(spec_part(spec, "context"), "id", id);
    json_set_text(spec, "name", name);
    json_set_int(spec, "created", calendar_now());
    json_set_flag(spec, "for_fork", job->for_fork);
    if (store_create(&entry, spec, spec_part(job->request, "note"), err) < 0)
        return -1;
    /* It has none if the sandbox's image could not be linked either. */
    (void)!linkat(job->folder, STORE_IMAGE, entry.folder, STORE_IMAGE, 0);
    if (fill(job, entry.folder, SANDBOX_SNAPSHOT, err) == 0)
        return 0;
    store_remove(&entry);
    return -1;
}

static int receive(struct job *job, int stream, int file, struct error *err)
{
    json_object *vm = spec_part(job->spec, "vm");
    struct snapshot_source source = {.vm_size = spec_vm_size(vm),
                                     .image_digest = json_get_text(vm, "image_digest"),
                                     .disk_only = json_get_flag(job->request, "disk_only")};

    source.base = job->base = source.disk_only ? -1 : job->base;
    source.session = json_format(spec_part(job->request, "saved"), false, &source.session_size);
    return snapshot_receive(stream, file, &source, err);
}

static int store(struct job *job, int stream, struct error *err)
{
    const char *name = json_get_text(job->request, "name");
    struct stat info;

    if (control_error_read(spec_part(spec_part(job->spec, "snapshots"), "refused"), err))
        return -1;
    if (!spec_part(job->request, "saved") || (name && strlen(name) > NAME_SIZE_MAX))
        return fail(err, ERROR_BAD_REQUEST, "the request to save is malformed");
    /* The quota is checked first too, so that a key that is over it cannot keep the disk busy. */
    if (check_quota(job, err) < 0)
        return -1;
    unlinkat(job->folder, STORE_UNFINISHED, 0);
    SCOPED_FD int file =
        openat(job->folder, STORE_UNFINISHED, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    if (file < 0)
        return fail_state_write(err, "cannot write a snapshot");
    if (receive(job, stream, file, err) < 0)
        return -1;
    if (fstat(file, &info) < 0)
        return fail_errno(err, "cannot measure the snapshot");
    job->size = (uint64_t)info.st_blocks * 512;

    SCOPED_FD int lock = store_lock_key(json_get_text(job->spec, "key_id"), err);
    if (lock < 0 || store_check_name(json_get_text(job->spec, "key_id"), name, true, err) < 0 ||
        check_quota(job, err) < 0)
        return -1;
    return job->pauses ? keep_as_paused(job, err) : keep_as_snapshot(job, err);
}

void snapshot_writer_serve(json_object *spec, int folder, int stream, int connection, int base)
{
    SCOPED_LINK struct link link = LINK_OVER(connection, CONTROL_FRAME_MAX);
    struct frame frame;
    struct error err;

    if (link_receive(&link, &frame, &err) < 0)
        return;
    SCOPED_JSON json_object *request = control_read_request(&frame, &err);
    const bool pauses = request && !strcmp(json_get_text(request, "op"), "pause");
    struct job job = {
        spec, request,          folder,
        base, .pauses = pauses, .for_fork = !pauses && json_get_flag(request, "for_fork")};
    int status = 0;

    if (request && store(&job, stream, &err) == 0) {
        json_object *answer = json_new_object();
        json_set_int(answer, "size", (int64_t)job.size);
        status = control_put(&link, FRAME_DONE, answer, &err);
    } else {
        /* To a client, a full disk here must not read as if its sandbox had ended. */
        if (err.code == ERROR_DISK_FULL || err.code == ERROR_HOST_ERROR)
            err.code = ERROR_NOT_SAVED;
        link_put_failure(&link, 0, &err);
    }
    unlinkat(folder, STORE_UNFINISHED, 0);
    if (status == 0)
        (void)!link_flush(&link, &err);
}
