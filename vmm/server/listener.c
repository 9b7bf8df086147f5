#include "vmm/server/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "vmm/base/fd.h"

#define UNIX_PREFIX "unix:"
#define PORT_MAX 65535

const char *listener_path(const struct listener *listener)
{
    const struct sockaddr_un *address = (const struct sockaddr_un *)&listener->address;

    return address->sun_family == AF_UNIX ? address->sun_path : NULL;
}

static int parse_path(struct listener *listener, const char *path, struct error *err)
{
    struct sockaddr_un *address = (struct sockaddr_un *)&listener->address;

    if (!*path || strlen(path) >= sizeof(address->sun_path))
        return fail(err, ERROR_BAD_USAGE, "a Unix socket's path has 1 to %zu bytes",
                    sizeof(address->sun_path) - 1);
    address->sun_family = AF_UNIX;
    memcpy(address->sun_path, path, strlen(path) + 1);
    listener->size = sizeof(*address);
    return 0;
}

int listener_parse(struct listener *listener, const char *text, struct error *err)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    const char *colon = strrchr(text, ':');
    const char *port = colon ? colon + 1 : text;
    const int length = colon ? (int)(colon - text) : 0;
    const bool bracketed = length > 2 && *text == '[' && text[length - 1] == ']';
    char host[NI_MAXHOST] = "127.0.0.1";
    struct addrinfo *found;

    *listener = (struct listener){0};
    if (!strncmp(text, UNIX_PREFIX, strlen(UNIX_PREFIX)))
        return parse_path(listener, text + strlen(UNIX_PREFIX), err);
    if (!*port || port[strspn(port, "0123456789")] || strtoul(port, NULL, 10) > PORT_MAX)
        return fail(err, ERROR_BAD_USAGE, "'%s' is neither HOST:PORT nor unix:PATH", text);
    if (length > 0)
        snprintf(host, sizeof(host), "%.*s", length - 2 * bracketed, text + bracketed);
    int status = getaddrinfo(host, port, &hints, &found);
    if (status != 0)
        return fail(err, ERROR_BAD_USAGE, "cannot find '%s': %s", host, gai_strerror(status));
    /* Clients that are given a name try its IPv4 address too, and some try no other. */
    const struct addrinfo *best = found;
    while (best->ai_next && best->ai_family != AF_INET)
        best = best->ai_next;
    memcpy(&listener->address, best->ai_addr, best->ai_addrlen);
    listener->size = best->ai_addrlen;
    freeaddrinfo(found);
    return 0;
}

bool listener_is_local(const struct listener *listener)
{
    const struct sockaddr_in *ipv4 = (const struct sockaddr_in *)&listener->address;
    const struct sockaddr_in6 *ipv6 = (const struct sockaddr_in6 *)&listener->address;

    if (listener->address.ss_family == AF_INET)
        return ntohl(ipv4->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return listener_path(listener) || IN6_IS_ADDR_LOOPBACK(&ipv6->sin6_addr);
}

/* A server that was killed leaves its socket's name behind. */
static void remove_if_stale(const struct listener *listener)
{
    SCOPED_FD int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct stat info;

    if (lstat(listener_path(listener), &info) == 0 && S_ISSOCK(info.st_mode) &&
        connect(probe, (const struct sockaddr *)&listener->address, listener->size) < 0 &&
        errno == ECONNREFUSED)
        listener_remove(listener);
}

int listener_open(struct listener *listener, struct error *err)
{
    struct sockaddr *address = (struct sockaddr *)&listener->address;
    const int on = 1;
    char name[256];

    listener_describe(listener, name, sizeof(name));
    if (listener_path(listener))
        remove_if_stale(listener);
    SCOPED_FD int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
        bind(fd, address, listener->size) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, address, &listener->size) < 0)
        return fail_errno(err, "cannot listen on %s", name);
    return fd_take(&fd);
}

void listener_remove(const struct listener *listener)
{
    if (listener_path(listener))
        unlink(listener_path(listener));
}

void listener_describe(const struct listener *listener, char *text, size_t size)
{
    char host[INET6_ADDRSTRLEN] = "?";
    char port[8] = "?";

    if (listener_path(listener)) {
        snprintf(text, size, UNIX_PREFIX "%s", listener_path(listener));
        return;
    }
    getnameinfo((const struct sockaddr *)&listener->address, listener->size, host, sizeof(host),
                port, sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(text, size, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
}

void listener_describe_peer(int socket, char *text, size_t size)
{
    struct listener peer = {.size = sizeof(peer.address)};

    getpeername(socket, (struct sockaddr *)&peer.address, &peer.size);
    if (listener_path(&peer))
        snprintf(text, size, "unix");
    else
        listener_describe(&peer, text, size);
}
