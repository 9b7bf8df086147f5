#include "vmm/supervisor/port_listeners.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/policy/ports.h"

static bool turn_on(int fd, int level, int option)
{
    const int on = 1;

    return setsockopt(fd, level, option, &on, sizeof(on)) == 0;
}

/* Clients' sockets inherit the options. Keep-alive frees the place of a client that has vanished.
 */
static int listen_on(const struct publish *publish)
{
    const int family = publish->address.any.sa_family;
    SCOPED_FD int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0 || !turn_on(fd, SOL_SOCKET, SO_REUSEADDR) ||
        !turn_on(fd, SOL_SOCKET, SO_KEEPALIVE) || !turn_on(fd, IPPROTO_TCP, TCP_NODELAY) ||
        (family == AF_INET6 && !turn_on(fd, IPPROTO_IPV6, IPV6_V6ONLY)) ||
        bind(fd, &publish->address.any, sizeof(publish->address)) < 0 || listen(fd, SOMAXCONN) < 0)
        return -1;
    return fd_take(&fd);
}

int port_listeners_open(struct port_listeners *listeners, json_object *spec, struct error *err)
{
    json_object *texts = json_get(spec, "publish", json_type_array);

    if (json_length(texts) == 0)
        return 0;
    if ((listeners->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return fail_errno(err, "cannot publish ports");
    listeners->each = memory_new(json_length(texts), sizeof(*listeners->each));
    for (size_t i = 0; i < json_length(texts); i++) {
        const char *text = json_text(json_object_array_get_idx(texts, i)) ?: "";
        struct port_listener *listener = &listeners->each[i];
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = listener};
        struct publish publish;

        if (publish_parse(text, &publish, err) < 0)
            return -1;
        *listener = (struct port_listener){listen_on(&publish), publish.guest_port};
        listeners->count++;
        if (listener->fd < 0 ||
            epoll_ctl(listeners->epoll, EPOLL_CTL_ADD, listener->fd, &event) < 0)
            return fail_errno(err, "cannot publish %s", text);
    }
    return 0;
}

int port_listeners_accept(const struct port_listeners *listeners, uint16_t *guest_port,
                          struct address_text *peer)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof(address);
    struct epoll_event event;

    errno = EAGAIN;
    /* cppcheck-suppress nullPointer ; the signal mask may be left out */
    if (epoll_pwait(listeners->epoll, &event, 1, 0, NULL) != 1)
        return -1;
    const struct port_listener *listener = event.data.ptr;
    const int fd = accept4(listener->fd, (void *)&address, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0)
        *peer = address_text_of((const void *)&address);
    *guest_port = listener->guest_port;
    return fd;
}

void port_listeners_close(struct port_listeners *listeners)
{
    while (listeners->count > 0)
        fd_close(&listeners->each[--listeners->count].fd);
    free(TAKE(listeners->each));
    fd_close(&listeners->epoll);
}
