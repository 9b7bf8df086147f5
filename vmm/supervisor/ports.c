#include "vmm/supervisor/ports.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/egress/plan.h"
#include "vmm/protocol/relay.h"
#include "vmm/supervisor/connection.h"

/* The agent has room for 128 new connections, and transfers need some. One port's limit is lower,
 * so that a server that has stopped accepting does not hold up the others. */
#define DIALS_MAX 96
#define DIALS_PER_PORT 16
/* For the first two stages together. */
#define OPEN_TIMEOUT (120 * SECOND)
/* How long the guest gets to take the last bytes of a request that the server has given up. */
#define ABANDONED_TIMEOUT (10 * SECOND)
/* Past this many connections, new ones get small socket buffers. That bounds the memory that
 * clients who do not read can hold. The kernel doubles the size. */
#define FULL_BUFFERS_MAX 128
#define SMALL_BUFFER (16 * KIB)
/* The most events that are served before the supervisor's other work gets a turn. */
#define BATCH 64
#define ACCEPT_PAUSE (100 * MILLISECOND)
/* Descriptors that ports leave for the supervisor's other work. */
#define DESCRIPTORS_KEPT 512
/* A denial by the task's history is a record in the audit log, so it is not renewed as often. */
#define ALLOWED_RECHECK (1 * SECOND)
#define DENIED_RECHECK (60 * SECOND)
/* How long a run's connections get to deliver what its command had sent. */
#define DRAIN_TIME (2 * SECOND)

struct port_connection {
    struct forward forward;
    TAILQ_ENTRY(port_connection) queue_link;
    struct port_queue *queue; /* NULL while it is open and in use */
    int64_t deadline;
    uint16_t port;
    bool is_operation; /* its client is answered with a frame */
    struct address_text peer;
};

void ports_init(struct ports *ports)
{
    struct rlimit descriptors = {0};

    getrlimit(RLIMIT_NOFILE, &descriptors);
    const rlim_t spare = descriptors.rlim_cur - MIN(descriptors.rlim_cur / 2, DESCRIPTORS_KEPT);
    ports->connections_max = MIN(spare / 2, PORT_CONNECTIONS_MAX);
    ports->listeners.epoll = -1;
    ports->forwarder = FORWARDER_NONE;
    TAILQ_INIT(&ports->waiting);
    TAILQ_INIT(&ports->dialling);
    TAILQ_INIT(&ports->abandoned);
}

/* The confined server may not listen, and must not get that from a supervisor. */
int ports_listen(struct supervisor *s, struct error *err)
{
    if (s->is_served && json_get(s->spec, "publish", json_type_array))
        return fail(err, ERROR_DENIED, "a server's sandbox cannot publish ports");
    return port_listeners_open(&s->ports.listeners, s->spec, err);
}

static struct port_connection *connection_of(struct forward *forward)
{
    return CONTAINER_OF(forward, struct port_connection, forward);
}

static void move_to(struct ports *ports, struct port_connection *pc, struct port_queue *queue)
{
    ports->dialling_count -= pc->queue == &ports->dialling;
    if (pc->queue)
        TAILQ_REMOVE(pc->queue, pc, queue_link);
    pc->queue = queue;
    if (queue)
        TAILQ_INSERT_TAIL(queue, pc, queue_link);
    ports->dialling_count += queue == &ports->dialling;
}

static void discard(struct ports *ports, struct port_connection *pc)
{
    move_to(ports, pc, NULL);
    forwarder_remove(&ports->forwarder, &pc->forward);
    free(pc);
}

/* Sends the operation's answer: DONE, or `failure`. It fits, since the socket is empty. */
static void answer(const struct port_connection *pc, const struct error *failure)
{
    struct link link = LINK_OVER(pc->forward.sides[FORWARD_CLIENT].fd, 0);

    if (failure)
        link_put_failure(&link, 0, failure);
    else
        link_put(&link, FRAME_DONE, 0, "{}", 2);
    control_send_queued(&link);
    fifo_free(&link.out);
}

/* A reset, unlike a close, tells a client that what it has received may be incomplete. */
static void abort_connection(struct ports *ports, struct port_connection *pc,
                             const struct error *cause)
{
    const struct linger reset = {.l_onoff = 1, .l_linger = 0};

    if (pc->is_operation && pc->forward.opening)
        answer(pc, cause);
    else if (!pc->forward.sides[FORWARD_SERVER].ended)
        setsockopt(pc->forward.sides[FORWARD_CLIENT].fd, SOL_SOCKET, SO_LINGER, &reset,
                   sizeof(reset));
    discard(ports, pc);
}

