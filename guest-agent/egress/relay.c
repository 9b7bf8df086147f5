#include "guest-agent/egress/relay.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

#define CHUNK (64 * KIB)
/* A requested connection that has not arrived by then was lost, and is requested again. */
#define CONNECTION_TIMEOUT (3 * SECOND)

enum {
    WAIT_CONNECTION_REQUESTS,
    WAIT_CONNECTIONS,
    WAIT_PORTS
};

/* One socket, and what has been read from it. */
struct side {
    int fd;
    bool ended;
    size_t start;
    size_t end;
    char data[CHUNK];
};

struct pair {
    struct side sides[2]; /* the client, and its connection to the broker */
};

struct traffic {
    struct pair *pairs[RELAY_CLIENTS_MAX];
    size_t count;
    int spare;
    int64_t retry_at; /* when to ask again, while there is no spare connection */
};

int relay_listen(struct relay *relay, const struct sockaddr_in *address, uint32_t service,
                 struct error *err)
{
    SCOPED_FD int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const int on = 1;

    if (relay->port_count == RELAY_PORTS_MAX)
        return fail(err, ERROR_TOO_LARGE, "over %d ports are forwarded", RELAY_PORTS_MAX - 1);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
        bind(fd, (const struct sockaddr *)address, sizeof(*address)) < 0 ||
        listen(fd, SOMAXCONN) < 0)
        return fail_errno(err, "cannot listen on port %u", ntohs(address->sin_port));
    relay->ports[relay->port_count++] = (struct relay_port){fd_take(&fd), service};
    return 0;
}

/* A side whose reader has gone counts as ended. What that reader sent is still delivered. */
static void forward(struct side *from, const struct side *to, bool readable)
{
    if (readable && !from->ended && from->start == from->end) {
        const ssize_t count = read(from->fd, from->data, sizeof(from->data));
        from->start = 0;
        from->end = (size_t)MAX(count, 0);
        from->ended = count == 0 || (count < 0 && errno != EAGAIN);
        if (from->ended)
            shutdown(to->fd, SHUT_WR);
    }
    if (from->start == from->end)
        return;
    const ssize_t count =
        send(to->fd, from->data + from->start, from->end - from->start, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) {
        from->ended = true;
        from->start = from->end;
    }
    from->start += (size_t)MAX(count, 0);
}

static struct pollfd plan_side(const struct side *side, const struct side *other)
{
    const short events = (short)((!side->ended && side->start == side->end ? POLLIN : 0) |
                                 (other->start < other->end ? POLLOUT : 0));

    return (struct pollfd){events ? side->fd : -1, events, 0};
}

static void advance(struct traffic *traffic, const struct pollfd *waits)
{
    for (size_t i = traffic->count; i-- > 0;) {
        struct side *sides = traffic->pairs[i]->sides;
        const short events[] = {waits[2 * i].revents, waits[2 * i + 1].revents};

        if (!events[0] && !events[1])
            continue;
        forward(&sides[0], &sides[1], events[0] & ~POLLOUT);
        forward(&sides[1], &sides[0], events[1] & ~POLLOUT);
        if (sides[0].ended && sides[1].ended) {
            close(sides[0].fd);
            close(sides[1].fd);
            free(traffic->pairs[i]);
            traffic->pairs[i] = traffic->pairs[--traffic->count];
        }
    }
}

static void ask_for_connection(const struct relay *relay, struct traffic *traffic)
{
    send(relay->connection_requests, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    traffic->retry_at = clock_now() + CONNECTION_TIMEOUT;
}

static int take_connection(int listener)
{
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

static void accept_client(const struct relay *relay, const struct relay_port *port,
                          struct traffic *traffic)
{
    SCOPED_FD int client = take_connection(port->listener);

    if (client < 0)
        return;
    struct pair *pair = memory_new(1, sizeof(*pair));
    pair->sides[0].fd = fd_take(&client);
    pair->sides[1].fd = fd_take(&traffic->spare);
    memcpy(pair->sides[0].data, &port->service, sizeof(port->service));
    pair->sides[0].end = sizeof(port->service);
    traffic->pairs[traffic->count++] = pair;
    ask_for_connection(relay, traffic);
}

/* A reset, unlike a close, tells a client that what it has received may be incomplete. */
static _Noreturn void reset_clients_and_exit(const struct traffic *traffic)
{
    const struct linger reset = {.l_onoff = 1, .l_linger = 0};

    for (size_t i = 0; i < traffic->count; i++)
        setsockopt(traffic->pairs[i]->sides[0].fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    _exit(0);
}

void relay_run(const struct relay *relay)
{
    struct pollfd waits[WAIT_PORTS + RELAY_PORTS_MAX + 2 * RELAY_CLIENTS_MAX];
    struct pollfd *pair_waits = waits + WAIT_PORTS + relay->port_count;
    struct traffic traffic = {.spare = -1, .retry_at = clock_now() + CONNECTION_TIMEOUT};

    for (;;) {
        const bool lacks_connection = traffic.spare < 0;
        const bool accepts = !lacks_connection && traffic.count < RELAY_CLIENTS_MAX;

        waits[WAIT_CONNECTION_REQUESTS] = (struct pollfd){relay->connection_requests, POLLIN, 0};
        waits[WAIT_CONNECTIONS] =
            (struct pollfd){lacks_connection ? relay->connections : -1, POLLIN, 0};
        for (size_t i = 0; i < relay->port_count; i++)
            waits[WAIT_PORTS + i] =
                (struct pollfd){accepts ? relay->ports[i].listener : -1, POLLIN, 0};
        for (size_t i = 0; i < 2 * traffic.count; i++) {
            const struct side *sides = traffic.pairs[i / 2]->sides;
            pair_waits[i] = plan_side(&sides[i % 2], &sides[1 - i % 2]);
        }
        poll(waits, (size_t)(pair_waits - waits) + 2 * traffic.count,
             clock_poll_timeout(lacks_connection ? traffic.retry_at : NO_DEADLINE));

        if (waits[WAIT_CONNECTION_REQUESTS].revents)
            reset_clients_and_exit(&traffic);
        advance(&traffic, pair_waits);
        if (waits[WAIT_CONNECTIONS].revents)
            traffic.spare = take_connection(relay->connections);
        else if (lacks_connection && clock_now() >= traffic.retry_at)
            ask_for_connection(relay, &traffic);
        for (size_t i = 0; i < relay->port_count && traffic.spare >= 0; i++) {
            if (waits[WAIT_PORTS + i].revents)
                accept_client(relay, &relay->ports[i], &traffic);
        }
    }
}
