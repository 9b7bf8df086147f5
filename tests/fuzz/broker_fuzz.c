/*
 * One connection through the broker, with any bytes from the guest and from the upstream, in HTTP/1
 * or HTTP/2. Messages to the gateway and the supervisor are answered here, so nothing is dialled.
 * Only what the rules allow leaves, after it is on record, and the proxy's password never reaches
 * the guest.
 */
#include <unistd.h>
#include <zlib.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/egress/egress_audit.h"
#include "vmm/egress/proxy/authority.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/proxy/tls.h"

#define CHANNEL 1000
#define DIALS_MAX 4
#define PASSWORD "c2VjcmV0LXZhbHVl"

static json_object *plan;
static struct outside {
    struct input response;
    bool behind_proxy;
    bool on_record;
    bool answered;
    struct gateway_request gateway_request;
    unsigned dials;
    int upstreams[DIALS_MAX];
    uint32_t rules[DIALS_MAX];
} outside;

void fuzz_set_up(void)
{
    static struct buffer certificate;
    struct error err;

    plan = json_tokener_parse(
        "{'max_requests': 9000000000000, 'idle_timeout': 1000000, 'trust': {'': ''}, 'rules': ["
        "{'host': 'open.test'},"
        "{'host': 'api.test', 'methods': [['GET', 'POST']], 'paths': [['/v1/*']]}]}");
    require(tls_prepare(json_get(plan, "trust", json_type_object), &err) == 0);
    require(authority_create(&certificate, &err) == 0);
}

static void take_event(struct broker_event event)
{
    const char *name;
    SCOPED_JSON json_object *details = egress_audit_describe(plan, &event, &name);

    require(details);
    outside.on_record = event.type == BROKER_ALLOWED;
    outside.answered |= event.type == BROKER_ENDED && event.status && !*event.reason &&
                        strcmp(event.method, "CONNECT") != 0;
}

int __wrap_message_send(int socket, const void *data, size_t size);
int __wrap_message_send(int socket, const void *data, size_t size)
{
    if (socket != CHANNEL) {
        take_event(*(const struct broker_event *)data);
        return 0;
    }
    const struct endpoint *endpoint = &outside.gateway_request.endpoint;
    memcpy(&outside.gateway_request, data, size);
    require(outside.on_record && outside.gateway_request.type != GATEWAY_SECRET &&
            outside.gateway_request.rule < 2);
    require(strcmp(endpoint->host, outside.gateway_request.rule ? "api.test" : "open.test") == 0);
    require(endpoint->port == HTTP_PORT || endpoint->port == HTTPS_PORT);
    return 0;
}

ssize_t __wrap_message_receive(int socket, struct gateway_answer *answer, size_t size,
                               struct message_fds *fds);
ssize_t __wrap_message_receive(int socket, struct gateway_answer *answer, size_t size,
                               struct message_fds *fds)
{
    require(socket == CHANNEL);
    if (outside.dials == DIALS_MAX)
        return 0;
    /* Only a plain request goes to the proxy itself, and that is what carries the password. */
    outside.behind_proxy &= outside.gateway_request.type == GATEWAY_DIAL_HTTP;
    answer->status = outside.behind_proxy ? GATEWAY_PROXIED : GATEWAY_DONE;
    memcpy(answer->text, outside.behind_proxy ? PASSWORD : "192.0.2.1\0      ", sizeof(PASSWORD));
    outside.rules[outside.dials] = outside.gateway_request.rule;
    *fds = (struct message_fds){
        {socket_holding(outside.response, &outside.upstreams[outside.dials])}, 1};
    outside.dials++;
    return (ssize_t)size;
}

static void read_all(int fd, struct fifo *bytes)
{
    for (ssize_t count; (count = read(fd, fifo_reserve(bytes, 16 * KIB), 16 * KIB)) > 0;)
        fifo_commit(bytes, (size_t)count);
}

static void check_request(const struct http_message *request)
{
    const char *target = request->line.data;

    require(request->has_head && http_count(request, "Host") == 1);
    require(!strcasecmp(request->method, "GET") || !strcasecmp(request->method, "POST"));
    require(strncmp(http_field(request, "Host"), "api.test", 8) == 0);
    target = *target == '/' ? target : strchrnul(target + strlen("http://"), '/');
    require(strncmp(target, "/v1/", 4) == 0 && !memmem(target, strcspn(target, "?"), "/../", 4));
}

static void check_http2_requests(struct fifo *bytes)
{
    struct stream socket = {.fd = -1, .in = *bytes, .ended = true, .broken = true};
    SCOPED(http2_free) struct http2 *connection = http2_open(&socket, true);

    *bytes = (struct fifo){0};
    http2_pump(connection);
    for (const struct http2_stream *each = connection->streams; each; each = each->next) {
        if (each->received.has_head && !each->fault)
            check_request(&each->received);
    }
    stream_close(&socket);
}

/* All that api.test is sent, but for TLS and a WebSocket, is requests that its rule allows. */
static void check_requests(struct fifo *bytes)
{
    for (bool more = true; more && fifo_size(bytes) > 0 && *fifo_front(bytes) != TLS_HANDSHAKE;) {
        SCOPED_HTTP struct http_message request;
        struct error err;

        http_begin(&request, HTTP_REQUEST);
        /* The broker adds fields of its own, so there may be too many for its reader. */
        if (http_feed(&request, bytes, false, &err) < 0) {
            require(request.field_count > HTTP_FIELDS_MAX);
            return;
        }
        check_request(&request);
        more = request.complete && !http_field(&request, "Upgrade");
    }
}

