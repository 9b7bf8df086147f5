#include "vmm/supervisor/snapshot_writer.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/room.h"
#include "vmm/engine/snapshot.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/keep.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/spec.h"

struct job {
    struct keeping keeping;
    json_object *saved;
    int folder;
    int image;
    const struct layer_files *layers;
    int base; /* what the snapshot rests on, or -1 */
};

static struct keeping read_request(json_object *spec, json_object *request)
{
    struct keeping keeping = {spec, KEEP_PAUSE, .disk_only = json_get_flag(request, "disk_only")};

    if (strcmp(json_get_text(request, "op"), "pause") != 0) {
        keeping.purpose = json_get_flag(request, "for_fork") ? KEEP_FOR_FORK : KEEP_SNAPSHOT;
        keeping.id = json_get_text(request, "id");
        keeping.name = json_get_text(request, "name");
        keeping.replaces = json_get_text(request, "replaces");
        return keeping;
    }
    keeping.frozen = json_get_flag(request, "frozen");
    keeping.idle = spec_part(request, "idle");
    if (keeping.idle || json_get_flag(request, "at_expiry"))
        keeping.purpose = keeping.idle ? KEEP_IDLE : KEEP_AT_EXPIRY;
    return keeping;
}

static int pin_base(const struct job *job, int folder, struct error *err)
{
    if (job->base >= 0)
        return snapshot_pin_base(job->base, folder, STORE_BASE, err);
    unlinkat(folder, STORE_BASE, 0);
    return 0;
}

static int fill_snapshot(struct job *job, struct sandbox_entry *entry, struct error *err)
{
    if (keep_begin(&job->keeping, job->folder, entry, err) < 0 ||
        pin_base(job, entry->folder, err) < 0)
        return -1;
    if (renameat(job->folder, STORE_UNFINISHED, entry->folder, STORE_SNAPSHOT) < 0)
        return fail_state_write(err, "cannot store the snapshot");
    return keep_finish(&job->keeping, entry, err);
}

static int receive(struct job *job, int stream, struct error *err)
{
    json_object *vm = spec_part(job->keeping.spec, "vm");
    struct snapshot_source source = {.vm_size = spec_vm_size(vm),
                                     .image_digest = json_get_text(vm, "image_digest"),
                                     .disk_only = job->keeping.disk_only};

    unlinkat(job->folder, STORE_UNFINISHED, 0);
    SCOPED_FD int file =
        openat(job->folder, STORE_UNFINISHED, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    if (file < 0)
        return fail_state_write(err, "cannot write a snapshot");
    source.base = job->base = source.disk_only ? -1 : job->base;
    source.session = json_format(job->saved, false, &source.session_size);
    return snapshot_receive(stream, file, &source, err);
}

static int store(struct job *job, int stream, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    struct keeping *keeping = &job->keeping;

    if (!job->saved)
        return fail(err, ERROR_BAD_REQUEST, "the request to save is malformed");
    /* The quota is checked first too, so that a key that is over it cannot keep the disk busy. */
    if (keep_check(keeping, err) < 0 || receive(job, stream, err) < 0 ||
        pinned_image_complete(keeping->spec, job->image, job->layers, job->folder, err) < 0)
        return -1;
    if (keeping->purpose < KEEP_SNAPSHOT)
        return pin_base(job, job->folder, err) < 0 ? -1 : keep_as_paused(keeping, job->folder, err);
    if (fill_snapshot(job, &entry, err) == 0)
        return 0;
    store_remove(&entry);
    return -1;
}

void snapshot_writer_serve(json_object *spec, int folder, int stream, int connection, int image,
                           const struct layer_files *layers, int base)
{
    SCOPED_LINK struct link link = LINK_OVER(connection, CONTROL_FRAME_MAX);
    struct frame frame;
    struct error err;

    if (link_receive(&link, &frame, &err) < 0)
        return;
    SCOPED_JSON json_object *request = control_read_request(&frame, &err);
    struct job job = {.saved = spec_part(request, "saved"), folder, image, layers, base};
    int status = 0;

    if (request)
        job.keeping = read_request(spec, request);
    if (request && store(&job, stream, &err) == 0) {
        json_object *answer = json_new_object();
        json_set_int(answer, "size", (int64_t)job.keeping.size);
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
