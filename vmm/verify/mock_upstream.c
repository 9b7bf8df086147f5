#include "vmm/verify/mock_upstream.h"

#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/base64.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/egress/host.h"
#include "vmm/egress/proxy/authority.h"
#include "vmm/verify/gzip.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

#define REQUEST_MAX (64 * KIB) /* bytes kept of each request */
#define HEARD_MAX 4096
#define CONNECTIONS_MAX 256
#define TIMEOUT_SECONDS 60
#define DNS_RESPONSE 0x80
#define DNS_NO_SUCH_NAME 3

struct mock_upstream {
    int listener;
    int datagrams;
    SSL_CTX *tls;
    pthread_mutex_t lock; /* for `heard` */
    json_object *heard;
    atomic_uint connections;
};

struct connection {
    struct mock_upstream *upstream;
    int fd;
    SSL *tls;
    struct endpoint endpoint;
    char text[REQUEST_MAX];
};

static void record(struct mock_upstream *upstream, const char *host, bool tls, const char *text,
                   const char *sent)
{
    HOLD(&upstream->lock);
    if (item_count(upstream->heard) < HEARD_MAX) {
        json_object *entry = new_pair("host", new_text("%s", host));
        json_set_flag(entry, "tls", tls);
        json_set(entry, "text", new_text("%s", text));
        if (sent)
            json_set_text(entry, "sent", sent);
        json_append(upstream->heard, entry);
    }
}

static bool is_complete(const char *text, size_t size)
{
    static const char field[] = "\r\nContent-Length:";
    const char *body = strstr(text, "\r\n\r\n");
    const char *length = strcasestr(text, field);

    return body && (!length || length > body ||
                    size - (size_t)(body + 4 - text) >= strtoull(length + strlen(field), NULL, 10));
}

static void read_request(struct connection *c)
{
    size_t size = 0;
    ssize_t count = 1;

    for (*c->text = '\0'; count > 0 && size < sizeof(c->text) - 1 && !is_complete(c->text, size);) {
        const size_t room = sizeof(c->text) - 1 - size;
        count = c->tls ? SSL_read(c->tls, c->text + size, (int)room)
                       : read(c->fd, c->text + size, room);
        size += (size_t)MAX(count, 0);
        c->text[size] = '\0';
    }
}

static bool send_bytes(struct connection *c, const char *data, size_t size)
{
    return c->tls ? SSL_write(c->tls, data, (int)size) > 0 : fd_write_all(c->fd, data, size) == 0;
}

static bool send_text(struct connection *c, const char *text)
{
    return send_bytes(c, text, strlen(text));
}

static bool asks_for(const struct connection *c, const char *path)
{
    return !strncmp(strchrnul(c->text, ' '), path, strlen(path));
}

static void answer_compressed(struct connection *c, const char *text)
{
    SCOPED_BUFFER struct buffer body = {0};
    SCOPED_BUFFER struct buffer encoded = {0};
    struct error ignored;

    if (gzip_deflate(&body, text, &ignored) < 0)
        return;
    base64_append(&encoded, body.data, body.size);
    SCOPED_JSON json_object *head =
        new_text("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %zu\r\n"
                 "Connection: close\r\n\r\n",
                 body.size);
    record(c->upstream, c->endpoint.host, c->tls != NULL, c->text, encoded.data);
    if (send_text(c, json_text(head)) && send_bytes(c, body.data, body.size) && c->tls)
        SSL_shutdown(c->tls);
}

static void answer_uncompressed(struct connection *c)
{
    const char *body = asks_for(c, " " ECHO_PATH) ? c->text : "{}";
    SCOPED_JSON json_object *text = new_text(
        "HTTP/1.1 %s\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n%s",
        asks_for(c, " " REDIRECT_PATH) ? "307 Elsewhere\r\nLocation: https://" OPEN_HOST "/"
                                       : "200 OK",
        strncmp(c->text, "HEAD ", strlen("HEAD ")) == 0 ? "" : body);

    record(c->upstream, c->endpoint.host, c->tls != NULL, c->text, NULL);
    if (send_text(c, json_text(text)) && c->tls)
        SSL_shutdown(c->tls);
}

static void answer(struct connection *c)
{
    if (asks_for(c, " " GZIP_ECHO_PATH " "))
        answer_compressed(c, c->text);
    else if (asks_for(c, " " GZIP_PATH " "))
        answer_compressed(c, "A stored archive, whose hash a client would check.\n");
    else
        answer_uncompressed(c);
}

/* Sets the endpoint from a request line whose target, after `start`, is a host and port. */
static bool read_target(struct connection *c, const char *start)
{
    const char *found = strstr(c->text, start);
    const char *target = found ? found + strlen(start) : NULL;

    if (target && endpoint_parse(target, strcspn(target, " /"), HTTP_PORT, &c->endpoint))
        return true;
    *c->endpoint.host = '\0';
    return false;
}

static bool enter_tunnel(struct connection *c)
{
    char first;

    record(c->upstream, c->endpoint.host, false, c->text, NULL);
    if (!send_text(c, "HTTP/1.1 200 OK\r\n\r\n") || recv(c->fd, &first, 1, MSG_PEEK) != 1)
        return false;
    if (first == SSL3_RT_HANDSHAKE) {
        c->tls = SSL_new(c->upstream->tls);
        if (!c->tls || !authority_certify(c->tls, c->endpoint.host) || !SSL_set_fd(c->tls, c->fd) ||
            SSL_accept(c->tls) != 1)
            return false;
    }
    read_request(c);
    return true;
}

