#include "guest-agent/egress/resolver.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/fd.h"

/* More than any query needs. The rest of a datagram is not read. */
#define READ_SIZE 1024
#define REVERSE_ZONE ".in-addr.arpa"

enum {
    WAIT_BROKER,
    WAIT_DATAGRAMS,
    WAIT_LISTENER,
    WAIT_CLIENTS
};

int resolver_open(struct resolver *resolver, int datagrams, int listener, struct error *err)
{
    *resolver = (struct resolver){.datagrams = datagrams, .listener = listener, .broker = -1};
    for (size_t i = 0; i < RESOLVER_CLIENTS_MAX; i++)
        resolver->clients[i].fd = -1;
    resolver->replies = socket(AF_INET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, IPPROTO_RAW);
    if (resolver->replies < 0)
        return fail_errno(err, "cannot start the guest's resolver");
    return name_table_open(&resolver->names, RELAY_FOLDER "/names", err);
}

static void drop_client(struct resolver_client *client)
{
    fd_close(&client->fd);
    fifo_free(&client->in);
}

/* The kernel fills in the IP header's length and checksum. UDP over IPv4 needs no checksum. */
static void send_datagram(const struct resolver *resolver, struct dns_reply *reply)
{
    struct sockaddr_in to = {AF_INET, .sin_addr = {resolver->sender.sin6_addr.s6_addr32[3]}};
    struct iphdr ip = {.version = IPVERSION,
                       .ihl = sizeof(ip) / 4,
                       .ttl = IPDEFTTL,
                       .protocol = IPPROTO_UDP,
                       .saddr = inet_addr(RELAY_ADDRESS),
                       .daddr = to.sin_addr.s_addr};
    struct udphdr udp = {.source = htons(DNS_PORT),
                         .dest = resolver->sender.sin6_port,
                         .len = htons((uint16_t)(sizeof(udp) + reply->size))};
    struct iovec parts[] = {{&ip, sizeof(ip)}, {&udp, sizeof(udp)}, {reply->data, reply->size}};

    sendmsg(resolver->replies,
            &(struct msghdr){&to, sizeof(to), .msg_iov = parts, .msg_iovlen = ARRAY_LEN(parts)}, 0);
}

/* A client that does not read its replies is dropped. */
static void send_to_client(struct resolver_client *client, struct dns_reply *reply)
{
    uint16_t length = htons((uint16_t)reply->size);
    struct iovec parts[] = {{&length, sizeof(length)}, {reply->data, reply->size}};

    if (sendmsg(client->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL) !=
        (ssize_t)(sizeof(length) + reply->size))
        drop_client(client);
}

static void finish(struct resolver *resolver, struct dns_reply reply)
{
    if (resolver->client)
        send_to_client(resolver->client, &reply);
    else
        send_datagram(resolver, &reply);
    resolver->state = RESOLVER_IDLE;
}

static bool ends_with(const char *name, const char *end)
{
    return strlen(name) >= strlen(end) && !strcmp(name + strlen(name) - strlen(end), end);
}

/* Some resolvers ask for a name that /etc/hosts has, if it is only there for the other family. */
static bool is_own(const char *name)
{
    char host[DNS_NAME_MAX] = "";

    gethostname(host, sizeof(host) - 1);
    return !strcmp(name, "localhost") || ends_with(name, ".localhost") ||
           !strcmp(name, GUEST_HOSTNAME) || !strcasecmp(name, host);
}

static struct dns_reply reply_to_reverse(const struct resolver *resolver)
{
    const struct dns_query *query = &resolver->query;
    char reversed[DNS_NAME_MAX] = "";
    struct in_addr address = {0};

    if (query->type == DNS_PTR && ends_with(query->name, REVERSE_ZONE))
        snprintf(reversed, sizeof(reversed), "%.*s",
                 (int)(strlen(query->name) - strlen(REVERSE_ZONE)), query->name);
    inet_pton(AF_INET, reversed, &address);
    address.s_addr = __builtin_bswap32(address.s_addr);
    const char *name = name_table_find(&resolver->names, address);
    return name ? dns_reply_with_name(query, name) : dns_reply(query, DNS_NO_SUCH_NAME);
}

/* A record about a host's service, such as the SRV record _https._tcp.HOST, is judged as HOST. */
static const char *host_of(const struct dns_query *query)
{
    const char *name = query->name;

    while (query->type != DNS_A && query->type != DNS_AAAA && *name == '_' && strchr(name, '.'))
        name = strchr(name, '.') + 1;
    return name;
}

/* A granted name has an IPv4 address, and no other record. */
static struct dns_reply reply_to_verdict(struct resolver *resolver, bool is_granted)
{
    const struct dns_query *query = &resolver->query;
    struct in_addr address = {htonl(INADDR_LOOPBACK)};

    if (!is_granted && !is_own(query->name))
        return dns_reply(query, DNS_NO_SUCH_NAME);
    if (query->type != DNS_A)
        return dns_reply(query, DNS_OK);
    if (is_granted && !name_table_address(&resolver->names, query->name, &address))
        return dns_reply(query, DNS_FAILED);
    return dns_reply_with(query, &address, sizeof(address));
}

