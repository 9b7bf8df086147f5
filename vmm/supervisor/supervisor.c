/* A supervisor's life, as a list of stages. supervisor_serve(), at the end, has them in order. */
#include "vmm/supervisor/supervisor.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/room.h"
#include "vmm/jail/jail.h"
#include "vmm/sandbox/launch.h"
#include "vmm/sandbox/result.h"
#include "vmm/sandbox/store.h"
#include "vmm/supervisor/command.h"
#include "vmm/supervisor/variables.h"
#include "vmm/supervisor/vetting.h"

/* Waits for the creator's next request, which must be `op`, and for its descriptors. */
static json_object *receive(struct supervisor *s, const char *op, struct message_fds *fds,
                            const struct layer_files **layers, struct error *err)
{
    struct frame frame;

    if (link_receive(&s->lifeline, &frame, err) < 0)
        return NULL;
    SCOPED_JSON json_object *request = control_read_request(&frame, err);
    if (!request)
        return NULL;
    if (!strcmp(json_get_text(request, "op"), op) &&
        layer_files_receive(s->launcher, fds, layers) == 0)
        return TAKE(request);
    error_set(err, ERROR_INTERNAL, "the supervisor did not get \"%s\" and its descriptors", op);
    return NULL;
}

static int answer(struct supervisor *s, json_object *value, struct error *err)
{
    return control_put(&s->lifeline, FRAME_DONE, value, err) < 0 ? -1
                                                                 : link_flush(&s->lifeline, err);
}

/* Waits until the guest has answered, but leaves the answer unread: this process is not confined
 * yet. Then waits for a sandbox, unless the VM ends first. */
static int prewarm(struct supervisor *s, struct error *err)
{
    struct link *control = &s->guest.control;

    s->prewarmed = true;
    s->guest.vm = s->vm;
    *control = LINK_OVER(vm_connect(s->vm, PROTOCOL_PORT, err), FRAME_DATA_MAX);
    if (control->fd < 0)
        return -1;
    link_put(control, FRAME_PREWARM, 0, NULL, 0);
    if (link_write(control, err) < 0)
        return -1;
    struct pollfd waits[] = {{control->fd, POLLIN | POLLRDHUP, 0}, {s->lifeline.fd, POLLIN, 0}};
    if (poll(waits, ARRAY_LEN(waits), clock_poll_timeout(vm_boot_deadline(s->vm))) <= 0)
        return fail_unresponsive(err);
    waits[0].events = POLLRDHUP;
    waits[0].revents &= POLLRDHUP;
    /* The first answer is to "boot", and the others are to a pool's PINGs. */
    for (struct frame frame; !waits[0].revents;) {
        if (answer(s, NULL, err) < 0 || poll(waits, ARRAY_LEN(waits), -1) < 0 ||
            (!waits[0].revents && link_receive(&s->lifeline, &frame, err) < 0))
            return -1;
        if (!waits[0].revents && frame.type != FRAME_PING) {
            link_unread(&s->lifeline, &frame);
            return 0;
        }
    }
    return fail(err, ERROR_GUEST_LOST, "the connection to the guest ended");
}