bool fuzz_one(struct input *input)
{
    SCOPED(fifo_free) struct fifo answers = {0};
    SCOPED_FD int guest = -1;

    outside = (struct outside){.behind_proxy = take8(input) % 2};
    const uint8_t *split = memmem(input->data, input->size, "####", 4);
    struct input requests = take_bytes(input, split ? (size_t)(split - input->data) : SIZE_MAX);
    take_bytes(input, 4);
    outside.response = *input;
    SCOPED_FD int connection = socket_holding(requests, &guest);
    session_serve(plan, connection, CHANNEL);

    for (unsigned i = 0; i < outside.dials; i++) {
        SCOPED(fifo_free) struct fifo sent = {0};

        read_all(outside.upstreams[i], &sent);
        fd_close(&outside.upstreams[i]);
        if (outside.rules[i] == 1 && fifo_size(&sent) > 5 && !memcmp(fifo_front(&sent), "PRI *", 5))
            check_http2_requests(&sent);
        else if (outside.rules[i] == 1)
            check_requests(&sent);
    }
    read_all(guest, &answers);
    require(!outside.behind_proxy ||
            !memmem(fifo_front(&answers), fifo_size(&answers), PASSWORD, strlen(PASSWORD)));
    return outside.answered;
}

static void seed_exchange(const char *requests, const char *response, const void *body, size_t size)
{
    seed_bytes((uint8_t[]){1, 0, 0, 0, 0}, 5);
    seed_bytes(requests, strlen(requests));
    seed_bytes("####", 4);
    seed_bytes(response, strlen(response));
    seed_bytes(body, size);
    seed_end();
}

static void seed_frame(uint8_t type, uint8_t flags, uint8_t id, const char *payload, size_t size)
{
    seed_bytes((uint8_t[]){0, 0, (uint8_t)size, type, flags, 0, 0, 0, id}, 9);
    seed_bytes(payload, size);
}
#define SEED_FRAME(type, flags, id, text)                                                          \
    seed_frame(NGHTTP2_##type, flags, id, text, sizeof(text) - 1)

/* A gRPC call, and a request that is denied. The header blocks are in HPACK. */
static void seed_http2(void)
{
    static const char start[] = "CONNECT api.test:80 HTTP/1.1\r\n\r\n" NGHTTP2_CLIENT_MAGIC;
    const uint8_t head = NGHTTP2_FLAG_END_HEADERS;
    const uint8_t end = NGHTTP2_FLAG_END_STREAM;

    seed_bytes((uint8_t[]){0, 0, 0, 0, 0}, 5);
    seed_bytes(start, strlen(start));
    SEED_FRAME(SETTINGS, 0, 0, "\0\4\0\0\1\0");
    SEED_FRAME(HEADERS, 0, 1, "\203\206\4\5/v1/a\101\10api.test");
    SEED_FRAME(CONTINUATION, head, 1, "\137\20application/grpc\140\1a\140\1b");
    SEED_FRAME(DATA, end, 1, "\0\0\0\0\1a");
    SEED_FRAME(HEADERS, head | end, 3, "\202\206\204\1\10api.test");
    SEED_FRAME(PING, 0, 0, "12345678");
    SEED_FRAME(WINDOW_UPDATE, 0, 1, "\0\0\0\1");
    seed_bytes("####", 4);
    SEED_FRAME(SETTINGS, 0, 0, "");
    SEED_FRAME(HEADERS, head, 1, "\10\003100");
    SEED_FRAME(HEADERS, head, 1, "\210");
    SEED_FRAME(DATA, 0, 1, "\0\0\0\0\1b");
    SEED_FRAME(HEADERS, head | end, 1, "\0\13grpc-status\0010");
    seed_end();
}

void fuzz_seed(void)
{
    static const char get[] = "GET http://api.test/v1/a/../b?c HTTP/1.1\r\nHost: api.test\r\n\r\n";
    uint8_t packed[100];
    uLongf size = sizeof(packed);

    seed_http2();
    /* One byte short of the password, which would have the response cut off. */
    require(compress(packed, &size, (const Bytef *)PASSWORD, strlen(PASSWORD) - 1) == Z_OK);
    seed_exchange(get, "HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\n\r\n", packed, size);
    seed_exchange(
        "POST http://api.test/v1/ HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked"
        "\r\n\r\n1\r\na\r\n0\r\n\r\nHEAD http://open.test HTTP/1.0\r\n\r\n",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nA: " PASSWORD "\r\n"
        "Transfer-Encoding: chunked\r\n\r\n8\r\nc2VjcmV0\r\n8\r\nLXZhbHVl\r\n0\r\n\r\n",
        "", 0);
    seed_exchange(
        "POST http://api.test/v1/ HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked"
        "\r\n\r\n12\r\nPUT / HTTP/1.0\r\n\r\n\r\n0\r\nTransfer-Encoding: x\r\n\r\n",
        "HTTP/1.1 204 OK\r\n\r\n", "", 0);
    seed_exchange("CONNECT api.test:80 HTTP/1.1\r\n\r\nGET /v1/ HTTP/1.1\r\nHost: api.test\r\n"
                  "Upgrade: websocket\r\nConnection: upgrade\r\n\r\nframes",
                  "HTTP/1.1 101 Go on\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n", "x",
                  1);
}