static void refuse(struct supervisor *s, struct port_connection *pc, enum port_outcome outcome,
                   const struct error *cause)
{
    struct error ignored;

    (void)!port_audit_note(s, pc->port, pc->peer.text, outcome, &ignored);
    abort_connection(&s->ports, pc, cause);
}

/* Whoever reached one of these could use the sandbox's egress, and the secrets that go with it. */
static bool is_egress_port(const struct supervisor *s, uint16_t port)
{
    json_object *rule;

    for (size_t i = 0; s->egress.broker && (rule = plan_rule(s->egress.broker->plan, i)); i++) {
        if (plan_number(rule, "guest_port") == port)
            return true;
    }
    return s->egress.broker && port == RELAY_PROXY_PORT;
}

static int check_allowed(struct supervisor *s, uint16_t port, bool withdrawn, struct error *err)
{
    struct ports *ports = &s->ports;

    if (withdrawn || !spec_grants_port(s->spec, port))
        return fail(err, ERROR_DENIED,
                    "denied: no entry in the policy's sessions.ports.allow grants the port %u",
                    port);
    if (is_egress_port(s, port))
        return fail(err, ERROR_DENIED, "denied: the port %u leads to the sandbox's egress", port);
    if (s->is_session && clock_now() >= ports->history_check_at) {
        const bool allowed = recorder_admit(s, &ports->history_verdict) == 0;

        ports->history_verdict.code = allowed ? ERROR_NONE : ports->history_verdict.code;
        ports->history_check_at = clock_now() + (allowed ? ALLOWED_RECHECK : DENIED_RECHECK);
    }
    *err = ports->history_verdict;
    return err->code ? -1 : 0;
}

/* Takes the client's socket. `request` is the operation's, or NULL for a published port. */
static void add(struct supervisor *s, int client, uint16_t port, const char *peer,
                json_object *request)
{
    struct port_connection *pc = memory_new(1, sizeof(*pc));
    struct error denial;

    *pc = (struct port_connection){FORWARD_BETWEEN(client, -1), .port = port,
                                   .deadline = clock_now() + OPEN_TIMEOUT,
                                   .is_operation = request != NULL};
    pc->forward.opening = POLLIN;
    snprintf(pc->peer.text, sizeof(pc->peer.text), "%s", peer);
    forwarder_add(&s->ports.forwarder, &pc->forward);
    move_to(&s->ports, pc, &s->ports.waiting);
    if (check_allowed(s, port, json_get_flag(request, "withdrawn"), &denial) < 0)
        refuse(s, pc, PORT_DENIED, &denial);
}

static bool has_room(const struct ports *ports)
{
    return ports->forwarder.count < ports->connections_max;
}

int ports_start_connect(struct supervisor *s, struct connection *c, struct error *err)
{
    const char *peer = json_get_text(c->request, "peer") ?: "unix";
    int64_t port;

    if (!json_get_int(c->request, "port", 1, UINT16_MAX, &port) ||
        peer[strspn(peer, "0123456789abcdef.:unix")])
        return fail(err, ERROR_BAD_REQUEST, "\"port\" or \"peer\" is not valid");
    if (!has_room(&s->ports))
        return fail(err, ERROR_OVERLOADED, "the sandbox's ports have %zu connections already",
                    s->ports.connections_max);
    add(s, fd_take(&c->link.fd), (uint16_t)port, peer, c->request);
    supervisor_wake_at(s, 0);
    return OPERATION_DONE;
}

static void accept_clients(struct supervisor *s)
{
    for (int i = 0; i < BATCH && has_room(&s->ports); i++) {
        struct address_text peer;
        uint16_t port;
        const int client = port_listeners_accept(&s->ports.listeners, &port, &peer);

        /* With no descriptor to spare, the listener would be ready again at once. */
        if (client < 0 && errno != EAGAIN)
            s->ports.accept_at = clock_now() + ACCEPT_PAUSE;
        if (client < 0)
            return;
        add(s, client, port, peer.text, NULL);
    }
}

