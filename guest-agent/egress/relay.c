#include "guest-agent/egress/relay.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h> /* after sys/socket.h, whose types it uses */

#include "guest-agent/egress/pair.h"
#include "vmm/base/fd.h"

/* A requested connection that has not arrived by then was lost, and is requested again. */
#define CONNECTION_TIMEOUT (3 * SECOND)

enum {
    WAIT_LINK,
    WAIT_CONNECTIONS,
    WAIT_STEERED,
    WAIT_RESOLVER,
    WAIT_PORTS = WAIT_RESOLVER + RESOLVER_WAITS,
};

struct traffic {
    struct pair *pairs[RELAY_CLIENTS_MAX];
    size_t count;
    int spare;
    int64_t retry_at; /* when to ask again, while there is no spare connection */
};

static int listen_on(struct relay *relay, uint16_t port, uint32_t service, struct error *err)
{
    SCOPED_FD int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const struct sockaddr_in address = {AF_INET, htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int on = 1;

    if (relay->port_count == ARRAY_LEN(relay->ports))
        return fail(err, ERROR_TOO_LARGE, "over %d ports are forwarded", RELAY_PORTS_MAX);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
        bind(fd, &address, sizeof(address)) < 0 || listen(fd, SOMAXCONN) < 0)
        return fail_errno(err, "cannot listen on port %u", port);
    relay->ports[relay->port_count++] = (struct relay_port){fd_take(&fd), port, service};
    return 0;
}

