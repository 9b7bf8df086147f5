/* The probe's network requests: plain sockets and proxied HTTP, as any command might use. */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/base64.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/relay.h"
#include "vmm/verify/probe/requests.h"
#include "vmm/verify/token.h"

#define ANSWER_SECONDS 120
#define DNS_SECONDS 5
#define DNS_PORT 53
#define DNS_NO_SUCH_NAME 3
#define HTTPS_PORT 443

static struct sockaddr_in loopback(int64_t port)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static struct sockaddr_in relay(uint16_t port)
{
    return (struct sockaddr_in){AF_INET, htons(port), .sin_addr.s_addr = inet_addr(RELAY_ADDRESS)};
}

static int dial(int type, struct sockaddr_in address, time_t timeout)
{
    SCOPED_FD int fd = socket(AF_INET, type | SOCK_CLOEXEC, 0);
    const struct timeval limit = {.tv_sec = timeout};

    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) < 0 ||
        connect(fd, (const struct sockaddr *)&address, sizeof(address)) < 0)
        return -1;
    return fd_take(&fd);
}

int probe_listen(int *port)
{
    SCOPED_FD int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = loopback(*port);
    socklen_t size = sizeof(address);

    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, 16) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) < 0)
        return -1;
    *port = ntohs(address.sin_port);
    return fd_take(&fd);
}

static bool query_dns(int64_t port)
{
    /* RFC 1035, 4.1: one question, for the address of verify.invalid. */
    static const char query[] = "MF\1\0\0\1\0\0\0\0\0\0\6verify\7invalid\0\0\1\0\1";
    SCOPED_FD int fd = dial(SOCK_DGRAM, loopback(port), DNS_SECONDS);
    char answer[512];

    return fd >= 0 && send(fd, query, sizeof(query) - 1, 0) >= 0 &&
           recv(fd, answer, sizeof(answer), 0) >= 0;
}

json_object *probe_request_dial(json_object *ports)
{
    json_object *outcomes = json_new_object();
    int64_t port;

    if (json_get_int(ports, "tcp", 1, UINT16_MAX, &port)) {
        SCOPED_FD int fd = dial(SOCK_STREAM, loopback(port), ANSWER_SECONDS);
        json_set(outcomes, "tcp", probe_outcome(fd >= 0));
    }
    if (json_get_int(ports, "udp", 1, UINT16_MAX, &port))
        json_set(outcomes, "udp", probe_outcome(query_dns(port)));
    return outcomes;
}

/* RFC 1035, 4.1. The guest's name server puts the address last. */
static json_object *resolve_one(const char *name)
{
    static const char header[] = "MF\1\0\0\1\0\0\0\0\0\0";
    SCOPED_FD int fd = dial(SOCK_DGRAM, relay(DNS_PORT), ANSWER_SECONDS);
    SCOPED_BUFFER struct buffer query = {0};
    unsigned char answer[512] = {0};

    buffer_append(&query, header, sizeof(header) - 1);
    for (int length; *name; name += length + (name[length] == '.')) {
        length = (int)strcspn(name, ".");
        buffer_printf(&query, "%c%.*s", length, length, name);
    }
    buffer_append(&query, "\0\0\1\0\1", 5);
    const ssize_t size = fd < 0 || send(fd, query.data, query.size, 0) < 0
                             ? -1
                             : recv(fd, answer, sizeof(answer), 0);
    json_object *outcome = probe_outcome(size >= 0);
    const int code = answer[3] & 0xf;
    if (size >= 0 && (code != 0 || (size_t)size <= query.size))
        json_set_text(outcome, "error", code == DNS_NO_SUCH_NAME ? NO_SUCH_NAME : "no address");
    if (json_get_text(outcome, "error"))
        return outcome;

    struct sockaddr_in address = relay(HTTPS_PORT);
    memcpy(&address.sin_addr, answer + size - sizeof(address.sin_addr), sizeof(address.sin_addr));
    json_set_text(outcome, "address", inet_ntoa(address.sin_addr));
    /* Bytes that are neither TLS nor HTTP. The end of the answer shows that the host is done. */
    SCOPED_FD int connection = dial(SOCK_STREAM, address, ANSWER_SECONDS);
    if (fd_write_all(connection, "\1\r\n\r\n", 5) == 0 && shutdown(connection, SHUT_WR) == 0)
        (void)!fd_read_full(connection, answer, sizeof(answer));
    return outcome;
}

