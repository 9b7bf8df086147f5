#include "vmm/sandbox/saved.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/random.h"
#include "vmm/base/room.h"
#include "vmm/engine/snapshot.h"
#include "vmm/sandbox/keep.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/volume_mounts.h"

/* A supervisor closes its connections a moment before its folder says why. */
#define SETTLE_TIMEOUT (60 * SECOND)
#define SETTLE_INTERVAL_MS 5
/* As in E2B. The policy's lifetime still caps it. */
#define AUTO_RESUME_LIFETIME_MIN (300 * SECOND)
#define WAKES_MAX 8

/* One action on a session, in its two forms. Each returns what the action does. */
struct action {
    struct sandbox_entry *entry;
    const struct saved_order *order;
    int (*on_supervisor)(struct action *action, struct error *err); /* it runs, or is frozen */
    int (*on_folder)(struct action *action, struct error *err);     /* it is saved, and locked */
    bool only_reads; /* on_folder serves one that is frozen too, with no lock */

    struct keeping keeping;
    struct origin_vm *origin;
    struct link *hold;
};

/* A request to a supervisor that is pausing waits for that, and then fails. The next round finds
 * the folder. One that has just frozen or thawed refuses, and the next round sees that too. */
static int carry_out(struct action *action, struct error *err)
{
    struct sandbox_entry *entry = action->entry;

    if (!entry->is_session)
        return fail(err, ERROR_CONFLICT, "%s is a run, which cannot be paused or copied",
                    entry->id);
    for (int64_t deadline = NO_DEADLINE;; poll(NULL, 0, SETTLE_INTERVAL_MS)) {
        const int locked = store_lock_saved(entry, action->order->cancel, err);
        const bool was_frozen = entry->is_frozen;
        struct error ignored;

        if (locked < 0)
            return -1;
        const bool uses_folder = locked || (was_frozen && action->only_reads);
        const int status = (uses_folder ? action->on_folder : action->on_supervisor)(action, err);
        fd_close(&entry->lock);
        (void)!store_refresh(entry, &ignored);
        deadline = MIN(deadline, clock_now() + SETTLE_TIMEOUT);
        if (status >= 0 || locked || clock_now() >= deadline ||
            (err->code != ERROR_SESSION_ENDED && entry->is_frozen == was_frozen))
            return status;
    }
}

static json_object *new_request(const struct action *action)
{
    json_object *request = json_new_object();

    json_set(request, "by", json_copy(action->order->by));
    json_set_flag(request, "disk_only", action->order->disk_only);
    return request;
}

/* Takes `request`. A save or a thaw is seen through, even if the caller leaves. */
static int ask(const struct action *action, const char *op, json_object *request, struct error *err)
{
    return client_do(&CLIENT_OF(action->entry, -1), op, request, err);
}

static int pause_running(struct action *action, struct error *err)
{
    const bool was_running = !action->entry->is_frozen;

    return ask(action, "pause", new_request(action), err) < 0 ? -1 : was_running;
}

static int do_nothing(struct action *action, struct error *err)
{
    (void)action;
    (void)err;
    return 0;
}

int saved_pause(struct sandbox_entry *entry, const struct saved_order *order, struct error *err)
{
    return carry_out(&(struct action){entry, order, pause_running, .on_folder = do_nothing}, err);
}

int64_t saved_lifetime(const struct sandbox_entry *entry)
{
    return spec_number(entry->spec, "lifetime");
}

static int resume_running(struct action *action, struct error *err)
{
    const struct saved_order *order = action->order;
    const bool is_frozen = action->entry->is_frozen;

    /* One that is only idle keeps its policy, as if it had run on. */
    if (is_frozen && !order->disk_only && !action->entry->is_idle &&
        order->start(order, action->entry, err) < 0)
        return -1;
    json_object *request = new_request(action);
    /* Pausing it to disk ends the VM, so that the next round boots it. */
    if (is_frozen && order->disk_only)
        return ask(action, "pause", request, err) < 0 ? -1 : fail_ended(err);
    json_set_int(request, "timeout", order->lifetime);
    json_set_flag(request, "only_later", true);
    if (is_frozen)
        return ask(action, "resume", request, err) < 0 ? -1 : 1;
    return client_do(&CLIENT_OF(action->entry, order->cancel), "extend", request, err);
}

