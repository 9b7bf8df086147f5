/* The supervisor's poll loop. In each round every part acts on what has come, does what is due, and
 * says what it waits for. Nothing in it waits for the guest or for a client. */
#include <errno.h>
#include <malloc.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/supervisor/command.h"

/* A connection may have a second socket. The supervisor's own descriptors are fewer than 16. */
#define WAITS_FOR(connections) (2 * (connections) + 16)

/* What the last poll() said of the supervisor's own descriptors. */
struct ready {
    short guest;
    short lifeline;
    short launcher;
    short listener;
    short signals;
    short recorder;
};

void supervisor_end(struct supervisor *s, const char *reason)
{
    if (!s->reason)
        s->reason = save_is_frozen(s) && !s->kill ? "paused" : reason;
}

void supervisor_fail(struct supervisor *s, const struct error *err)
{
    if (!s->reason)
        s->failure = *err;
    supervisor_end(s, "failed");
}

void supervisor_watch(struct supervisor *s, int fd, short events, short *revents)
{
    *revents = 0;
    if (fd < 0)
        return;
    s->waits[s->wait_count] = (struct pollfd){fd, events, 0};
    s->results[s->wait_count++] = revents;
}

void supervisor_wake_at(struct supervisor *s, int64_t time)
{
    s->wake_at = MIN(s->wake_at, time);
}

static int take_guest_frame(struct supervisor *s, const struct frame *frame, struct error *err)
{
    if (!s->guest.confirmed) {
        link_unread(&s->guest.control, frame);
        s->health.answer_due = 0;
        return guest_confirm(&s->guest, err);
    }
    health_note_frame(s);
    if (frame->type == FRAME_PONG && !s->is_session)
        return 0;
    if (frame->type == FRAME_USAGE)
        return health_take_sample(s, frame, err);
    if (frame->type == FRAME_DETACH)
        return save_take_detach(s, err);
    return commands_take_frame(s, frame, err);
}

/* After a run's command the guest has nothing more to say here. The connection is then watched only
 * for the VM's end. */
static bool is_guest_done(const struct supervisor *s)
{
    return !s->is_session && s->working && !commands_are_running(s);
}

static int read_guest(struct supervisor *s, struct error *err)
{
    struct link *control = &s->guest.control;
    struct frame frame = {0};
    int found = 0;

    if (is_guest_done(s))
        return fail(err, ERROR_GUEST_LOST, "the connection to the guest ended");
    if (link_read(control, err) < 0)
        return -1;
    while (!s->reason && (found = link_next(control, &frame, err)) > 0) {
        if (take_guest_frame(s, &frame, err) < 0)
            return -1;
    }
    /* If a sample is the last to come, the session may be idle. Give back what its work took. */
    if (found == 0 && frame.type == FRAME_USAGE) {
        if (fifo_size(&control->in) == 0)
            fifo_free(&control->in);
        if (fifo_size(&control->out) == 0)
            fifo_free(&control->out);
        malloc_trim(0);
    }
    return MIN(found, 0);
}

/* A session is detached once its guest has answered, and so has a first sample of its usage. */
static int serve_creator(struct supervisor *s, struct error *err)
{
    struct frame frame;

    if (!s->health.sample_count || link_next(&s->lifeline, &frame, err) <= 0)
        return 0;
    SCOPED_JSON json_object *request = control_read_request(&frame, err);
    if (!request || strcmp(json_get_text(request, "op"), "detach") != 0)
        return fail(err, ERROR_INTERNAL, "the supervisor did not get \"detach\"");
    if (supervisor_begin_work(s, err) < 0 ||
        supervisor_expire_in(s, spec_number(s->spec, "expires_in"), err) < 0 ||
        control_put(&s->lifeline, FRAME_DONE, NULL, err) < 0)
        return -1;
    s->detached = true;
    control_send_queued(&s->lifeline);
    link_close(&s->lifeline);
    fd_close(&s->launcher);
    return 0;
}

static void expire_if_due(struct supervisor *s)
{
    if (clock_now() < s->expires_at) {
        supervisor_wake_at(s, s->expires_at);
    } else if (!save_at_expiry(s)) {
        s->limit = LIMIT_TIMEOUT;
        supervisor_end(s, "expired");
    }
}

