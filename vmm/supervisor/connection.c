#include "vmm/supervisor/connection.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/message.h"
#include "vmm/supervisor/file_relay.h"

/* How long a client may take to send its request. */
#define REQUEST_TIMEOUT (60 * SECOND)
#define ACCEPT_PAUSE (100 * MILLISECOND)
/* At the sandbox's end, how long clients get to read their last frames. */
#define FAREWELL_TIME (2 * SECOND)
/* A client that does not read is not read from either, once this much waits for it. */
#define UNSENT_MAX (16 * MIB)

struct connection *connections_add(struct supervisor *s, int socket, bool from_creator)
{
    struct connection **last = &s->connections;

    while (*last)
        last = &(*last)->next;
    *last = memory_new(1, sizeof(**last));
    /* Its request has probably come already. */
    **last = (struct connection){LINK_OVER(socket, CONTROL_FRAME_MAX), POLLIN, from_creator,
                                 .opened_at = clock_now()};
    s->connection_count++;
    return *last;
}

void connections_receive(struct supervisor *s)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    char byte;

    if (message_receive(s->launcher, &byte, 1, &fds, MSG_DONTWAIT) == 0)
        fd_close(&s->launcher);
    else if (fds.count == 1)
        connections_add(s, fd_take(&fds.fds[0]), true);
}

/* The folder's mode already keeps other users out. This holds even if that has been changed. */
static bool is_from_owner(int socket, int listener)
{
    struct ucred peer;
    struct ucred own;
    socklen_t size = sizeof(peer);

    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           getsockopt(listener, SOL_SOCKET, SO_PEERCRED, &own, &size) == 0 && peer.uid == own.uid;
}