static int start_vm(struct supervisor *s, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    SCOPED_LAYERS const struct layer_files *layers = NULL;
    SCOPED_JSON json_object *request = receive(s, "boot", &fds, &layers, err);
    json_object *vm = spec_part(request, "vm");
    const char *name = json_get_text(vm, "engine");
    const char *uri = json_get_text(vm, "connect");
    const struct engine *const *engine = engines;

    if (!request || (s->is_served && vet_vm(SUPERVISOR_FD_SPAWNER, vm, &fds, err) < 0) ||
        (uri && engine_connect(uri, &name, err) < 0))
        return -1;
    while (*engine && (!name || strcmp(name, engine_name(*engine)) != 0))
        engine++;
    if (!*engine || fds.count == 0)
        return fail(err, ERROR_INTERNAL, "the supervisor was given no engine or no image");
    const struct vm_snapshot snapshot = {fds.fds[1], fds.count > 2 ? fds.fds[2] : -1,
                                         json_get_flag(request, "disk_only")};
    struct vm_spec spec = {.vm_size = s->vm_size = spec_vm_size(vm),
                           .root = fds.fds[0],
                           .layers = layers,
                           .root_digest = json_get_text(vm, "image_digest"),
                           .awaited_volumes = (unsigned)spec_number(request, "volumes"),
                           .cold = json_get_flag(vm, "cold"),
                           .allow_weak_jail = json_get_flag(vm, "allow_weak_jail"),
                           .may_idle = json_get_flag(request, "may_idle"),
                           .expects_python = json_get_flag(request, "expects_python"),
                           .can_save = json_get_flag(vm, "can_save"),
                           .snapshot = fds.count > 1 ? &snapshot : NULL};
    if (warm_up_prepare(&s->warm_up, spec_part(vm, "warm_up"), &spec, err) < 0 ||
        !(s->vm = vm_start(*engine, &spec, err)) ||
        (spec.snapshot && save_read_state(&s->save, spec.snapshot, err) < 0))
        return -1;
    s->save.image = spec.can_save ? fd_take(&fds.fds[0]) : -1;
    s->save.layers = spec.can_save ? TAKE(layers) : NULL;
    return json_get_flag(request, "prewarm") ? prewarm(s, err) : 0;
}

/* SIGTERM ends the sandbox in order, as when the host shuts down. The recorder inherits the mask,
 * and so lasts until the end is on record. */
static int watch_signals(struct supervisor *s, struct error *err)
{
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, METERING_SIGNAL);
    if (sigprocmask(SIG_BLOCK, &signals, NULL) < 0 ||
        (s->signals = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK)) < 0)
        return fail_errno(err, "cannot watch for signals");
    return 0;
}

static int bind_control(struct supervisor *s, int folder, struct error *err)
{
    const struct sockaddr_un address = store_control_address(folder);

    s->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (s->listener < 0 || bind(s->listener, &address, sizeof(address)) < 0)
        return fail_state_write(err, "cannot make the sandbox's control socket");
    return 0;
}

/* Takes the sandbox, and does all that will not be possible once this process is confined. */
static int start_helpers(struct supervisor *s, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    SCOPED_LAYERS const struct layer_files *unused = NULL;

    if (!(s->opening = receive(s, "open", &fds, &unused, err)))
        return -1;
    json_object *plan = spec_part(s->opening, "egress");
    const size_t first = plan != NULL;
    if (fds.count < first)
        return fail(err, ERROR_INTERNAL, "the supervisor was given no environment for its gateway");
    const int folder = fds.count == first + 2 ? fds.fds[first] : -1;

    s->spec = spec_part(s->opening, "spec");
    s->is_session = json_get_flag(s->spec, "session");
    if (s->is_served && vet_sandbox(SUPERVISOR_FD_SPAWNER, s->spec, plan, folder, fds.fds, err) < 0)
        return -1;
    if (s->is_served)
        close(SUPERVISOR_FD_SPAWNER);
    if (folder >= 0) {
        s->lock = fd_take(&fds.fds[first + 1]);
        if (bind_control(s, folder, err) < 0)
            return -1;
    }
    if (egress_starts_late(plan))
        s->recorder.late_egress = (struct late_egress){plan, fds.fds[0]};
    if (confinement_require(vm_confinement(s->vm), (unsigned)spec_number(s->spec, "jail"), err) <
            0 ||
        volumes_attach(s, err) < 0 || (s->listener >= 0 && watch_signals(s, err) < 0) ||
        (folder >= 0 && metering_open(s, folder, err) < 0) || ports_listen(s, err) < 0 ||
        ((s->is_session || plan || ports_are_busy(s)) &&
         recorder_start(&s->recorder, s->spec, folder, err) < 0) ||
        (plan && egress_start(s, plan, fds.fds[0], folder, err) < 0) ||
        (s->is_session && interpreter_open(&s->interpreter, err) < 0))
        return -1;
    if ((s->listener >= 0 && listen(s->listener, SOMAXCONN) < 0) || chdir("/") < 0)
        return fail_errno(err, "cannot listen on the sandbox's control socket");
    return 0;
}