static void take_signal(struct supervisor *s)
{
    struct signalfd_siginfo info;

    if (read(s->signals, &info, sizeof(info)) != sizeof(info))
        return;
    if (info.ssi_signo == METERING_SIGNAL)
        health_measure(s);
    else if (s->save.request && s->save.pauses) /* a pause that is under way is seen through */
        json_set_flag(s->save.request, "then_shutdown", true);
    else
        supervisor_end(s, "shutdown");
}

static int act(struct supervisor *s, const struct ready *ready, struct error *err)
{
    if (ready->signals)
        take_signal(s);
    if (ready->lifeline && link_read(&s->lifeline, err) < 0)
        supervisor_end(s, "abandoned");
    if (ready->recorder)
        return fail(err, ERROR_HOST_ERROR,
                    "the process that keeps the sandbox's records has ended");
    if ((ready->guest & ~POLLOUT && read_guest(s, err) < 0) || save_advance(s, err) < 0 ||
        (!s->reason && s->is_session && !s->detached && serve_creator(s, err) < 0))
        return -1;
    if (s->reason)
        return 0;

    egress_advance(s);
    if (ready->launcher)
        connections_receive(s);
    if (ready->listener)
        connections_accept(s);
    connections_advance(s);
    if (ports_advance(s, err) < 0)
        return -1;
    health_check_cpu_time(s);
    if (!s->reason)
        idle_advance(s);
    /* From the start of a save, nothing may be sent to the guest until it has a new connection. */
    if (s->save.phase != SAVE_IDLE || s->reason)
        return 0;
    if (health_advance(s, err) < 0 || commands_advance(s, err) < 0)
        return -1;
    expire_if_due(s);
    return 0;
}

static int await(struct supervisor *s, struct ready *ready, struct error *err)
{
    struct link *control = &s->guest.control;
    const bool has_room = s->connection_count < SUPERVISOR_CONNECTIONS_MAX;

    /* Asked before the write: even if that empties the queue, input may have waited for room. */
    const bool was_full = fifo_size(&control->out) > INPUT_BACKLOG_MAX;
    if (!is_guest_done(s) && link_write(control, err) < 0)
        return -1;
    const int events = POLLIN | (was_full || fifo_size(&control->out) ? POLLOUT : 0);
    const bool accepts = clock_now() >= s->accept_at;
    if (!accepts)
        supervisor_wake_at(s, s->accept_at);
    s->wait_count = 0;
    s->waits = memory_resize(s->waits, WAITS_FOR(s->connection_count), sizeof(*s->waits));
    s->results = memory_resize(s->results, WAITS_FOR(s->connection_count), sizeof(*s->results));
    supervisor_watch(s, control->fd, (short)(is_guest_done(s) ? 0 : events), &ready->guest);
    supervisor_watch(s, s->lifeline.fd, POLLIN, &ready->lifeline);
    supervisor_watch(s, has_room ? s->launcher : -1, POLLIN, &ready->launcher);
    supervisor_watch(s, has_room && accepts ? s->listener : -1, POLLIN, &ready->listener);
    supervisor_watch(s, s->signals, POLLIN, &ready->signals);
    supervisor_watch(s, s->recorder.link.fd, POLLIN, &ready->recorder);
    egress_watch(s);
    ports_watch(s);
    save_watch(s);
    connections_watch(s);

    if (poll(s->waits, s->wait_count, clock_poll_timeout(s->wake_at)) < 0 && errno != EINTR)
        return fail_errno(err, "cannot wait for the guest");
    for (size_t i = 0; i < s->wait_count; i++)
        *s->results[i] = s->waits[i].revents;
    return 0;
}

void supervisor_loop(struct supervisor *s)
{
    struct ready ready = {0};
    struct error err;

    while (!s->reason) {
        s->wake_at = NO_DEADLINE;
        if (act(s, &ready, &err) < 0 || (!s->reason && await(s, &ready, &err) < 0))
            supervisor_fail(s, &err);
    }
}
