/* Resolves a host, checks its addresses, and connects to one of them. */
#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/egress/address.h"
#include "vmm/egress/gateway/gateway.h"

#define DIAL_TIME_LIMIT (30 * SECOND)
/* After this long without an answer, try the next address, if there is one. */
#define ATTEMPT_TIME_LIMIT (3 * SECOND)

static int connect_to(const struct addrinfo *candidate, int64_t deadline)
{
    SCOPED_FD int fd = socket(candidate->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    socklen_t size = sizeof(int);
    const int on = 1;
    int failure = 0;

    if (fd < 0 ||
        (connect(fd, candidate->ai_addr, candidate->ai_addrlen) < 0 && errno != EINPROGRESS) ||
        fd_wait(fd, POLLOUT, deadline) < 0 ||
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &size) < 0)
        return -1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    errno = failure;
    return failure ? -1 : fd_take(&fd);
}

static int resolve(const struct endpoint *endpoint, struct addrinfo **candidates, struct error *err)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    char port[8];

    snprintf(port, sizeof(port), "%u", endpoint->port);
    const int status = getaddrinfo(endpoint->host, port, &hints, candidates);
    if (status != 0)
        return fail(err, ERROR_HOST_ERROR, "cannot resolve the name: %s", gai_strerror(status));
    return 0;
}

static int dial(const struct endpoint *endpoint, bool public_only, const struct ifaddrs *interfaces,
                char address[ADDRESS_TEXT_SIZE], struct error *err)
{
    struct addrinfo *candidates;
    int fd = -1;

    if (resolve(endpoint, &candidates, err) < 0)
        return -1;
    const int64_t deadline = clock_now() + DIAL_TIME_LIMIT;
    error_set(err, ERROR_DENIED, REASON_PRIVATE);
    for (const struct addrinfo *candidate = candidates; candidate && fd < 0;
         candidate = candidate->ai_next) {
        const int64_t attempt_deadline =
            candidate->ai_next ? clock_now() + ATTEMPT_TIME_LIMIT : deadline;
        if (public_only && !address_is_elsewhere(candidate->ai_addr, interfaces))
            continue;
        getnameinfo(candidate->ai_addr, candidate->ai_addrlen, address, ADDRESS_TEXT_SIZE, NULL, 0,
                    NI_NUMERICHOST);
        fd = connect_to(candidate, MIN(attempt_deadline, deadline));
        if (fd < 0)
            error_set_errno(err, "cannot connect");
    }
    freeaddrinfo(candidates);
    return fd;
}

int dial_public(const struct endpoint *endpoint, char address[ADDRESS_TEXT_SIZE], struct error *err)
{
    struct ifaddrs *interfaces;

    if (getifaddrs(&interfaces) < 0)
        return fail_errno(err, "cannot list the host's own addresses");
    const int fd = dial(endpoint, true, interfaces, address, err);
    freeifaddrs(interfaces);
    return fd;
}

int dial_resolve_public(struct endpoint *endpoint, struct error *err)
{
    const struct addrinfo *chosen = NULL;
    struct addrinfo *candidates;
    struct ifaddrs *interfaces;

    if (getifaddrs(&interfaces) < 0)
        return fail_errno(err, "cannot list the host's own addresses");
    int status = resolve(endpoint, &candidates, err);
    if (status == 0) {
        for (const struct addrinfo *each = candidates; each; each = each->ai_next) {
            if ((!chosen || (chosen->ai_family != AF_INET && each->ai_family == AF_INET)) &&
                address_is_elsewhere(each->ai_addr, interfaces))
                chosen = each;
        }
        if (!chosen || getnameinfo(chosen->ai_addr, chosen->ai_addrlen, endpoint->host,
                                   sizeof(endpoint->host), NULL, 0, NI_NUMERICHOST) != 0)
            status = fail(err, ERROR_DENIED, REASON_PRIVATE);
        freeaddrinfo(candidates);
    }
    freeifaddrs(interfaces);
    return status;
}

int dial_trusted(const struct endpoint *endpoint, char address[ADDRESS_TEXT_SIZE],
                 struct error *err)
{
    return dial(endpoint, false, NULL, address, err);
}
