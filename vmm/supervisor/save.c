#include "vmm/supervisor/save.h"

#include <string.h>
#include <sys/socket.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/sandbox/volume_mounts.h"
#include "vmm/supervisor/command.h"

/* The guest first writes back its dirty pages, of which a larger one may have more. */
#define DETACH_TIMEOUT (120 * SECOND)
#define DETACH_TIMEOUT_PER_GIB (30 * SECOND)
/* A pause at expiry that fails is tried again after this long. The session runs on meanwhile, until
 * this long after its lifetime. */
#define RETRY_INTERVAL (30 * SECOND)
#define EXPIRY_GRACE (300 * SECOND)

/* `answer` is the writer's, or NULL after `failure`. */
static int record_save(struct supervisor *s, json_object *request, bool pauses, json_object *answer,
                       const struct error *failure, struct error *err)
{
    const bool for_fork = json_get_flag(request, "for_fork");
    json_object *details = json_new_object();
    const char *pause = spec_part(request, "idle") ? "idle" : "pause";

    json_set_text(details, "purpose", pauses ? pause : for_fork ? "fork" : "snapshot");
    json_set_text(details, "name", for_fork ? NULL : json_get_text(request, "id"));
    if (answer) {
        json_set_int(details, "size", spec_number(answer, "size"));
        json_set_flag(details, "disk_only", json_get_flag(request, "disk_only"));
        json_set_flag(details, "frozen", json_get_flag(request, "frozen"));
    }
    json_set_text(details, "error", answer ? NULL : error_code_name(failure->code));
    return recorder_record_for(&s->recorder, request, "snapshot", details, err);
}

/* A pause whose request has "frozen" keeps its VM, on any engine. */
static void begin(struct supervisor *s, json_object *request, bool pauses)
{
    struct save *save = &s->save;
    const bool lacks_memory = vm_pauses_in_place(s->vm);
    const bool disk_only = json_get_flag(request, "disk_only");
    const uint32_t flags = DETACH_FREEZES_DISK;

    json_set_flag(request, "frozen",
                  pauses && !disk_only && (lacks_memory || json_get_flag(request, "frozen")));
    json_set_flag(request, "disk_only", disk_only || lacks_memory);
    volumes_freeze(s);
    link_put(&s->guest.control, FRAME_DETACH, 0, &flags, sizeof(flags));
    save->phase = SAVE_DETACHING;
    save->pauses = pauses;
    save->request = json_object_get(request);
    /* The guest runs until it answers, so it must not be able to stall far past its expiry. */
    const int64_t extra = DETACH_TIMEOUT_PER_GIB * (int64_t)(s->vm_size.memory / GIB);
    save->deadline = MIN(clock_now() + DETACH_TIMEOUT + extra,
                         time_after(MAX(s->expires_at, clock_now()), RETRY_INTERVAL + extra));
}

static int answer_frozen(struct supervisor *s, struct connection *c)
{
    json_object *answer = json_new_object();

    json_set_flag(answer, "frozen", true);
    return connection_finish(s, c, FRAME_DONE, answer);
}

/* The folder of a frozen sandbox has its snapshot already. */
static int pause_again(struct supervisor *s, struct connection *c)
{
    if (!json_get_flag(c->request, "disk_only"))
        return answer_frozen(s, c);
    c->awaits_end = true;
    supervisor_end(s, "paused");
    return OPERATION_DONE;
}

static int start(struct supervisor *s, struct connection *c, bool pauses, struct error *err)
{
    const bool for_fork = json_get_flag(c->request, "for_fork");
    const bool disk_only =
        json_get_flag(c->request, "disk_only") || (!for_fork && vm_pauses_in_place(s->vm));
    struct error refusal;

    if (control_error_read(spec_part(spec_part(s->spec, "snapshots"), "refused"), &refusal) ||
        (!pauses && volume_mounts_check_copy(s->spec, for_fork, disk_only, &refusal) < 0)) {
        if (record_save(s, c->request, pauses, NULL, &refusal, err) == 0)
            *err = refusal;
        return -1;
    }
    if (save_is_frozen(s))
        return pauses ? pause_again(s, c) : save_fail_frozen(err);
    if (s->save.phase != SAVE_IDLE || s->save.just_ended)
        return OPERATION_LATER;
    json_object_object_del(c->request, "at_expiry");
    json_object_object_del(c->request, "frozen");
    json_object_object_del(c->request, "idle");
    json_object_object_del(c->request, "then_shutdown");
    begin(s, c->request, pauses);
    s->save.client = c;
    return OPERATION_DONE;
}

int save_start_pause(struct supervisor *s, struct connection *c, struct error *err)
{
    return start(s, c, true, err);
}

int save_start_snapshot(struct supervisor *s, struct connection *c, struct error *err)
{
    return start(s, c, false, err);
}

/* The save goes on without its client. */
void save_release(struct supervisor *s, struct connection *c)
{
    if (s->save.client == c)
        s->save.client = NULL;
}

