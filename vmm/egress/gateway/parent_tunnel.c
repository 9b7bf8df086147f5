/* Asks an upstream proxy for a tunnel: HTTP's CONNECT, SOCKS 4 or 4a, or SOCKS 5 (RFC 1928, 1929).
 * No byte past the proxy's answer is read, since what follows is for the broker. */
#include <arpa/inet.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/egress/address.h"
#include "vmm/egress/gateway/gateway.h"

#define ANSWER_SIZE_MAX 16384

enum {
    SOCKS_CONNECT = 1,
    SOCKS4_GRANTED = 90,
    SOCKS5_NO_LOGIN = 0,
    SOCKS5_PASSWORD = 2,
    SOCKS5_IPV4 = 1,
    SOCKS5_NAME = 3,
    SOCKS5_IPV6 = 4,
};

struct dialogue {
    const struct parent_proxy *proxy;
    const struct endpoint *target;
    int socket;
    int64_t deadline;
    struct buffer request;
};

#define PUT(dialogue, ...)                                                                         \
    buffer_append(&(dialogue)->request, (const uint8_t[]){__VA_ARGS__},                            \
                  sizeof((const uint8_t[]){__VA_ARGS__}))

static void put_counted(struct dialogue *d, const char *text, size_t size)
{
    PUT(d, (uint8_t)size);
    buffer_append(&d->request, size ? text : "", size);
}

/* Sends the request that has been put together, if any, and reads `size` bytes of the answer. */
static int ask(struct dialogue *d, void *answer, size_t size, struct error *err)
{
    if (fd_write_all(d->socket, d->request.data, d->request.size) < 0)
        return fail_errno(err, "cannot ask for a tunnel");
    buffer_free(&d->request);
    for (size_t i = 0; i < size; i++) {
        if (fd_wait(d->socket, POLLIN, d->deadline) < 0 ||
            read(d->socket, (char *)answer + i, 1) != 1)
            return fail(err, ERROR_HOST_ERROR, "it did not answer");
    }
    return 0;
}

static int connect_by_http(struct dialogue *d, struct error *err)
{
    const struct endpoint_text target = endpoint_format(d->target, 0);
    char answer[ANSWER_SIZE_MAX + 1] = "";

    buffer_printf(&d->request, "CONNECT %s HTTP/1.1\r\nHost: %s\r\n", target.text, target.text);
    if (d->proxy->basic.size)
        buffer_printf(&d->request, "Proxy-Authorization: Basic %s\r\n", d->proxy->basic.data);
    buffer_printf(&d->request, "\r\n");
    for (size_t size = 0; size < 4 || strcmp(answer + size - 4, "\r\n\r\n") != 0; size++) {
        if (size == ANSWER_SIZE_MAX)
            return fail(err, ERROR_HOST_ERROR, "its answer is too long");
        if (ask(d, answer + size, 1, err) < 0)
            return -1;
    }
    const long status = strncmp(answer, "HTTP/1.", 7) ? 0 : strtol(answer + 8, NULL, 10);
    return status / 100 == 2 ? 0 : fail(err, ERROR_HOST_ERROR, "it answered %ld", status);
}

static int connect_by_socks4(struct dialogue *d, struct error *err)
{
    const struct buffer *user = &d->proxy->user;
    uint8_t address[] = {0, 0, 0, 1}; /* this one says that a name follows the user's */
    const bool is_name = inet_pton(AF_INET, d->target->host, address) != 1;
    uint8_t answer[8];

    PUT(d, 4, SOCKS_CONNECT, (uint8_t)(d->target->port >> 8), (uint8_t)d->target->port);
    buffer_append(&d->request, address, sizeof(address));
    buffer_printf(&d->request, "%s%c", user->size ? user->data : "", 0);
    if (is_name)
        buffer_printf(&d->request, "%s%c", d->target->host, 0);
    if (ask(d, answer, sizeof(answer), err) < 0)
        return -1;
    return answer[1] == SOCKS4_GRANTED
               ? 0
               : fail(err, ERROR_HOST_ERROR, "it refused, with SOCKS code %u", answer[1]);
}

static int log_in_to_socks5(struct dialogue *d, struct error *err)
{
    const struct parent_proxy *proxy = d->proxy;
    uint8_t answer[2];

    if (proxy->user.size)
        PUT(d, 5, 2, SOCKS5_NO_LOGIN, SOCKS5_PASSWORD);
    else
        PUT(d, 5, 1, SOCKS5_NO_LOGIN);
    if (ask(d, answer, sizeof(answer), err) < 0)
        return -1;
    if (answer[0] != 5)
        return fail(err, ERROR_HOST_ERROR, "it does not speak SOCKS 5");
    if (answer[1] == SOCKS5_NO_LOGIN)
        return 0;
    if (answer[1] != SOCKS5_PASSWORD || !proxy->user.size)
        return fail(err, ERROR_HOST_ERROR, "it wants credentials that its URL does not have");
    PUT(d, 1);
    put_counted(d, proxy->user.data, proxy->user.size);
    put_counted(d, proxy->password.data, proxy->password.size);
    if (ask(d, answer, sizeof(answer), err) < 0)
        return -1;
    return answer[1] == 0 ? 0 : fail(err, ERROR_HOST_ERROR, "it refused the user or password");
}

static int connect_by_socks5(struct dialogue *d, struct error *err)
{
    const char *host = d->target->host;
    struct in6_addr address;
    uint8_t answer[UINT8_MAX + 2];

    if (log_in_to_socks5(d, err) < 0)
        return -1;
    PUT(d, 5, SOCKS_CONNECT, 0);
    if (address_parse(host, &address)) {
        const size_t size = strchr(host, ':') ? 16 : 4;
        PUT(d, size == 16 ? SOCKS5_IPV6 : SOCKS5_IPV4);
        buffer_append(&d->request, address.s6_addr + 16 - size, size);
    } else {
        PUT(d, SOCKS5_NAME);
        put_counted(d, host, strlen(host));
    }
    PUT(d, (uint8_t)(d->target->port >> 8), (uint8_t)d->target->port);

    if (ask(d, answer, 2, err) < 0)
        return -1;
    if (answer[1] != 0)
        return fail(err, ERROR_HOST_ERROR, "it refused, with SOCKS code %u", answer[1]);
    /* Skip the rest: a reserved byte, then the type, address and port that the proxy dialled from.
     * The address's first byte is its length, if it is a name. */
    if (ask(d, answer, 3, err) < 0)
        return -1;
    const size_t rest = answer[1] == SOCKS5_NAME ? answer[2] : answer[1] == SOCKS5_IPV6 ? 15 : 3;
    return ask(d, answer, rest + sizeof(uint16_t), err);
}

int parent_tunnel(const struct parent_proxy *proxy, int socket, const struct endpoint *endpoint,
                  struct error *err)
{
    struct endpoint target = *endpoint;

    if (!proxy->resolves && dial_resolve_public(&target, err) < 0)
        return -1;
    struct dialogue d = {proxy, &target, socket, clock_now() + PROXY_TIME_LIMIT, {0}};
    const int status = proxy->protocol == PROXY_SOCKS5   ? connect_by_socks5(&d, err)
                       : proxy->protocol == PROXY_SOCKS4 ? connect_by_socks4(&d, err)
                                                         : connect_by_http(&d, err);

    buffer_free(&d.request);
    return status;
}
