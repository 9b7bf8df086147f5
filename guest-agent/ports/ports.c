#include "guest-agent/ports/ports.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

/* The most events that are served before the agent's other work gets a turn. */
#define BATCH 64

struct port_connection {
    struct forward forward; /* first, so that either pointer frees it */
    uint16_t port;
    bool tried_ipv6;
};

/* Returns a socket that is connecting, or -1. */
static int dial(int family, uint16_t port)
{
    const struct sockaddr_in ipv4 = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const struct sockaddr_in6 ipv6 = {
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    SCOPED_FD int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const int on = 1;

    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0)
        return -1;
    const int status = family == AF_INET ? connect(fd, (const void *)&ipv4, sizeof(ipv4))
                                         : connect(fd, (const void *)&ipv6, sizeof(ipv6));
    return status == 0 || errno == EINPROGRESS ? fd_take(&fd) : -1;
}

/* With nothing listening, a socket that is given the very port that it dials reaches itself. */
static bool is_connected(int fd, uint16_t port)
{
    struct sockaddr_in6 own = {0}; /* IPv4's port is in the same place */
    socklen_t own_size = sizeof(own);
    int failure = 0;
    socklen_t size = sizeof(failure);

    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &size) == 0 && failure == 0 &&
           getsockname(fd, (void *)&own, &own_size) == 0 && own.sin6_port != htons(port);
}

/* Acts on the outcome of a dial. Returns false if there is no server. */
static bool finish_dial(struct forwarder *ports, struct port_connection *connection)
{
    struct forward *forward = &connection->forward;
    struct forward_side *server = &forward->sides[FORWARD_SERVER];

    if (is_connected(server->fd, connection->port)) {
        forward->opening = 0;
        return send(forward->sides[FORWARD_CLIENT].fd, "", 1, MSG_NOSIGNAL) == 1;
    }
    if (connection->tried_ipv6)
        return false;
    connection->tried_ipv6 = true;
    forwarder_close_side(ports, server);
    server->fd = dial(AF_INET6, connection->port);
    return server->fd >= 0;
}

static void keep_or_remove(struct forwarder *ports, struct forward *forward, bool goes_on)
{
    if (goes_on && forwarder_watch(ports, forward) == 0)
        return;
    forwarder_remove(ports, forward);
    free(forward);
}

int guest_ports_open(struct forwarder *ports, struct link *link, const struct frame *frame,
                     struct error *err)
{
    uint16_t port;

    if (frame_copy(frame, &port, sizeof(port), err) < 0)
        return -1;
    struct port_connection *connection = memory_new(1, sizeof(*connection));
    struct forward *forward = &connection->forward;

    *forward = FORWARD_BETWEEN(fd_take(&link->fd), dial(AF_INET, port));
    forward->opening = POLLOUT;
    connection->port = port;
    forwarder_add(ports, forward);
    keep_or_remove(ports, forward,
                   forward->sides[FORWARD_SERVER].fd >= 0 || finish_dial(ports, connection));
    return 0;
}

void guest_ports_advance(struct forwarder *ports)
{
    struct forward *forward;
    short revents[2];

    for (int i = 0; i < BATCH && (forward = forwarder_next(ports, revents)); i++) {
        struct port_connection *connection = CONTAINER_OF(forward, struct port_connection, forward);

        keep_or_remove(ports, forward,
                       forward->opening ? finish_dial(ports, connection)
                                        : forward_move(forward, revents));
    }
}
