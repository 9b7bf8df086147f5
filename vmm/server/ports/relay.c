#include "vmm/server/ports/relay.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/forward.h"

#define PIECE_SIZE (64 * KIB)
#define CHECK_INTERVAL (5 * SECOND)
/* The client is sent nothing until its body has been read. Meanwhile this much can wait for it. */
#define EARLY_RESPONSE_MAX (16 * MIB)
/* How long the guest gets to take what a WebSocket's client sent before it left. */
#define LAST_BYTES_TIME (1 * SECOND)
/* How long a guest may take none of a request. A client's close waits behind its unread bytes. */
#define UNREAD_TIMEOUT (600 * SECOND)
#define INTERIM_RESPONSES_MAX 16
#define SWITCHING_PROTOCOLS 101

/* It may end early, with no event. */
static int await(struct port_relay *relay, struct pollfd *waits, size_t count, int64_t deadline,
                 struct error *err)
{
    if (clock_now() >= relay->check_at) {
        if (relay->check(relay, err) < 0)
            return -1;
        relay->check_at = clock_now() + CHECK_INTERVAL;
    }
    if (poll(waits, count, clock_poll_timeout(MIN(deadline, relay->check_at))) < 0 &&
        errno != EINTR)
        return fail_errno(err, "cannot wait for the sandbox");
    return 0;
}

static void begin_response(struct port_relay *relay)
{
    http_free(&relay->response);
    http_begin(&relay->response, HTTP_RESPONSE);
    relay->response.answers_head = !strcmp(exchange_method(relay->x), "HEAD");
}

/* Passes over interim responses, such as 100 and 103. */
static int parse(struct port_relay *relay, struct error *err)
{
    for (;; begin_response(relay)) {
        if (http_feed(&relay->response, &relay->guest.in, relay->guest_ended, err) < 0)
            return -1;
        const unsigned status = relay->response.status;
        if (!relay->response.has_head || status >= 200 ||
            (status == SWITCHING_PROTOCOLS && heads_want_websocket(relay->x)))
            return 0;
        if (status < 100 || status == SWITCHING_PROTOCOLS ||
            ++relay->interim_count > INTERIM_RESPONSES_MAX)
            return fail(err, ERROR_BAD_HTTP, "its status %u is out of place", status);
    }
}

/* Waits for the guest, sends it what it takes, and parses what it has sent. */
static int step(struct port_relay *relay, struct error *err)
{
    struct link *guest = &relay->guest;
    struct pollfd waits[] = {{guest->fd, POLLIN | (fifo_size(&guest->out) ? POLLOUT : 0), 0},
                             {exchange_gone(relay->x), POLLIN, 0}};
    char piece[PIECE_SIZE];

    if (await(relay, waits, ARRAY_LEN(waits), NO_DEADLINE, err) < 0)
        return -1;
    if (waits[1].revents)
        return fail(err, ERROR_CLIENT_GONE, "the client has gone");
    if (waits[0].revents & POLLOUT && link_write(guest, err) < 0) {
        relay->guest_stopped_reading = true;
        fifo_free(&guest->out);
    }
    if (!(waits[0].revents & ~POLLOUT))
        return 0;
    const ssize_t size = recv(guest->fd, piece, sizeof(piece), MSG_DONTWAIT);
    relay->guest_ended = size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR);
    /* The supervisor passes on the guest's close as a half-close. A hang-up is its own. */
    if (relay->guest_ended && (size < 0 || waits[0].revents & POLLHUP))
        return fail(err, ERROR_SESSION_ENDED, "the sandbox has ended, or is paused");
    fifo_append(&guest->in, piece, (size_t)MAX(size, 0));
    exchange_pace(relay->x);
    return parse(relay, err);
}

static bool wants_request(const struct port_relay *relay)
{
    return !relay->response.complete && !relay->guest_stopped_reading;
}

/* The guest is read meanwhile, since a server may answer as it reads. */
static int flush_request(struct port_relay *relay, struct error *err)
{
    const int64_t deadline = clock_now() + UNREAD_TIMEOUT;

    while (fifo_size(&relay->guest.out) > 0 && wants_request(relay)) {
        const size_t before = fifo_size(&relay->response.body);

        if (clock_now() > deadline)
            return fail(err, ERROR_TIMED_OUT, "the sandbox's server does not read the request");
        if (step(relay, err) < 0 ||
            exchange_hold(relay->x, fifo_size(&relay->response.body) - before, err) < 0)
            return -1;
        if (fifo_size(&relay->response.body) > EARLY_RESPONSE_MAX)
            return fail(err, ERROR_BAD_HTTP,
                        "over 16M of it came before the request had been read");
    }
    return 0;
}