static bool may_dial(const struct ports *ports, uint16_t port)
{
    size_t count = 0;

    for (const struct port_connection *each = TAILQ_FIRST(&ports->dialling);
         each && count < DIALS_PER_PORT; each = TAILQ_NEXT(each, queue_link))
        count += each->port == port;
    return count < DIALS_PER_PORT;
}

static void shrink_buffer(int socket)
{
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &(int){SMALL_BUFFER}, sizeof(int));
}

static int connect_to_agent(struct supervisor *s, int client, struct error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
        return fail_errno(err, "cannot connect to the guest");
    SCOPED_FD int ours = ends[0];
    SCOPED_FD int theirs = ends[1];

    if (s->ports.forwarder.count > FULL_BUFFERS_MAX) {
        shrink_buffer(ours);
        shrink_buffer(theirs);
        shrink_buffer(client);
    }
    return vm_connect_socket(s->vm, PROTOCOL_PORT, theirs, err) < 0 ? -1 : fd_take(&ours);
}

static int dial(struct supervisor *s, struct port_connection *pc, struct error *err)
{
    SCOPED_LINK struct link link =
        LINK_OVER(connect_to_agent(s, pc->forward.sides[FORWARD_CLIENT].fd, err), 0);

    if (link.fd < 0)
        return -1;
    link_put(&link, FRAME_PORT, 0, &pc->port, sizeof(pc->port));
    if (link_write(&link, err) < 0)
        return -1;
    pc->forward.sides[FORWARD_SERVER].fd = fd_take(&link.fd);
    move_to(&s->ports, pc, &s->ports.dialling);
    return forwarder_watch(&s->ports.forwarder, &pc->forward) < 0
               ? fail_errno(err, "cannot connect to the guest")
               : 0;
}

static void dial_waiting(struct supervisor *s)
{
    struct ports *ports = &s->ports;
    struct port_connection *next = TAILQ_FIRST(&ports->waiting);
    uint16_t full_port = 0;
    struct error err;

    for (struct port_connection *pc; (pc = next) && ports->dialling_count < DIALS_MAX;) {
        next = TAILQ_NEXT(pc, queue_link);
        if (pc->port == full_port || !may_dial(ports, pc->port))
            full_port = pc->port;
        else if (dial(s, pc, &err) < 0)
            refuse(s, pc, PORT_REFUSED, &err);
    }
}

/* The agent sends one byte when it has reached the server. */
static void finish_dial(struct supervisor *s, struct port_connection *pc)
{
    struct error err;
    char byte = 1;

    if (recv(pc->forward.sides[FORWARD_SERVER].fd, &byte, 1, MSG_DONTWAIT) != 1 || byte != 0) {
        error_set(&err, ERROR_CLOSED, "nothing in the sandbox listens on the port %u", pc->port);
        refuse(s, pc, PORT_REFUSED, &err);
        return;
    }
    if (port_audit_note(s, pc->port, pc->peer.text, PORT_CONNECTED, &err) < 0) {
        abort_connection(&s->ports, pc, &err);
        return;
    }
    if (pc->is_operation)
        answer(pc, NULL);
    move_to(&s->ports, pc, NULL);
    pc->forward.opening = 0;
    if (forwarder_watch(&s->ports.forwarder, &pc->forward) < 0)
        abort_connection(&s->ports, pc, NULL);
}

/* The server takes a hang-up for the sandbox's end. So when the guest has closed, the server gets
 * only a half-close, and is the one to hang up. */
static void await_hang_up(struct ports *ports, struct port_connection *pc)
{
    struct forward_side *client = &pc->forward.sides[FORWARD_CLIENT];

    forwarder_close_side(&ports->forwarder, &pc->forward.sides[FORWARD_SERVER]);
    fifo_free(&client->unsent);
    client->ended = true;
}

