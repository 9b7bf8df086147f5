#include "guest-agent/egress/own_service.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/relay.h"

#define HEAD_MAX (32 * KIB)
#define HOSTS_FILE_MAX MIB
#define SCHEME " http://"
#define ESTABLISHED "HTTP/1.1 200 Connection established\r\n\r\n"

static const char *find(const struct fifo *request, const char *text)
{
    return memmem(fifo_front(request), fifo_size(request), text, strlen(text));
}

static bool is_connect(const struct fifo *request)
{
    return find(request, "CONNECT ") == fifo_front(request);
}

bool own_service_can_tell(const struct fifo *request)
{
    return find(request, "\r\n\r\n") || find(request, "\n\n") || fifo_size(request) >= HEAD_MAX ||
           (find(request, "\n") && !is_connect(request));
}

/* Returns the request line's HOST[:PORT], for the caller to free, or NULL. */
static char *read_authority(const struct fifo *request)
{
    const char *end = find(request, is_connect(request) ? "\r\n\r\n" : "\r\n");
    SCOPED_FREE char *head =
        text_copy_n(fifo_front(request), end ? (size_t)(end - fifo_front(request)) : 0);
    const char *start = strchr(head, ' ');

    if (!start || (!is_connect(request) && strncmp(start, SCHEME, strlen(SCHEME)) != 0))
        return NULL;
    start += is_connect(request) ? 1 : strlen(SCHEME);
    return text_copy_n(start, strcspn(start, "/? \r\n"));
}

static bool parse_address(const char *text, struct in6_addr *address)
{
    struct in_addr four;

    if (!inet_aton(text, &four))
        return inet_pton(AF_INET6, text, address) == 1;
    *address = (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), four.s_addr}};
    return true;
}

static bool find_address(const char *host, struct in6_addr *address)
{
    SCOPED_BUFFER struct buffer hosts = {0};
    struct error ignored;

    if (!strcasecmp(strrchr(host, '.') ?: "", ".localhost"))
        host = "127.0.0.1";
    if (parse_address(host, address))
        return true;
    if (buffer_read_file(&hosts, "/etc/hosts", HOSTS_FILE_MAX, &ignored) < 0)
        return false;
    for (char *rest = hosts.data, *line; (line = strsep(&rest, "\n"));) {
        *strchrnul(line, '#') = '\0';
        const char *first = strtok_r(line, " \t\r", &line);
        for (const char *name; (name = strtok_r(NULL, " \t\r", &line));) {
            if (!strcasecmp(name, host))
                return parse_address(first, address);
        }
    }
    return false;
}

/* The guest has a route only to its own addresses, its containers', and those that are steered. */
int own_service_dial(const struct fifo *request, const struct steering *steering)
{
    SCOPED_FREE char *authority = read_authority(request);
    struct sockaddr_in6 address = {.sin6_family = AF_INET6};

    if (!authority)
        return -1;
    char *host = authority + (*authority == '[');
    char *end = strchrnul(host, *authority == '[' ? ']' : ':');
    const char *colon = strchr(end, ':');
    const unsigned long port = colon ? strtoul(colon + 1, NULL, 10) : 80;
    *end = '\0';
    address.sin6_port = htons((uint16_t)port);
    if (port > UINT16_MAX || port == RELAY_PROXY_PORT || !find_address(host, &address.sin6_addr) ||
        steering_has(steering, &address.sin6_addr))
        return -1;
    SCOPED_FD int fd = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (connect(fd, &address, sizeof(address)) < 0 && errno != EINPROGRESS))
        return -1;
    return fd_take(&fd);
}

/* The server is asked to close, since the client's next request may be for another host. */
void own_service_adapt(struct fifo *request, struct fifo *reply)
{
    SCOPED_FREE char *authority = read_authority(request);
    const char *start = fifo_front(request);
    struct fifo adapted = {0};

    if (is_connect(request)) {
        fifo_drop(request, (size_t)(find(request, "\r\n\r\n") + 4 - start));
        fifo_append(reply, ESTABLISHED, strlen(ESTABLISHED));
        return;
    }
    const char *scheme = find(request, SCHEME);
    const char *path = scheme + strlen(SCHEME) + strlen(authority);
    const char *fields = find(request, "\r\n");
    fifo_append(&adapted, start, (size_t)(scheme - start));
    fifo_append(&adapted, " /", *path == '/' ? 1 : 2);
    fifo_append(&adapted, path, (size_t)(fields - path));
    fifo_append(&adapted, "\r\nConnection: close", strlen("\r\nConnection: close"));
    fifo_append(&adapted, fields, fifo_size(request) - (size_t)(fields - start));
    fifo_free(request);
    *request = adapted;
}