void connections_accept(struct supervisor *s)
{
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    SCOPED_FD int socket = accept4(s->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    struct error err;

    /* With no descriptor to spare, the listener would be ready again at once. */
    if (socket < 0 && errno != EAGAIN)
        s->accept_at = clock_now() + ACCEPT_PAUSE;
    if (socket < 0)
        return;
    if (is_from_owner(socket, s->listener)) {
        connections_add(s, fd_take(&socket), false);
        return;
    }
    SCOPED_LINK struct link link = LINK_OVER(fd_take(&socket), 0);
    error_set(&err, ERROR_DENIED, "denied: only the user who owns a sandbox can use it");
    link_put_failure(&link, 0, &err);
    control_send_queued(&link);
}

static void release(struct supervisor *s, struct connection *c)
{
    const struct operation *operation = TAKE(c->operation);

    if (operation && operation->release)
        operation->release(s, c);
    json_release(&c->request);
    json_release(&c->answer);
    /* Another connection may be waiting for what this one held. */
    supervisor_wake_at(s, 0);
}

int connection_finish(struct supervisor *s, struct connection *c, uint32_t type, json_object *value)
{
    struct error err;

    if (control_put(&c->link, type, value, &err) < 0)
        link_put_failure(&c->link, 0, &err);
    c->finished = true;
    release(s, c);
    return OPERATION_DONE;
}

void connection_fail(struct supervisor *s, struct connection *c, const struct error *failure)
{
    connection_finish(s, c, FRAME_FAILED, control_error_json(failure));
}

static int take_request(struct supervisor *s, struct connection *c, struct error *err)
{
    struct frame frame;
    const int found = link_next(&c->link, &frame, err);

    if (found < 0 || (found == 0 && clock_now() >= c->opened_at + REQUEST_TIMEOUT))
        return fail(err, ERROR_BAD_REQUEST, "the request is too large, or did not come in time");
    if (found == 0) {
        supervisor_wake_at(s, c->opened_at + REQUEST_TIMEOUT);
        return 0;
    }
    if (!(c->request = control_read_request(&frame, err)))
        return -1;
    const char *name = json_get_text(c->request, "op");
    if (!(c->operation = operation_find(name)))
        return fail(err, ERROR_NOT_SUPPORTED, "this sandbox's supervisor has no operation '%.40s'",
                    name);
    return 0;
}

static int try_start(struct supervisor *s, struct connection *c, struct error *err)
{
    const enum operation_needs needs = c->operation->needs;
    const bool is_creators = c->from_creator && needs == NEEDS_GUEST;

    if (needs != NEEDS_NOTHING && !is_creators && !s->is_session)
        return fail(err, ERROR_CONFLICT, "the sandbox is a run, which takes no other work");
    if (needs == NEEDS_GUEST && save_is_frozen(s))
        return save_fail_frozen(err);
    if ((needs != NEEDS_NOTHING && !is_creators && !s->detached) ||
        (needs == NEEDS_GUEST && s->save.phase != SAVE_IDLE))
        return OPERATION_LATER;
    const int status = c->operation->start(s, c, err);
    c->started = status == OPERATION_DONE;
    if (c->started)
        json_release(&c->request);
    return status;
}

static int take_frames(struct supervisor *s, struct connection *c, struct error *err)
{
    struct frame frame;
    int found = 0;

    c->stalled = false;
    while (c->operation && (found = link_next(&c->link, &frame, err)) > 0) {
        if (!c->operation->take)
            return fail(err, ERROR_BAD_REQUEST, "a frame is out of place");
        const int status = fifo_size(&c->link.out) > UNSENT_MAX
                               ? OPERATION_LATER
                               : c->operation->take(s, c, &frame, err);
        if (status == OPERATION_DONE)
            continue;
        c->stalled = status == OPERATION_LATER;
        link_unread(&c->link, &frame);
        return status;
    }
    return MIN(found, 0);
}

static int serve(struct supervisor *s, struct connection *c, struct error *err)
{
    if (!c->operation && take_request(s, c, err) < 0)
        return -1;
    if (c->operation && !c->started && try_start(s, c, err) < 0)
        return -1;
    if (!c->operation || !c->started)
        return 0;
    if (take_frames(s, c, err) < 0)
        return -1;
    return c->operation && c->operation->advance ? c->operation->advance(s, c, err) : 0;
}

/* Nothing more is read while a request or a frame is waiting, which bounds what is held. */
static bool wants_input(const struct connection *c)
{
    return !c->finished && !c->stalled && (!c->operation || c->started);
}

/* Returns false once the connection is of no more use. */
static bool advance(struct supervisor *s, struct connection *c)
{
    struct error err;

    /* The kernel reports an error if the client closed its end with data unread. */
    c->lost_data |= (c->revents & POLLERR) != 0;
    /* It may have finished since the poll, so unwanted input does not mean that its client left. */
    if (wants_input(c) ? c->revents & ~POLLOUT && link_read(&c->link, &err) < 0
                       : c->revents & ~(POLLIN | POLLOUT))
        return false;
    c->revents = 0;
    if (!c->finished && serve(s, c, &err) < 0)
        connection_fail(s, c, &err);
    return c->link.fd >= 0;
}

static void drop(struct supervisor *s, struct connection **slot)
{
    struct connection *c = *slot;

    if (c->operation)
        release(s, c);
    *slot = c->next;
    s->connection_count--;
    link_close(&c->link);
    free(c);
}

void connections_advance(struct supervisor *s)
{
    for (struct connection **slot = &s->connections; *slot && !s->reason;) {
        if (advance(s, *slot))
            slot = &(*slot)->next;
        else
            drop(s, slot);
    }
}

void connections_watch(struct supervisor *s)
{
    for (struct connection **slot = &s->connections; *slot;) {
        struct connection *c = *slot;
        const size_t queued = fifo_size(&c->link.out);
        struct error ignored;

        if (link_write(&c->link, &ignored) < 0) {
            c->lost_data = true;
            fifo_free(&c->link.out);
        }
        const int events = (wants_input(c) ? POLLIN : 0) | (fifo_size(&c->link.out) ? POLLOUT : 0);

        if (c->finished && fifo_size(&c->link.out) == 0) {
            drop(s, slot);
            continue;
        }
        /* An operation that was waiting for room has some now. */
        if (queued >= FRAME_DATA_MAX && fifo_size(&c->link.out) < FRAME_DATA_MAX)
            supervisor_wake_at(s, 0);
        supervisor_watch(s, c->link.fd, (short)events, &c->revents);
        if (c->relay)
            file_relay_watch(s, c);
        slot = &c->next;
    }
}

/* A run's creator gets the cause as it is. A session's clients get it only if it is the host's,
 * such as a full disk, which they could not guess. */
struct error connections_end_error(const struct supervisor *s)
{
    const enum error_code code = s->failure.code;
    struct error err = s->failure;

    if (s->detached && code != ERROR_DISK_FULL && code != ERROR_MEMORY_PRESSURE &&
        code != ERROR_HOST_ERROR)
        error_set(&err, ERROR_SESSION_ENDED, "the sandbox has ended (%s)",
                  code ? s->failure.message : s->reason);
    return err;
}

void connections_end(struct supervisor *s)
{
    for (struct connection *c = s->connections; c; c = c->next) {
        if (c->follows && c->operation)
            output_log_finish(s, c);
        if (c->operation)
            release(s, c);
    }
}

void connections_report_end(struct supervisor *s, json_object *report)
{
    const struct error ended = connections_end_error(s);
    const int64_t deadline = clock_now() + FAREWELL_TIME;
    struct error ignored;

    for (struct connection *c = s->connections; c; c = c->next) {
        if (!c->finished && c->awaits_end)
            connection_finish(s, c, FRAME_DONE, json_object_get(report));
        else if (!c->finished)
            connection_fail(s, c, &ended);
        control_send_queued(&c->link);
    }
    for (struct connection *c = s->connections; c; c = c->next) {
        c->link.timeout_left = deadline - clock_now();
        (void)!link_flush(&c->link, &ignored);
    }
}