static void move_bytes(struct ports *ports, struct port_connection *pc, const short revents[2])
{
    struct forward_side *sides = pc->forward.sides;
    const bool goes_on = forward_move(&pc->forward, revents);

    port_audit_add_bytes(&ports->audit, sides[FORWARD_CLIENT].bytes, sides[FORWARD_SERVER].bytes);
    sides[FORWARD_CLIENT].bytes = sides[FORWARD_SERVER].bytes = 0;
    if (!goes_on &&
        (!pc->is_operation || sides[FORWARD_CLIENT].hung_up || revents[FORWARD_CLIENT] & POLLERR)) {
        discard(ports, pc);
        return;
    }
    if (!goes_on) {
        await_hang_up(ports, pc);
    } else if (pc->is_operation && sides[FORWARD_CLIENT].hung_up && !pc->queue) {
        pc->deadline = clock_now() + ABANDONED_TIMEOUT;
        move_to(ports, pc, &ports->abandoned);
    }
    if (forwarder_watch(&ports->forwarder, &pc->forward) < 0)
        abort_connection(ports, pc, NULL);
}

static void serve_ready(struct supervisor *s)
{
    struct forward *forward;
    short revents[2];

    for (int i = 0; i < BATCH && (forward = forwarder_next(&s->ports.forwarder, revents)); i++) {
        if (forward->opening)
            finish_dial(s, connection_of(forward));
        else
            move_bytes(&s->ports, connection_of(forward), revents);
    }
}

static void expire(struct supervisor *s, struct port_queue *queue)
{
    struct port_connection *next = TAILQ_FIRST(queue);
    const int64_t now = next ? clock_now() : 0;
    struct error err;

    for (struct port_connection *pc; (pc = next);) {
        next = TAILQ_NEXT(pc, queue_link);
        if (now < pc->deadline) {
            supervisor_wake_at(s, pc->deadline);
            continue;
        }
        error_set(&err, ERROR_TIMED_OUT, "the server on the port %u accepts no connection",
                  pc->port);
        if (pc->forward.opening)
            refuse(s, pc, PORT_REFUSED, &err);
        else
            discard(&s->ports, pc);
    }
}

static void abort_all(struct supervisor *s)
{
    struct forward *next = LIST_FIRST(&s->ports.forwarder.all);
    struct error err;

    error_set(&err, ERROR_SESSION_ENDED, "the sandbox has ended, or is paused");
    for (struct forward *forward; (forward = next);) {
        next = LIST_NEXT(forward, link);
        abort_connection(&s->ports, connection_of(forward), &err);
    }
}

int ports_advance(struct supervisor *s, struct error *err)
{
    struct ports *ports = &s->ports;

    if (ports->forwarder_ready)
        serve_ready(s);
    if (ports->listeners_ready)
        accept_clients(s);
    /* As for a sandbox that is paused on disk, except that its ports stay taken. One that is only
     * idle is woken instead: see idle.c. */
    if (save_is_frozen(s) && !save_is_idle(s))
        abort_all(s);
    expire(s, &ports->waiting);
    /* A monitor that is saving takes no new connection. */
    if (s->working && s->guest.confirmed && s->save.phase == SAVE_IDLE)
        dial_waiting(s);
    expire(s, &ports->dialling);
    expire(s, &ports->abandoned);
    return port_audit_advance(s, false, err);
}

void ports_watch(struct supervisor *s)
{
    struct ports *ports = &s->ports;
    const bool is_paused = ports->accept_at > clock_now();

    if (is_paused)
        supervisor_wake_at(s, ports->accept_at);
    supervisor_watch(s, ports->forwarder.epoll, POLLIN, &ports->forwarder_ready);
    supervisor_watch(s, s->working && has_room(ports) && !is_paused ? ports->listeners.epoll : -1,
                     POLLIN, &ports->listeners_ready);
}

bool ports_are_busy(const struct supervisor *s)
{
    return s->ports.forwarder.count > 0 || s->ports.listeners.count > 0;
}

static bool expects_bytes(const struct ports *ports)
{
    for (const struct forward *each = LIST_FIRST(&ports->forwarder.all); each;
         each = LIST_NEXT(each, link)) {
        if (each->sides[FORWARD_SERVER].fd >= 0 && !each->sides[FORWARD_SERVER].ended)
            return true;
    }
    return false;
}

void ports_stop(struct supervisor *s)
{
    struct ports *ports = &s->ports;
    const int64_t deadline = clock_now() + DRAIN_TIME;
    struct error ignored;

    port_listeners_close(&ports->listeners);
    while (!s->is_session && expects_bytes(ports) && clock_now() < deadline &&
           fd_wait(ports->forwarder.epoll, POLLIN, deadline) == 0)
        serve_ready(s);
    abort_all(s);
    (void)!port_audit_advance(s, true, &ignored);
}