static json_object *describe_vm(const struct supervisor *s)
{
    json_object *about = json_new_object();
    json_object *confinement = json_new_object();

    confinement_report(vm_confinement(s->vm), confinement);
    json_set_text(about, "start", s->prewarmed ? "pool" : vm_start_kind(s->vm));
    json_set(about, "confinement", confinement);
    return about;
}

/* Sends the guest entropy and the time. The loop takes its answer. */
static int greet_guest(struct supervisor *s, struct error *err)
{
    struct link *control = &s->guest.control;
    struct frame pong;

    if (s->prewarmed) {
        control->timeout_left = GUEST_ANSWER_TIMEOUT;
        if (link_receive(control, &pong, err) < 0)
            return -1;
        if (pong.type != FRAME_PONG)
            return fail_frame(&pong, err);
    }
    s->guest.builds = json_get_flag(s->spec, "builds");
    if (guest_open(&s->guest, s->vm, s->lifeline.fd, err) < 0 || link_write(control, err) < 0 ||
        volumes_mount(s, err) < 0)
        return -1;
    control->cancel = -1;
    if (!s->guest.confirmed)
        health_expect_welcome(&s->health, control->timeout_left);
    return answer(s, describe_vm(s), err);
}

int supervisor_expire_in(struct supervisor *s, int64_t timeout, struct error *err)
{
    const int64_t now = clock_now();
    const int64_t expires_at = MIN(time_after(now, timeout), s->lifetime_end);
    const int64_t to_calendar = calendar_now() - now;
    json_object *status = json_new_object();

    json_set_int(status, "started", s->start_time);
    json_set_int(status, "expires", time_after(to_calendar, expires_at));
    json_set(status, "vm", describe_vm(s));
    if (recorder_call(&s->recorder, "state", status, err) < 0)
        return -1;
    s->expires_at = expires_at;
    return 0;
}

int supervisor_begin_work(struct supervisor *s, struct error *err)
{
    SCOPED_JSON json_object *saved = TAKE(s->save.saved);

    s->started_at = clock_now();
    s->start_time = calendar_now();
    s->lifetime_end = time_after(s->started_at, spec_span(s->spec, "timeout"));
    s->own_env = variables_merge(json_get(saved, "env", json_type_array),
                                 json_get(s->opening, "env", json_type_array));
    if (egress_connect(s, saved, err) < 0)
        return -1;
    s->working = s->guest.command_started = true;
    health_begin(s);
    volumes_thaw(s);
    return save_restore(s, saved, err);
}

static json_object *describe_end(const struct supervisor *s)
{
    json_object *report = json_new_object();

    json_set_text(report, "reason", s->reason);
    json_set(report, "by", json_object_get(spec_part(s->kill, "by")));
    json_set(report, "error", s->failure.code ? control_error_json(&s->failure) : NULL);
    json_set(report, "denials", json_object_get(s->egress.denials));
    if (s->volumes.failure.code)
        json_set(report, "volume_error", control_error_json(&s->volumes.failure));
    json_set_int(report, "cpu_time", s->health.usage.cpu_time);
    json_set_int(report, "max_memory", (int64_t)s->health.usage.max_memory);
    json_set(report, "totals", usage_totals_json(&s->metering.current));
    return report;
}

/* A log that fails now cannot be told so. The recorder then leaves the folder, for its next reader
 * to record as a crash. */
static void record(struct supervisor *s, const char *event, json_object *details)
{
    struct error ignored;

    (void)!recorder_record(&s->recorder, event, details, &ignored);
}

static void record_close(struct supervisor *s)
{
    json_object *details = json_new_object();
    struct error ignored;

    json_set_text(details, "reason", s->reason);
    if (s->volumes.has_writable)
        json_set_flag(details, "volumes_synced", !s->volumes.failure.code);
    (void)!recorder_record_for(&s->recorder, s->kill, "close", details, &ignored);
}