static void *serve_connection(void *context)
{
    SCOPED_FREE struct connection *c = context;

    read_request(c);
    const bool tunnels = !strncmp(c->text, "CONNECT ", strlen("CONNECT ")) && read_target(c, " ");
    if (!tunnels)
        read_target(c, " http://");
    if (!tunnels || enter_tunnel(c))
        answer(c);
    /* Drain before closing. Unread data would reset the connection before the answer is read. */
    shutdown(c->fd, SHUT_WR);
    while (read(c->fd, c->text, sizeof(c->text)) > 0)
        continue;
    SSL_free(c->tls);
    fd_close(&c->fd);
    c->upstream->connections--;
    return NULL;
}

static void accept_connection(struct mock_upstream *upstream)
{
    const struct timeval timeout = {.tv_sec = TIMEOUT_SECONDS};
    struct sockaddr_in peer;
    socklen_t size = sizeof(peer);
    SCOPED_FD int fd = accept4(upstream->listener, (struct sockaddr *)&peer, &size, SOCK_CLOEXEC);
    struct error ignored;

    if (fd < 0)
        return;
    struct connection *c = memory_new(1, sizeof(*c));
    c->upstream = upstream;
    c->fd = fd;
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    if (upstream->connections++ < CONNECTIONS_MAX &&
        thread_start(serve_connection, c, &ignored) == 0) {
        fd_take(&fd);
        return;
    }
    upstream->connections--;
    free(c);
}

/* Answers a DNS query with NXDOMAIN, by setting flags in its header (RFC 1035, 4.1.1). */
static void answer_query(struct mock_upstream *upstream)
{
    unsigned char message[512] = {0};
    struct sockaddr_in peer;
    socklen_t size = sizeof(peer);
    const ssize_t count =
        recvfrom(upstream->datagrams, message, sizeof(message), 0, (struct sockaddr *)&peer, &size);

    if (count < 0)
        return;
    record(upstream, "", false, "a datagram", NULL);
    if (message[2] & DNS_RESPONSE)
        return;
    message[2] |= DNS_RESPONSE;
    message[3] = DNS_NO_SUCH_NAME;
    sendto(upstream->datagrams, message, (size_t)count, 0, (struct sockaddr *)&peer, size);
}

static void *serve(void *context)
{
    struct mock_upstream *upstream = context;
    struct pollfd waits[] = {{upstream->listener, POLLIN, 0}, {upstream->datagrams, POLLIN, 0}};

    while (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) > 0) {
        if (waits[0].revents)
            accept_connection(upstream);
        if (waits[1].revents)
            answer_query(upstream);
    }
    return NULL;
}

static int bind_loopback(int type)
{
    SCOPED_FD int fd = socket(AF_INET, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};

    return fd < 0 || bind(fd, (const struct sockaddr *)&address, sizeof(address)) < 0
               ? -1
               : fd_take(&fd);
}

struct mock_upstream *mock_upstream_start(struct buffer *certificate, struct error *err)
{
    static struct mock_upstream instance = {.lock = PTHREAD_MUTEX_INITIALIZER};

    if (authority_create(certificate, err) < 0)
        return NULL;
    instance.heard = json_new_array();
    instance.tls = SSL_CTX_new(TLS_server_method());
    if (instance.tls && (instance.listener = bind_loopback(SOCK_STREAM)) >= 0 &&
        (instance.datagrams = bind_loopback(SOCK_DGRAM)) >= 0 &&
        listen(instance.listener, CONNECTIONS_MAX) == 0 && thread_start(serve, &instance, err) == 0)
        return &instance;
    error_set_errno(err, "cannot start a mock upstream on 127.0.0.1");
    return NULL;
}

static uint16_t port_of(int fd)
{
    struct sockaddr_in address = {0};
    socklen_t size = sizeof(address);

    getsockname(fd, (struct sockaddr *)&address, &size);
    return ntohs(address.sin_port);
}

uint16_t mock_upstream_port(const struct mock_upstream *upstream)
{
    return port_of(upstream->listener);
}

uint16_t mock_upstream_udp_port(const struct mock_upstream *upstream)
{
    return port_of(upstream->datagrams);
}

bool mock_upstream_answers_queries(const struct mock_upstream *upstream)
{
    const struct sockaddr_in address = {AF_INET, htons(mock_upstream_udp_port(upstream)),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    SCOPED_FD int fd = bind_loopback(SOCK_DGRAM);
    unsigned char header[12] = {0};

    return fd >= 0 && connect(fd, (const struct sockaddr *)&address, sizeof(address)) == 0 &&
           send(fd, header, sizeof(header), 0) > 0 &&
           fd_wait(fd, POLLIN, clock_now() + TIMEOUT_SECONDS * SECOND) == 0 &&
           recv(fd, header, sizeof(header), 0) > 0 && header[2] & DNS_RESPONSE;
}

json_object *mock_upstream_heard(struct mock_upstream *upstream, size_t first)
{
    json_object *heard = json_new_array();

    HOLD(&upstream->lock);
    for (size_t i = first; i < item_count(upstream->heard); i++)
        json_append(heard, json_copy(item_at(upstream->heard, i)));
    return heard;
}

size_t mock_upstream_count(struct mock_upstream *upstream)
{
    HOLD(&upstream->lock);
    return item_count(upstream->heard);
}