static int send_request(struct port_relay *relay, struct error *err)
{
    const bool chunked = exchange_body_size(relay->x) == EXCHANGE_SIZE_UNKNOWN;
    char piece[PIECE_SIZE];

    exchange_pass_body(relay->x);
    if (flush_request(relay, err) < 0)
        return -1;
    for (ssize_t size = 1; size > 0 && wants_request(relay);) {
        if ((size = exchange_read(relay->x, piece, sizeof(piece), err)) < 0)
            return -1;
        if (!chunked)
            fifo_append(&relay->guest.out, piece, (size_t)size);
        else if (size > 0)
            http_put_chunk(&relay->guest.out, piece, (size_t)size);
        else
            http_put_last_chunk(&relay->guest.out, &(struct buffer){0});
        if (flush_request(relay, err) < 0)
            return -1;
    }
    fifo_free(&relay->guest.out);
    return 0;
}

static int stream_body(struct port_relay *relay, struct error *err)
{
    struct http_message *response = &relay->response;
    const unsigned status = response->status;

    exchange_stream(relay->x, status, NULL,
                    status == 204                        ? 0
                    : response->length != HTTP_NO_LENGTH ? response->length
                    : status == 304                      ? 0
                                                         : EXCHANGE_SIZE_UNKNOWN);
    for (;;) {
        const size_t size = fifo_size(&response->body);

        if (size > 0 && exchange_write(relay->x, fifo_front(&response->body), size, err) < 0)
            return -1;
        fifo_free(&response->body);
        if (response->complete)
            return 0;
        if (step(relay, err) < 0)
            return -1;
    }
}

static int copy_both_ways(struct port_relay *relay, struct forward *forward, struct error *err)
{
    struct pollfd end = exchange_upgrade_end(relay->x);

    for (int64_t deadline = NO_DEADLINE; clock_now() < deadline;) {
        struct pollfd waits[] = {forward_wait(forward, 0), forward_wait(forward, 1), end};

        if (await(relay, waits, ARRAY_LEN(waits), deadline, err) < 0)
            return -1;
        if (waits[2].revents) {
            end.fd = -1;
            deadline = clock_now() + LAST_BYTES_TIME;
        }
        /* A client that keeps its end open must not keep its place after the guest has gone. */
        if (!forward_move(forward, (short[]){waits[0].revents, waits[1].revents}) ||
            forward->sides[FORWARD_SERVER].ended)
            return 0;
        exchange_pace(relay->x);
    }
    return 0;
}

static int carry_websocket(struct port_relay *relay, struct error *err)
{
    SCOPED(forward_close) struct forward forward = FORWARD_BETWEEN(-1, fd_take(&relay->guest.fd));
    struct forward_side *client = &forward.sides[FORWARD_CLIENT];

    forward.sides[FORWARD_SERVER].unsent = relay->guest.in;
    relay->guest.in = (struct fifo){0};
    if ((client->fd = exchange_upgrade(relay->x, "websocket", &client->unsent, err)) < 0)
        return -1;
    const int status = copy_both_ways(relay, &forward, err);
    client->fd = -1;
    return status;
}

int port_relay_run(struct port_relay *relay, struct error *err)
{
    begin_response(relay);
    if (parse(relay, err) < 0 || send_request(relay, err) < 0)
        return -1;
    while (!relay->response.has_head) {
        if (step(relay, err) < 0)
            return -1;
    }
    if ((relay->has_credential && heads_check_redirect(relay->target, &relay->response, err) < 0) ||
        heads_pass_response(relay->x, relay->target, &relay->response, err) < 0)
        return -1;
    return relay->response.status == SWITCHING_PROTOCOLS ? carry_websocket(relay, err)
                                                         : stream_body(relay, err);
}

void port_relay_close(struct port_relay *relay)
{
    link_close(&relay->guest);
    http_free(&relay->response);
}