static void record_result(struct supervisor *s)
{
    const struct error *failure = s->failure.code ? &s->failure : &s->egress.failure;
    SCOPED_JSON json_object *totals = usage_totals_json(&s->metering.current);
    struct sandbox_result result = {
        .status = s->limit == LIMIT_NONE ? STATUS_CLOSED : STATUS_TIMED_OUT,
        .process = {s->started_at, clock_now(), .limit = s->limit},
        .denials = s->egress.denials,
        .requested_at = spec_number(s->opening, "requested"),
        .usage = s->health.usage,
        .totals = totals,
    };

    if (failure->code)
        sandbox_result_fail(&result, STATUS_ERROR, failure);
    record(s, "result", sandbox_result_summary(&result));
}

/* The creator of a sandbox that is not detached records its end, and gets the report at once.
 * Everyone else hears of the end last, when the folder and the audit log already show it. */
static void finish(struct supervisor *s)
{
    struct error ignored;

    if (!s->detached && !s->failure.code)
        error_set(&s->failure, ERROR_INTERRUPTED, "the sandbox was ended (%s)", s->reason);
    guest_explain(&s->guest, &s->failure);
    health_measure(s);
    commands_end(s);
    connections_end(s);
    ports_stop(s);
    egress_stop(s);
    volumes_end(s);
    metering_stop(s);

    SCOPED_JSON json_object *report = describe_end(s);
    if (s->detached) {
        vm_kill(s->vm);
        record_close(s);
        record_result(s);
    } else if (control_put(&s->lifeline, FRAME_DONE, json_object_get(report), &ignored) == 0) {
        control_send_queued(&s->lifeline);
    }
    vm_destroy(&s->vm);
    if (s->detached) {
        record(s, "teardown", NULL);
        recorder_finish(&s->recorder, !strcmp(s->reason, "paused"));
    }
    recorder_stop(&s->recorder);
    fd_close(&s->lock);
    connections_report_end(s, report);
}

/* The VM goes first, since the creator kills a supervisor that has not opened. */
static void refuse(struct supervisor *s, struct error *err)
{
    guest_explain(&s->guest, err);
    SCOPED_JSON json_object *about = s->vm && s->opening ? describe_vm(s) : NULL;
    egress_stop(s);
    vm_destroy(&s->vm);
    recorder_stop(&s->recorder);
    if (about) {
        json_set(about, "error", control_error_json(err));
        link_put_json(&s->lifeline, FRAME_DONE, 0, about);
    } else {
        link_put_failure(&s->lifeline, 0, err);
    }
    control_send_queued(&s->lifeline);
}

int supervisor_serve(struct supervisor *s, int lifeline, int launcher)
{
    struct error err;

    signal(SIGPIPE, SIG_IGN);
    s->lifeline = LINK_OVER(lifeline, CONTROL_FRAME_MAX);
    s->launcher = launcher;
    s->listener = s->lock = s->signals = s->metering.file = -1;
    s->guest = GUEST_NONE;
    s->recorder = RECORDER_NONE;
    s->save = SAVE_NONE;
    s->egress.relay.fd = -1;
    ports_init(&s->ports);
    s->expires_at = NO_DEADLINE;

    if (start_vm(s, &err) < 0 || start_helpers(s, &err) < 0 || jail_confine_self(&err) < 0 ||
        save_parse_state(s, &err) < 0 || greet_guest(s, &err) < 0) {
        refuse(s, &err);
        return EXIT_MAYFLY;
    }
    supervisor_loop(s);
    finish(s);
    return 0;
}

int supervisor_main(void)
{
    /* Static, so that its untouched pages cost nothing. It lasts as long as the process. */
    static struct supervisor s;

    s.is_served = fcntl(SUPERVISOR_FD_SPAWNER, F_GETFD) >= 0;
    return supervisor_serve(&s, SUPERVISOR_FD_LIFELINE, SUPERVISOR_FD_LAUNCHER);
}
