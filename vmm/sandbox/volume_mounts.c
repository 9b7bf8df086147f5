#include "vmm/sandbox/volume_mounts.h"

#include <string.h>
#include <sys/socket.h>

#include "vmm/policy/volume_rules.h"
#include "vmm/sandbox/sandbox.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/volume_store.h"

#define SYNC_TIMEOUT (30 * SECOND)
#define SYNC_TIMEOUT_PER_GIB (10 * SECOND)
#define END_REPORT_TIMEOUT (30 * SECOND)

static json_object *mounts_of(json_object *spec)
{
    return json_get(spec, "volumes", json_type_array);
}

int volume_mounts_check_copy(json_object *spec, bool for_fork, bool disk_only, struct error *err)
{
    for (size_t i = 0; !disk_only && i < json_length(mounts_of(spec)); i++) {
        json_object *mount = json_object_array_get_idx(mounts_of(spec), i);

        if (!for_fork || !json_get_flag(mount, "read_only"))
            return fail(err, ERROR_CONFLICT,
                        "the sandbox has the volume '%s' mounted, and %s: copy its disk alone, "
                        "with --disk-only",
                        json_get_text(mount, "name"),
                        for_fork ? "a fork would be a second writer"
                                 : "a snapshot's memory would not follow the volume's changes");
    }
    return 0;
}

/* A resume has all the volumes of the sandbox that was saved, and a fork has the read-only ones. */
static int inherit(struct sandbox *sandbox, struct error *err)
{
    const struct session_request *session = &sandbox->request.session;
    json_object *spec = session->origin ? session->origin->spec : NULL;
    const bool is_snapshot = json_get_text(spec, "source") && !json_get_flag(spec, "for_fork");

    if (!session->origin || (!session->resumes && is_snapshot))
        return 0;
    if (!session->resumes &&
        volume_mounts_check_copy(spec, true, session->origin->disk_only, err) < 0)
        return -1;
    for (size_t i = 0; i < json_length(mounts_of(spec)); i++) {
        json_object *mount = json_object_array_get_idx(mounts_of(spec), i);

        if (!session->resumes && !json_get_flag(mount, "read_only"))
            continue;
        sandbox->volumes = sandbox->volumes ?: json_new_array();
        json_append(sandbox->volumes, json_copy(mount));
    }
    return 0;
}

/* Keeps the list in the order of its paths from `first` on, so that a volume within another is
 * mounted after it. */
static int add_mount(struct sandbox *sandbox, size_t first, const char *text, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    json_object *list = sandbox->volumes;
    struct volume_mount mount;
    size_t place = first;

    if (volume_mount_parse(text, &mount, err) < 0)
        return -1;
    if (json_length(list) == VOLUMES_MAX)
        return fail(err, ERROR_BAD_USAGE, "a sandbox has at most %d volumes", VOLUMES_MAX);
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *other = json_object_array_get_idx(list, i);
        const int order = strcmp(json_get_text(other, "path"), mount.path);

        if (order == 0 || !strcmp(json_get_text(other, "name"), mount.name))
            return fail(err, ERROR_BAD_USAGE, "'%.600s' is given for two mounts",
                        order ? mount.name : mount.path);
        place += i >= first && order < 0;
    }
    json_object *entry = json_new_object();
    json_set_text(entry, "name", mount.name);
    json_set_text(entry, "path", mount.path);
    json_set_flag(entry, "read_only", mount.read_only);
    json_set_text(entry, "owner", request->volume_owner);
    for (size_t i = json_length(list); i > place; i--)
        json_object_array_put_idx(list, i, json_object_get(json_object_array_get_idx(list, i - 1)));
    json_object_array_put_idx(list, place, entry);
    return 0;
}

int volume_mounts_gather(struct sandbox *sandbox, struct error *err)
{
    const char *const *asked = sandbox->request.volumes;

    if (inherit(sandbox, err) < 0)
        return -1;
    const size_t inherited = json_length(sandbox->volumes);
    if (asked && *asked && !sandbox->volumes)
        sandbox->volumes = json_new_array();
    for (; asked && *asked; asked++) {
        if (add_mount(sandbox, inherited, *asked, err) < 0)
            return -1;
    }
    for (size_t i = inherited; i < json_length(sandbox->volumes); i++) {
        json_object *mount = json_object_array_get_idx(sandbox->volumes, i);
        SCOPED_VOLUME struct volume volume = VOLUME_NONE;

        if (volume_open(&volume, json_get_text(mount, "owner"), json_get_text(mount, "name"), err) <
            0)
            return -1;
        json_set_text(mount, "id", volume.id);
        json_set_int(mount, "size", (int64_t)volume.size);
    }
    return 0;
}

bool volume_mounts_are_written(json_object *spec)
{
    for (size_t i = 0; i < json_length(mounts_of(spec)); i++) {
        if (!json_get_flag(json_object_array_get_idx(mounts_of(spec), i), "read_only"))
            return true;
    }
    return false;
}

uint64_t volume_mounts_size(json_object *spec)
{
    uint64_t size = 0;

    for (size_t i = 0; i < json_length(mounts_of(spec)); i++)
        size += (uint64_t)spec_number(json_object_array_get_idx(mounts_of(spec), i), "size");
    return size;
}

int64_t volume_mounts_sync_timeout(json_object *spec)
{
    const uint64_t memory = spec_vm_size(spec_part(spec, "vm")).memory;

    return mounts_of(spec) ? SYNC_TIMEOUT + SYNC_TIMEOUT_PER_GIB * (int64_t)(memory / GIB) : 0;
}

int volume_mounts_finish(struct sandbox *sandbox, struct error *err)
{
    if (!sandbox->volumes)
        return 0;
    shutdown(sandbox->supervisor->lifeline.fd, SHUT_WR);
    if (!sandbox_await_end(sandbox, volume_mounts_sync_timeout(sandbox->spec) + END_REPORT_TIMEOUT))
        error_set(err, ERROR_HOST_ERROR, "the sandbox's supervisor did not report");
    else if (!control_error_read(spec_part(sandbox->end_report, "volume_error"), err))
        return 0;
    return fail_within(err, "what the command wrote to a volume, and did not sync, may be lost");
}