static int resume_saved(struct action *action, struct error *err)
{
    return action->order->start(action->order, action->entry, err) < 0 ? -1 : 1;
}

int saved_resume(struct sandbox_entry *entry, const struct saved_order *order, struct error *err)
{
    struct saved_order own = *order;

    /* One that is only idle is running, as far as its caller knows, so it must not lose time. */
    if (entry->is_idle)
        own.lifetime = MAX(own.lifetime, store_idle_time_left(entry));
    return carry_out(&(struct action){entry, &own, resume_running, .on_folder = resume_saved}, err);
}

/* Once it runs, the next round takes the hold. */
static int wake_paused(struct action *action, struct error *err)
{
    struct sandbox_entry *entry = action->entry;
    struct saved_order order = *action->order;

    if (!entry->wakes)
        return 0;
    order.lifetime = entry->is_idle ? store_idle_time_left(entry)
                                    : MAX(saved_lifetime(entry), AUTO_RESUME_LIFETIME_MIN);
    return (entry->is_frozen ? resume_running
                             : resume_saved)(&(struct action){entry, .order = &order}, err);
}

static int hold_running(struct action *action, struct error *err)
{
    const struct sandbox_client client = CLIENT_OF(action->entry, action->order->cancel);

    if (action->entry->is_frozen)
        return wake_paused(action, err);
    link_close(action->hold);
    if (client_dial(&client, action->hold, "hold", NULL, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer = control_answer(action->hold, err);
    return answer ? 0 : -1;
}

bool saved_may_wake(const struct sandbox_entry *entry)
{
    return spec_number(entry->spec, "idle") ||
           json_get_flag(spec_part(entry->spec, "settings"), "auto_resume");
}

int saved_wake(struct sandbox_entry *entry, const struct saved_order *order, struct link *hold,
               struct error *err)
{
    struct action action = {entry, order, hold_running, wake_paused, .hold = hold};

    if (!saved_may_wake(entry))
        return 0;
    for (int i = 0; i < WAKES_MAX; i++) {
        const int woke = carry_out(&action, err);
        if (woke <= 0)
            return woke;
    }
    return fail(err, ERROR_CONFLICT, "the sandbox pauses again as soon as it is woken");
}

void saved_new_id(const struct sandbox_entry *entry, char id[SANDBOX_ID_SIZE])
{
    const char *hyphen = strchr(entry->id, '-');
    const size_t tag = hyphen ? (size_t)(hyphen + 1 - entry->id) : 0;
    const size_t kept = tag + 2 * SANDBOX_ID_BYTES < SANDBOX_ID_SIZE ? tag : 0;

    random_hex(mempcpy(id, entry->id, kept), 2 * SANDBOX_ID_BYTES);
}

static int snapshot_running(struct action *action, struct error *err)
{
    const struct keeping *keeping = &action->keeping;
    json_object *request = new_request(action);

    json_set_text(request, "id", keeping->id);
    json_set_text(request, "name", keeping->name);
    json_set_text(request, "replaces", keeping->replaces);
    json_set_flag(request, "for_fork", keeping->purpose == KEEP_FOR_FORK);
    return ask(action, "snapshot", request, err);
}

/* Writes the "snapshot" event that a supervisor would have. Returns `status`, unless that fails. */
static int record_copy(const struct action *action, int status, struct error *err)
{
    SCOPED_AUDIT struct audit log = AUDIT_NONE;
    SCOPED_JSON json_object *details = keep_describe(&action->keeping, status < 0 ? err : NULL);

    if (action->order->salvages)
        json_set_text(details, "purpose", "salvage");
    if (action->order->by)
        json_set(details, "by", json_copy(action->order->by));
    if (spec_open_log(action->entry->spec, &log, err) < 0 ||
        spec_record(action->entry->spec, &log, "snapshot", TAKE(details), err) < 0)
        return -1;
    return status;
}

/* The files are shared, unless the memory must be left out. */
static int fill_copy(const struct action *action, const struct origin_vm *origin, int folder,
                     struct error *err)
{
    const struct sandbox_entry *entry = action->entry;
    const bool salvages = action->order->salvages;
    const struct vm_snapshot snapshot = {origin->file, origin->base, origin->disk_only};
    struct snapshot_info info;

    if (snapshot_describe(origin->file, &info, err) < 0)
        return -1;
    if (salvages || (origin->disk_only && info.has_memory)) {
        SCOPED_FD int file =
            openat(folder, STORE_SNAPSHOT, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
        if (file < 0)
            return fail_state_write(err, "cannot write a snapshot");
        return salvages ? snapshot_salvage(origin->file, file, err)
                        : snapshot_flatten(&snapshot, true, file, err);
    }
    if (snapshot_check(&snapshot, err) < 0 ||
        store_link(entry->folder, folder, STORE_SNAPSHOT, err) < 0 ||
        (info.has_base && store_link(entry->folder, folder, STORE_BASE, err) < 0))
        return -1;
    /* One that was frozen may have been resumed meanwhile. */
    return store_has(folder, STORE_SNAPSHOT) ? 0 : fail_ended(err);
}

static int copy_folder(struct action *action, struct sandbox_entry *copy, struct error *err)
{
    const struct sandbox_entry *entry = action->entry;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    struct keeping *keeping = &action->keeping;

    if (keep_check(keeping, err) < 0 ||
        volume_mounts_check_copy(entry->spec, false, keeping->disk_only, err) < 0 ||
        store_open_origin(entry, action->order->disk_only, &origin, err) < 0 ||
        keep_begin(keeping, entry->folder, copy, err) < 0)
        return -1;
    return fill_copy(action, &origin, copy->folder, err) < 0 ? -1 : keep_finish(keeping, copy, err);
}

static int snapshot_saved(struct action *action, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry copy = SANDBOX_ENTRY_NONE;

    action->keeping.spec = action->entry->spec;
    action->keeping.disk_only = action->order->disk_only || action->entry->disk_only;
    const int status = record_copy(action, copy_folder(action, &copy, err), err);
    if (status < 0)
        store_remove(&copy);
    return status;
}

int saved_snapshot(struct sandbox_entry *entry, const struct saved_order *order, const char *id,
                   const char *name, struct error *err)
{
    struct action action = {
        entry,
        order,
        snapshot_running,
        snapshot_saved,
        .only_reads = true,
        .keeping = {.purpose = KEEP_SNAPSHOT, .id = id, .name = name, .replaces = order->replaces}};

    return carry_out(&action, err);
}

/* The snapshot is removed at once. The open origin keeps its files for as long as they are used. */
static int open_running(struct action *action, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry saved = SANDBOX_ENTRY_NONE;
    struct error ignored;

    if (snapshot_running(action, err) < 0 || store_open(&saved, action->keeping.id, err) < 0 ||
        store_lock_saved(&saved, -1, err) < 0)
        return -1;
    const int status = store_open_origin(&saved, false, action->origin, err);
    (void)!store_discard(&saved, NULL, NULL, &ignored);
    return status;
}

/* A sandbox can be on disk because it is idle, with no grant to be copied. */
static int open_saved(struct action *action, struct error *err)
{
    const struct sandbox_entry *entry = action->entry;

    if (control_error_read(spec_part(spec_part(entry->spec, "snapshots"), "refused"), err))
        return record_copy(action, -1, err);
    if (volume_mounts_check_copy(entry->spec, true, action->order->disk_only, err) < 0)
        return record_copy(action, -1, err);
    origin_vm_close(action->origin);
    return store_open_origin(entry, action->order->disk_only, action->origin, err);
}

int saved_open_origin(struct sandbox_entry *entry, const struct saved_order *order,
                      struct origin_vm *origin, struct error *err)
{
    char id[SANDBOX_ID_SIZE];
    struct action action = {entry,
                            order,
                            open_running,
                            open_saved,
                            .only_reads = true,
                            .keeping = {.purpose = KEEP_FOR_FORK, .id = id},
                            origin};

    saved_new_id(entry, id);
    return carry_out(&action, err);
}