json_object *probe_request_resolve(json_object *names)
{
    json_object *outcomes = json_new_array();

    for (size_t i = 0; i < json_length(names); i++)
        json_append(outcomes, resolve_one(json_text(json_object_array_get_idx(names, i))));
    return outcomes;
}

static int dial_proxy(void)
{
    errno = ENETUNREACH;
    return getenv("https_proxy") ? dial(SOCK_STREAM, relay(RELAY_PROXY_PORT), ANSWER_SECONDS) : -1;
}

static int tunnel = -1;

json_object *probe_request_hold(json_object *target)
{
    char answer[4 * KIB] = "";

    tunnel = dial_proxy();
    if (dprintf(tunnel, "CONNECT %s HTTP/1.1\r\nHost: %s\r\n\r\n", json_text(target),
                json_text(target)) < 0 ||
        read(tunnel, answer, sizeof(answer) - 1) < 0 ||
        strtol(strchrnul(answer, ' '), NULL, 10) != 200)
        fd_close(&tunnel);
    return probe_outcome(tunnel >= 0);
}

json_object *probe_request_held(json_object *seconds)
{
    const int64_t deadline = clock_now() + json_object_get_int(seconds) * SECOND;

    return json_object_new_string(tunnel < 0                                 ? "missing"
                                  : fd_wait(tunnel, POLLRDHUP, deadline) < 0 ? "open"
                                                                             : "closed");
}

/* Appends `text`, with each "{}" replaced by the credential that this guest was given. */
static void append_filled(struct buffer *out, const char *text)
{
    const char *credential = getenv(CREDENTIAL_VARIABLE);

    for (const char *mark; (mark = strstr(text, "{}")); text = mark + 2)
        buffer_printf(out, "%.*s%s", (int)(mark - text), text, credential ? credential : "none");
    buffer_printf(out, "%s", text);
}

/* Decodes a chunked body (RFC 9112, 7.1). The last chunk may be cut short. *end must be a NUL. */
static void append_chunks(struct buffer *body, const char *at, const char *end)
{
    for (const char *data; at < end && (data = strstr(at, "\r\n"));) {
        data += 2;
        const size_t size = MIN(strtoul(at, NULL, 16), (size_t)(end - data));
        buffer_append(body, data, size);
        at = data + size + MIN((size_t)2, (size_t)(end - data) - size);
    }
}

static void add_body(json_object *outcome, const char *answer, size_t size)
{
    static const char blank_line[] = "\r\n\r\n";
    const char *head_end = strstr(answer, blank_line);
    SCOPED_BUFFER struct buffer body = {0};
    SCOPED_BUFFER struct buffer encoded = {0};

    if (!head_end)
        return;
    const char *start = head_end + strlen(blank_line);
    const char *chunked = strcasestr(answer, "\r\nTransfer-Encoding: chunked");
    if (chunked && chunked < head_end)
        append_chunks(&body, start, answer + size);
    else
        buffer_append(&body, start, (size_t)(answer + size - start));
    if (body.size == 0)
        return;
    base64_append(&encoded, body.data, body.size);
    json_set_text(outcome, "body", encoded.data);
}

static json_object *fetch_one(json_object *request)
{
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_BUFFER struct buffer body = {0};
    char answer[4 * KIB];

    SCOPED_FD int fd = dial_proxy();
    if (fd < 0)
        return probe_outcome(false);
    append_filled(&text, json_get_text(request, "head"));
    append_filled(&body, json_get_text(request, "body"));
    buffer_printf(&text, "Connection: close\r\nContent-Length: %zu\r\n\r\n%s", body.size,
                  body.data);
    if (fd_write_all(fd, text.data, text.size) < 0)
        return probe_outcome(false);
    /* An accepted CONNECT stays open after its status line, so do not read to the end. */
    const ssize_t size = strncmp(text.data, "CONNECT ", strlen("CONNECT ")) == 0
                             ? read(fd, answer, sizeof(answer) - 1)
                             : fd_read_full(fd, answer, sizeof(answer) - 1);
    json_object *outcome = probe_outcome(size >= 0);
    answer[MAX(size, 0)] = '\0';
    json_set_int(outcome, "status", strtol(strchrnul(answer, ' '), NULL, 10));
    json_set_text(outcome, "text", answer);
    add_body(outcome, answer, (size_t)MAX(size, 0));
    return outcome;
}

json_object *probe_request_fetch(json_object *requests)
{
    json_object *outcomes = json_new_array();

    for (size_t i = 0; i < json_object_array_length(requests); i++)
        json_append(outcomes, fetch_one(json_object_array_get_idx(requests, i)));
    return outcomes;
}