bool save_at_expiry(struct supervisor *s)
{
    SCOPED_JSON json_object *request = json_new_object();

    if (!json_get_flag(spec_part(s->spec, "snapshots"), "at_expiry") ||
        clock_now() >= time_after(s->lifetime_end, EXPIRY_GRACE))
        return false;
    json_set_flag(request, "at_expiry", true);
    json_set_flag(request, "disk_only",
                  json_get_flag(spec_part(s->spec, "settings"), "pauses_disk_only"));
    begin(s, request, true);
    return true;
}

void save_when_idle(struct supervisor *s, bool in_place)
{
    const int64_t to_calendar = calendar_now() - clock_now();
    const int64_t cpu_time = spec_number(s->spec, "cpu_time");
    SCOPED_JSON json_object *request = json_new_object();
    json_object *left = json_new_object();

    health_measure(s);
    json_set_int(left, "until", time_after(to_calendar, s->expires_at));
    json_set_int(left, "lifetime_end", time_after(to_calendar, s->lifetime_end));
    json_set_int(left, "cpu_time", cpu_time ? MAX(cpu_time - s->health.usage.cpu_time, 1) : 0);
    json_set(request, "idle", left);
    json_set_flag(request, "frozen", in_place);
    begin(s, request, true);
}

int save_take_detach(struct supervisor *s, struct error *err)
{
    struct save *save = &s->save;
    int stream[2];
    int writer[2];

    if (save->phase != SAVE_DETACHING)
        return fail_protocol(err, "a frame is out of place");
    guest_close(&s->guest);
    if (commands_reap(s, err) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, stream) < 0)
        return fail_errno(err, "cannot start a save");
    SCOPED_FD int for_monitor = stream[1];
    save->stream = stream[0];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, writer) < 0)
        return fail_errno(err, "cannot start a save");
    SCOPED_FD int for_writer = writer[1];
    save->writer = LINK_OVER(writer[0], CONTROL_FRAME_MAX);
    save->phase = SAVE_WRITING;

    const int base = vm_base(s->vm);
    const struct message_fds fds = {{save->stream, for_writer, save->image, base},
                                    base < 0 ? 3 : 4};
    if (json_get_flag(save->request, "frozen") && vm_freeze(s->vm, true, err) < 0)
        return -1;
    if (layer_files_send(s->recorder.saves, &fds, save->layers) < 0)
        return fail_errno(err, "cannot start a save");
    json_set(save->request, "saved", save_state(s));
    /* If the state is too large to send, the writer sees its connection end, and the save fails. */
    if (control_put_request(&save->writer, save->pauses ? "pause" : "snapshot",
                            json_object_get(save->request), err) < 0)
        shutdown(save->writer.fd, SHUT_WR);
    return vm_save_begin(s->vm, for_monitor, json_get_flag(save->request, "disk_only"), err);
}

/* Lets the guest run again. Being greeted thaws its file system, and corrects its clock. */
static int run_on(struct supervisor *s, struct error *err)
{
    struct link *control = &s->guest.control;

    fd_close(&s->save.stream);
    *control = LINK_OVER(vm_connect(s->vm, PROTOCOL_PORT, err), FRAME_DATA_MAX);
    if (control->fd < 0 || guest_open(&s->guest, s->vm, -1, err) < 0)
        return -1;
    s->guest.confirmed = false;
    health_expect_welcome(&s->health, GUEST_ANSWER_TIMEOUT);
    volumes_thaw(s);
    save_attach_commands(s);
    return 0;
}

/* To clients, this is like any other pause. It lasts as long as its folder: see keep.c. */
static void stay_frozen(struct supervisor *s, bool went_idle)
{
    json_object *limits = spec_part(s->spec, "snapshots");
    const bool is_kept = !went_idle || json_get_flag(limits, "at_expiry");
    struct error ended;

    s->save.phase = SAVE_FROZEN;
    s->save.frozen_at = clock_now();
    s->save.went_idle = went_idle;
    s->save.deadline = time_after(went_idle ? s->expires_at : clock_now(),
                                  is_kept ? spec_span(limits, "lifetime") : 0);
    if (s->save.client)
        answer_frozen(s, s->save.client);
    save_fail_frozen(&ended);
    for (struct connection *c = s->connections; c; c = c->next) {
        if (c->operation && c->started && c->operation->needs == NEEDS_GUEST)
            connection_fail(s, c, &ended);
    }
}

bool save_is_frozen(const struct supervisor *s)
{
    return s->save.phase == SAVE_FROZEN;
}

bool save_is_idle(const struct supervisor *s)
{
    return save_is_frozen(s) && s->save.went_idle && clock_now() < s->expires_at;
}

int save_fail_frozen(struct error *err)
{
    return fail(err, ERROR_SESSION_ENDED, "the sandbox has ended (paused)");
}

