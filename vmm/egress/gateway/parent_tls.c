/* TLS to an https:// upstream proxy. The broker gets one end of a socket pair, and a thread copies
 * between the other end and the proxy, so the broker treats it like any other connection. */
#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/egress/address.h"
#include "vmm/egress/gateway/gateway.h"

/* Bytes on their way in one direction. It is refilled only when empty. */
struct flow {
    char data[SSL3_RT_MAX_PLAIN_LENGTH];
    size_t start;
    size_t end;
    bool ended;
};

struct relay {
    SSL *tls;
    int proxy;
    int broker;
    short proxy_events; /* what the latest round is waiting for on each socket */
    short broker_events;
    struct flow out; /* to the proxy */
    struct flow in;
};

enum step {
    STEP_FAILED = -1,
    STEP_BLOCKED,
    STEP_MOVED,
};

static SSL_CTX *context;

int parent_tls_prepare(const char *ca_file, struct error *err)
{
    context = SSL_CTX_new(TLS_client_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) ||
        !SSL_CTX_set_default_verify_paths(context) ||
        (ca_file && !SSL_CTX_load_verify_file(context, ca_file)))
        return fail(err, ERROR_BAD_CERTIFICATE, "cannot load the roots for the upstream proxy");
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    /* Many proxies just close. What runs inside the tunnel marks its own end. */
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
    return 0;
}

static void relay_free(struct relay **freed)
{
    SCOPED_FREE struct relay *relay = TAKE(*freed);

    if (!relay)
        return;
    SSL_free(relay->tls);
    fd_close(&relay->proxy);
    fd_close(&relay->broker);
}

/* After a TLS call has returned `result` without finishing. */
static enum step await_proxy(struct relay *relay, int result)
{
    const int reason = SSL_get_error(relay->tls, result);

    ERR_clear_error();
    if (reason != SSL_ERROR_WANT_READ && reason != SSL_ERROR_WANT_WRITE)
        return STEP_FAILED;
    relay->proxy_events |= reason == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
    return STEP_BLOCKED;
}

static enum step await_broker(struct relay *relay, short event)
{
    relay->broker_events = (short)(relay->broker_events | event);
    return errno == EAGAIN ? STEP_BLOCKED : STEP_FAILED;
}

static enum step move_out(struct relay *relay)
{
    struct flow *flow = &relay->out;

    if (flow->ended)
        return STEP_BLOCKED;
    if (flow->end == 0) {
        const ssize_t count = read(relay->broker, flow->data, sizeof(flow->data));
        if (count < 0)
            return await_broker(relay, POLLIN);
        flow->end = (size_t)count;
    }
    const int result =
        flow->end ? SSL_write(relay->tls, flow->data, (int)flow->end) : SSL_shutdown(relay->tls);
    if (result < (flow->end ? 1 : 0))
        return await_proxy(relay, result);
    flow->ended = flow->end == 0;
    flow->end = 0;
    return STEP_MOVED;
}

static enum step move_in(struct relay *relay)
{
    struct flow *flow = &relay->in;

    if (flow->ended)
        return STEP_BLOCKED;
    if (flow->start == flow->end) {
        const int result = SSL_read(relay->tls, flow->data, sizeof(flow->data));
        if (result <= 0 && SSL_get_error(relay->tls, result) != SSL_ERROR_ZERO_RETURN)
            return await_proxy(relay, result);
        flow->start = 0;
        flow->end = (size_t)MAX(result, 0);
        flow->ended = result <= 0;
        if (flow->ended)
            return shutdown(relay->broker, SHUT_WR) < 0 ? STEP_FAILED : STEP_MOVED;
    }
    const ssize_t count = write(relay->broker, flow->data + flow->start, flow->end - flow->start);
    if (count < 0)
        return await_broker(relay, POLLOUT);
    flow->start += (size_t)count;
    return STEP_MOVED;
}

/* The broker has the idle timer. Once it closes its end, what it sent has a last while to leave. */
static void *relay_run(void *argument)
{
    SCOPED(relay_free) struct relay *relay = argument;
    bool broker_closed = false;

    while (!relay->out.ended || !(relay->in.ended || broker_closed)) {
        relay->proxy_events = relay->broker_events = 0;
        const enum step out = move_out(relay);
        const enum step in = out == STEP_FAILED || broker_closed ? STEP_BLOCKED : move_in(relay);
        /* If the proxy has stopped reading, its answer may still be there to pass on. */
        if (out == STEP_FAILED) {
            relay->out.ended = true;
            shutdown(relay->broker, SHUT_RD);
            continue;
        }
        /* Closing both directions at once tells the broker that the answer was cut off. */
        if (in == STEP_FAILED)
            break;
        if (out == STEP_MOVED || in == STEP_MOVED)
            continue;
        struct pollfd waits[] = {{relay->proxy_events ? relay->proxy : -1, relay->proxy_events, 0},
                                 {broker_closed ? -1 : relay->broker, relay->broker_events, 0}};
        const int timeout = broker_closed ? (int)(PROXY_TIME_LIMIT / MILLISECOND) : -1;
        if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), timeout)) <= 0)
            break;
        broker_closed |= (waits[1].revents & POLLHUP) != 0;
    }
    return NULL;
}

static int shake_hands(struct relay *relay, const char *host, struct error *err)
{
    const int64_t deadline = clock_now() + PROXY_TIME_LIMIT;
    struct in6_addr address;
    int result;

    /* SSL_set1_host() takes addresses too, but the server name extension does not. */
    if (!relay->tls || !SSL_set_fd(relay->tls, relay->proxy) || !SSL_set1_host(relay->tls, host) ||
        (!address_parse(host, &address) && !SSL_set_tlsext_host_name(relay->tls, (char *)host)))
        return fail(err, ERROR_HOST_ERROR, "cannot start TLS");
    while ((result = SSL_connect(relay->tls)) != 1) {
        const long verdict = SSL_get_verify_result(relay->tls);
        relay->proxy_events = 0;
        if (await_proxy(relay, result) == STEP_FAILED ||
            fd_wait(relay->proxy, relay->proxy_events, deadline) < 0)
            return fail(err, ERROR_HOST_ERROR, "TLS failed: %s",
                        verdict == X509_V_OK ? "the handshake did not finish"
                                             : X509_verify_cert_error_string(verdict));
    }
    return 0;
}

int parent_tls_start(const char *host, int *socket, struct error *err)
{
    SCOPED(relay_free) struct relay *relay = memory_new(1, sizeof(*relay));
    int ends[2];

    *relay = (struct relay){.tls = SSL_new(context), .proxy = fd_take(socket), .broker = -1};
    if (shake_hands(relay, host, err) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot make a socket pair");
    *socket = ends[0];
    relay->broker = ends[1];
    if (thread_start(relay_run, relay, err) < 0)
        return -1;
    relay = NULL;
    return 0;
}