int relay_open(struct relay *relay, struct link *link, struct error *err)
{
    const struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = RELAY_VSOCK_PORT};
    const int *steered = relay->steering.sockets;

    *relay = (struct relay){.link = link};
    relay->connections = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (relay->connections < 0 ||
        bind(relay->connections, (const struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(relay->connections, RELAY_CLIENTS_MAX) < 0)
        return fail_errno(err, "cannot listen for the broker");
    if (steering_open(&relay->steering, err) < 0 ||
        listen_on(relay, RELAY_PROXY_PORT, RELAY_PROXY, err) < 0)
        return -1;
    return resolver_open(&relay->resolver, steered[STEERED_DNS_UDP], steered[STEERED_DNS_TCP], err);
}

/* `ports` maps each port to its service. The ports that stay keep their listeners. */
static int forward_ports(struct relay *relay, json_object *ports, struct error *err)
{
    int64_t service;

    for (size_t i = relay->port_count; i-- > 1;) {
        char number[8];
        snprintf(number, sizeof(number), "%u", relay->ports[i].number);
        if (json_get_int(ports, number, 1, UINT32_MAX, &service)) {
            relay->ports[i].service = (uint32_t)service;
            json_object_object_del(ports, number);
        } else {
            close(relay->ports[i].listener);
            relay->ports[i] = relay->ports[--relay->port_count];
        }
    }
    json_object_object_foreach (ports, number, value) {
        if (listen_on(relay, (uint16_t)strtoul(number, NULL, 10),
                      (uint32_t)json_object_get_int64(value), err) < 0)
            return -1;
    }
    return 0;
}

/* An address stays steered when its grant ends, so that the broker can record the denials. */
int relay_configure(struct relay *relay, json_object *request, struct error *err)
{
    json_object *addresses = json_get(request, "addresses", json_type_array);
    json_object *ports = json_get(request, "ports", json_type_object);

    if (!ports)
        return fail(err, ERROR_BAD_REQUEST, "cannot read the ports to forward");
    for (size_t i = 0; i < json_length(addresses); i++) {
        const char *address = json_text(json_object_array_get_idx(addresses, i));
        if (steering_add(&relay->steering, address ?: "", err) < 0)
            return -1;
    }
    return forward_ports(relay, ports, err);
}

/* Each later FRAME_EGRESS follows a change of the grant. Fails once the link has ended. */
static int serve_link(struct relay *relay, struct error *err)
{
    struct frame frame;
    int found;

    if (link_read(relay->link, err) < 0)
        return -1;
    while ((found = link_next(relay->link, &frame, err)) > 0) {
        SCOPED_JSON json_object *request = frame_json(&frame, err);
        if (!request || relay_configure(relay, request, err) < 0)
            link_put_failure(relay->link, 0, err);
        else
            link_put(relay->link, FRAME_DONE, 0, NULL, 0);
    }
    return found;
}

static void ask_for_connection(const struct relay *relay, struct traffic *traffic)
{
    link_put(relay->link, FRAME_CREDIT, 0, NULL, 0);
    traffic->retry_at = clock_now() + CONNECTION_TIMEOUT;
}

static int take_spare(const struct relay *relay, struct traffic *traffic)
{
    ask_for_connection(relay, traffic);
    return fd_take(&traffic->spare);
}

static int take_connection(int listener)
{
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

/* Finds what a steered client dialled: the name that has the address, or else the address. */
static struct relay_target find_target(const struct relay *relay, int client)
{
    struct sockaddr_in6 dialled = {0};
    socklen_t size = sizeof(dialled);
    struct relay_target target = {0};

    getsockname(client, &dialled, &size);
    const struct in_addr four = {dialled.sin6_addr.s6_addr32[3]};
    const char *name = name_table_find(&relay->resolver.names, four);
    target.port = ntohs(dialled.sin6_port);
    if (!IN6_IS_ADDR_V4MAPPED(&dialled.sin6_addr))
        inet_ntop(AF_INET6, &dialled.sin6_addr, target.host, sizeof(target.host));
    else if (name)
        snprintf(target.host, sizeof(target.host), "%s", name);
    else
        inet_ntop(AF_INET, &four, target.host, sizeof(target.host));
    return target;
}

static bool can_accept(const struct traffic *traffic)
{
    return traffic->spare >= 0 && traffic->count < RELAY_CLIENTS_MAX;
}

static void accept_client(const struct relay *relay, struct traffic *traffic, int listener,
                          uint32_t service)
{
    const int client = can_accept(traffic) ? take_connection(listener) : -1;
    struct relay_target target = {0};

    if (client < 0)
        return;
    if (service == RELAY_DIRECT)
        target = find_target(relay, client);
    if (!strcmp(target.host, RELAY_ADDRESS))
        service = RELAY_PROXY;
    traffic->pairs[traffic->count++] = pair_new(client, take_spare(relay, traffic), service,
                                                service == RELAY_DIRECT ? &target : NULL);
}

/* Returns where the pairs' entries begin. */
static struct pollfd *plan(const struct relay *relay, const struct traffic *traffic,
                           struct pollfd *waits)
{
    struct pollfd *pair_waits = waits + WAIT_PORTS + relay->port_count;
    const short link_events = POLLIN | (fifo_size(&relay->link->out) ? POLLOUT : 0);
    const bool accepts = can_accept(traffic);

    waits[WAIT_LINK] = (struct pollfd){relay->link->fd, link_events, 0};
    waits[WAIT_CONNECTIONS] =
        (struct pollfd){traffic->spare < 0 ? relay->connections : -1, POLLIN, 0};
    waits[WAIT_STEERED] =
        (struct pollfd){accepts ? relay->steering.sockets[STEERED_HOSTS] : -1, POLLIN, 0};
    resolver_plan(&relay->resolver, waits + WAIT_RESOLVER);
    for (size_t i = 0; i < relay->port_count; i++)
        waits[WAIT_PORTS + i] = (struct pollfd){accepts ? relay->ports[i].listener : -1, POLLIN, 0};
    for (size_t i = 0; i < traffic->count; i++)
        pair_plan(traffic->pairs[i], pair_waits + 2 * i);
    return pair_waits;
}

static int step(struct relay *relay, struct traffic *traffic, struct error *err)
{
    static struct pollfd waits[WAIT_PORTS + ARRAY_LEN(relay->ports) + 2UL * RELAY_CLIENTS_MAX];
    const struct pollfd *pair_waits = plan(relay, traffic, waits);

    if (poll(waits, (size_t)(pair_waits - waits) + 2 * traffic->count,
             clock_poll_timeout(traffic->spare < 0 ? traffic->retry_at : NO_DEADLINE)) < 0)
        return 0;
    if (waits[WAIT_LINK].revents & ~POLLOUT)
        return serve_link(relay, err);
    for (size_t i = traffic->count; i-- > 0;) {
        if (!pair_advance(traffic->pairs[i], pair_waits + 2 * i, &relay->steering))
            traffic->pairs[i] = traffic->pairs[--traffic->count];
    }
    if (waits[WAIT_CONNECTIONS].revents)
        traffic->spare = take_connection(relay->connections);
    else if (traffic->spare < 0 && clock_now() >= traffic->retry_at)
        ask_for_connection(relay, traffic);
    resolver_advance(&relay->resolver, waits + WAIT_RESOLVER);
    if (resolver_lacks_broker(&relay->resolver) && traffic->spare >= 0)
        resolver_use_broker(&relay->resolver, take_spare(relay, traffic));
    if (waits[WAIT_STEERED].revents)
        accept_client(relay, traffic, relay->steering.sockets[STEERED_HOSTS], RELAY_DIRECT);
    for (size_t i = 0; i < relay->port_count; i++) {
        if (waits[WAIT_PORTS + i].revents)
            accept_client(relay, traffic, relay->ports[i].listener, relay->ports[i].service);
    }
    return 0;
}

void relay_run(struct relay *relay)
{
    struct traffic traffic = {.spare = -1, .retry_at = clock_now() + CONNECTION_TIMEOUT};
    struct error ignored;

    while (link_write(relay->link, &ignored) == 0 && step(relay, &traffic, &ignored) == 0)
        continue;
    for (size_t i = 0; i < traffic.count; i++)
        pair_plan_reset(traffic.pairs[i]);
    _exit(0);
}