int save_thaw(struct supervisor *s, json_object *request, int64_t timeout, struct error *err)
{
    struct error refreezing;

    /* Changing the folder's state removes the snapshot, so that comes last. Until then, a failure
     * leaves the sandbox paused. */
    if (recorder_record_for(&s->recorder, request, "resume", json_new_object(), err) < 0)
        return -1;
    if (vm_freeze(s->vm, false, err) < 0 || supervisor_expire_in(s, timeout, err) < 0) {
        if (vm_freeze(s->vm, true, &refreezing) < 0)
            supervisor_fail(s, &refreezing);
        return -1;
    }
    for (struct command *each = s->commands; each; each = each->next)
        each->kill_at = time_after(each->kill_at, clock_now() - s->save.frozen_at);
    s->save.phase = SAVE_IDLE;
    supervisor_wake_at(s, 0);
    if (run_on(s, err) == 0)
        return 0;
    supervisor_fail(s, err);
    return -1;
}

int save_start_resume(struct supervisor *s, struct connection *c, struct error *err)
{
    int64_t timeout;

    if (s->save.phase == SAVE_IDLE)
        return connection_finish(s, c, FRAME_DONE, NULL);
    if (!save_is_frozen(s))
        return OPERATION_LATER;
    if (!json_get_int(c->request, "timeout", 0, INT64_MAX, &timeout))
        timeout = spec_number(s->spec, "expires_in");
    if (!save_is_idle(s))
        s->lifetime_end = time_after(clock_now(), spec_span(s->spec, "timeout"));
    return save_thaw(s, c->request, timeout, err) < 0 ? -1
                                                      : connection_finish(s, c, FRAME_DONE, NULL);
}

static int conclude(struct supervisor *s, json_object *answer, const struct error *failure,
                    struct error *err)
{
    struct save *save = &s->save;
    SCOPED_JSON json_object *request = TAKE(save->request);
    const int recorded = record_save(s, request, save->pauses, answer, failure, err);

    link_close(&save->writer);
    /* QEMU cannot end cleanly while its monitor waits. Its guest's disk is frozen anyway. */
    if (vm_pauses_in_place(s->vm))
        fd_close(&save->stream);
    save->phase = SAVE_IDLE;
    save->just_ended = true;
    supervisor_wake_at(s, 0);
    /* A pause that is stored stands even if the log has failed: the sandbox is not to be lost. */
    if (answer && json_get_flag(request, "frozen")) {
        stay_frozen(s, spec_part(request, "idle"));
        if (json_get_flag(request, "then_shutdown"))
            supervisor_end(s, "paused");
        return 0;
    }
    if (answer && save->pauses) {
        if (save->client)
            save->client->awaits_end = true;
        supervisor_end(s, "paused");
        return 0;
    }
    if (recorded < 0)
        return -1;
    if (json_get_flag(request, "then_shutdown"))
        supervisor_end(s, "shutdown");
    if (save->client && answer)
        connection_finish(s, save->client, FRAME_DONE, NULL);
    else if (save->client)
        connection_fail(s, save->client, failure);
    /* A writer that was killed may have marked the folder as paused. */
    if (save->pauses)
        (void)!supervisor_expire_in(s, MAX(s->expires_at - clock_now(), 0), err);
    if (json_get_flag(request, "at_expiry"))
        s->expires_at = clock_now() + RETRY_INTERVAL;
    if (json_get_flag(request, "frozen") && vm_freeze(s->vm, false, err) < 0)
        return -1;
    return run_on(s, err);
}

int save_advance(struct supervisor *s, struct error *err)
{
    struct save *save = &s->save;
    struct error failure;
    struct frame frame;

    save->just_ended = false;
    if (save->phase == SAVE_DETACHING && clock_now() >= save->deadline)
        return fail_unresponsive(err);
    /* The folder stays, to be resumed from its snapshot, or discarded if that has expired. */
    if (save->phase == SAVE_FROZEN &&
        (clock_now() >= save->deadline || save->vm_ended[0] || save->vm_ended[1]))
        supervisor_end(s, "paused");
    if (save->phase != SAVE_WRITING || !(save->writer_ready & ~POLLOUT))
        return 0;
    save->writer_ready = 0;
    int found = link_read(&save->writer, &failure);
    if (found < 0)
        error_set(&failure, ERROR_NOT_SAVED, "the process that was writing the snapshot has ended");
    else if ((found = control_next(&save->writer, &frame, &failure)) == 0)
        return 0;
    SCOPED_JSON json_object *answer = found > 0 ? frame_json(&frame, &failure) : NULL;
    return conclude(s, answer, &failure, err);
}

/* The writer keeps its own deadline. */
void save_watch(struct supervisor *s)
{
    struct save *save = &s->save;

    if (save->phase == SAVE_DETACHING || save->phase == SAVE_FROZEN)
        supervisor_wake_at(s, save->deadline);
    for (size_t i = 0; save->phase == SAVE_FROZEN && i < VM_PROCESSES_MAX; i++)
        supervisor_watch(s, vm_process(s->vm, i), POLLIN, &save->vm_ended[i]);
    if (save->phase == SAVE_WRITING)
        supervisor_watch(s, save->writer.fd, control_send_queued(&save->writer).events,
                         &save->writer_ready);
}