/* The socket has room, since the broker has read all that came before. */
static void ask_broker(struct resolver *resolver)
{
    resolver->state = resolver->broker < 0 ? RESOLVER_ASKING : RESOLVER_WAITING;
    if (resolver->broker >= 0)
        send(resolver->broker, &resolver->lookup, sizeof(resolver->lookup), MSG_NOSIGNAL);
}

static void begin(struct resolver *resolver, const void *message, size_t size)
{
    struct dns_query *query = &resolver->query;
    struct relay_target *lookup = &resolver->lookup;

    if (!dns_parse(message, size, query))
        return;
    if (query->status != DNS_OK) {
        finish(resolver, dns_reply(query, query->status));
    } else if (ends_with(query->name, REVERSE_ZONE) || ends_with(query->name, ".ip6.arpa")) {
        finish(resolver, reply_to_reverse(resolver));
    } else {
        const bool is_second = !lookup->repeats && query->type != resolver->lookup_type &&
                               !strcmp(lookup->host, host_of(query));
        *lookup = (struct relay_target){.repeats = is_second || is_own(query->name)};
        snprintf(lookup->host, sizeof(lookup->host), "%s", host_of(query));
        resolver->lookup_type = query->type;
        ask_broker(resolver);
    }
}

static void take_verdict(struct resolver *resolver)
{
    char verdict;
    const ssize_t count = read(resolver->broker, &verdict, 1);

    if (count == 1) {
        finish(resolver, reply_to_verdict(resolver, verdict == RELAY_ALLOWED));
    } else if (count == 0 || errno != EAGAIN) {
        fd_close(&resolver->broker);
        finish(resolver, dns_reply(&resolver->query, DNS_FAILED));
    }
}

static void take_datagram(struct resolver *resolver)
{
    char message[READ_SIZE];
    socklen_t size = sizeof(resolver->sender);
    const ssize_t count =
        recvfrom(resolver->datagrams, message, sizeof(message), 0, &resolver->sender, &size);

    resolver->client = NULL;
    if (count > 0)
        begin(resolver, message, (size_t)count);
}

/* Over TCP, a message follows its length. Returns whether a whole one had been read. */
static bool take_message(struct resolver *resolver, struct resolver_client *client)
{
    const uint8_t *data = (const uint8_t *)fifo_front(&client->in);
    const size_t size = fifo_size(&client->in) < 2 ? 0 : (size_t)data[0] << 8 | data[1];

    if (fifo_size(&client->in) < 2 + size)
        return false;
    fifo_drop(&client->in, 2 + size);
    resolver->client = client;
    begin(resolver, data + 2, size);
    return true;
}

static void serve_client(struct resolver *resolver, struct resolver_client *client, bool readable)
{
    while (resolver->state == RESOLVER_IDLE) {
        if (take_message(resolver, client))
            continue;
        if (!readable)
            return;
        readable = false;
        const ssize_t count = read(client->fd, fifo_reserve(&client->in, READ_SIZE), READ_SIZE);
        if (count > 0)
            fifo_commit(&client->in, (size_t)count);
        else if (count == 0 || errno != EAGAIN)
            drop_client(client);
    }
}

static void accept_client(struct resolver *resolver)
{
    struct resolver_client *client = resolver->clients;

    while (client < resolver->clients + RESOLVER_CLIENTS_MAX && client->fd >= 0)
        client++;
    if (client == resolver->clients + RESOLVER_CLIENTS_MAX)
        client = &resolver->clients[resolver->evicted++ % RESOLVER_CLIENTS_MAX];
    drop_client(client);
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    client->fd = accept4(resolver->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

void resolver_plan(const struct resolver *resolver, struct pollfd waits[RESOLVER_WAITS])
{
    const bool is_idle = resolver->state == RESOLVER_IDLE;

    waits[WAIT_BROKER].fd = resolver->state == RESOLVER_WAITING ? resolver->broker : -1;
    waits[WAIT_DATAGRAMS].fd = is_idle ? resolver->datagrams : -1;
    waits[WAIT_LISTENER].fd = is_idle ? resolver->listener : -1;
    for (size_t i = 0; i < RESOLVER_CLIENTS_MAX; i++)
        waits[WAIT_CLIENTS + i].fd = is_idle ? resolver->clients[i].fd : -1;
    for (size_t i = 0; i < RESOLVER_WAITS; i++)
        waits[i].events = POLLIN;
}

void resolver_advance(struct resolver *resolver, const struct pollfd waits[RESOLVER_WAITS])
{
    if (waits[WAIT_BROKER].revents)
        take_verdict(resolver);
    for (size_t i = 0; i < RESOLVER_CLIENTS_MAX; i++)
        serve_client(resolver, &resolver->clients[i], waits[WAIT_CLIENTS + i].revents);
    if (resolver->state == RESOLVER_IDLE && waits[WAIT_LISTENER].revents)
        accept_client(resolver);
    if (resolver->state == RESOLVER_IDLE && waits[WAIT_DATAGRAMS].revents)
        take_datagram(resolver);
}

void resolver_use_broker(struct resolver *resolver, int connection)
{
    resolver->broker = connection;
    send(connection, &(uint32_t){RELAY_LOOKUPS}, sizeof(uint32_t), MSG_NOSIGNAL);
    ask_broker(resolver);
}
