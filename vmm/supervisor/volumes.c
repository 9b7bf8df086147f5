#include "vmm/supervisor/volumes.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/sandbox/volume_mounts.h"
#include "vmm/sandbox/volume_store.h"
#include "vmm/supervisor/command.h"

/* A mount may have a whole journal to replay. */
#define MOUNT_TIMEOUT (120 * SECOND)

static json_object *mounts_of(const struct supervisor *s)
{
    return json_get(s->spec, "volumes", json_type_array);
}

/* This process keeps no descriptor, so the lock goes with the monitor. */
static int attach(struct supervisor *s, json_object *mount, struct error *err)
{
    const char *name = json_get_text(mount, "name");
    const char *id = json_get_text(mount, "id");
    const struct volume_claim claim = {json_get_flag(mount, "read_only"),
                                       s->lock >= 0 ? json_get_text(s->spec, "id") : NULL,
                                       json_get_flag(s->spec, "volume_helper")};
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    if (volume_open(&volume, json_get_text(mount, "owner"), name ?: "", err) < 0)
        return -1;
    if (!id || strcmp(id, volume.id) != 0)
        return fail(err, ERROR_NOT_FOUND, "the volume '%s' was removed, and made anew", name);
    SCOPED_FD int disk = volume_claim(&volume, &claim, err);
    s->volumes.has_writable |= !claim.read_only;
    return disk < 0 ? -1 : vm_attach_volume(s->vm, disk, volume.size, claim.read_only, err);
}

int volumes_attach(struct supervisor *s, struct error *err)
{
    for (size_t i = 0; i < json_length(mounts_of(s)); i++) {
        if (attach(s, json_object_array_get_idx(mounts_of(s), i), err) < 0)
            return -1;
    }
    return 0;
}

/* Takes `request`. It has a connection of its own, so that no other frame is in the way. */
static int ask_guest(struct supervisor *s, json_object *request, int64_t timeout, struct error *err)
{
    SCOPED_JSON json_object *taken = request;
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame answer;

    if (guest_dial(&s->guest, &link, FRAME_VOLUMES, taken, err) < 0)
        return -1;
    link.timeout_left = timeout;
    if (link_receive(&link, &answer, err) < 0)
        return -1;
    return answer.type == FRAME_DONE ? 0 : fail_frame(&answer, err);
}

int volumes_mount(struct supervisor *s, struct error *err)
{
    const char *user = json_get_text(s->spec, "user");

    if (!mounts_of(s))
        return 0;
    json_object *request = json_new_object();
    json_set(request, "volumes", json_object_get(mounts_of(s)));
    json_set_text(request, "user", user ? user : "0");
    if (ask_guest(s, request, MOUNT_TIMEOUT, err) == 0)
        return 0;
    if (err->code == ERROR_EXISTS)
        err->code = ERROR_CONFLICT;
    return -1;
}

static void tell_guest(struct supervisor *s, bool frozen)
{
    if (!s->volumes.has_writable)
        return;
    SCOPED_JSON json_object *request = json_new_object();
    s->volumes.frozen = frozen;
    json_set_flag(request, "frozen", frozen);
    json_set_flag(request, "quiet", true);
    link_put_json(&s->guest.control, FRAME_VOLUMES, 0, request);
}

void volumes_freeze(struct supervisor *s)
{
    tell_guest(s, true);
}

void volumes_thaw(struct supervisor *s)
{
    tell_guest(s, false);
}

/* A guest that has detached for a save has frozen its volumes already, and cannot answer. The
 * audit log then makes no claim about them. */
void volumes_end(struct supervisor *s)
{
    if (s->volumes.frozen && s->save.phase != SAVE_DETACHING)
        s->volumes.has_writable = false;
    if (!s->volumes.has_writable)
        return;
    if (guest_is_lost(&s->failure)) {
        s->volumes.failure = s->failure;
        return;
    }
    json_object *request = json_new_object();
    json_set_flag(request, "frozen", true);
    if (ask_guest(s, request, volume_mounts_sync_timeout(s->spec), &s->volumes.failure) < 0)
        guest_explain(&s->guest, &s->volumes.failure);
}
