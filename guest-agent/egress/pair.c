#include "guest-agent/egress/pair.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "guest-agent/egress/own_service.h"
#include "vmm/base/fd.h"
#include "vmm/base/forward.h"
#include "vmm/base/memory.h"

#define READ_SIZE (16 * KIB)

struct pair {
    enum {
        READING_REQUEST, /* from a client of the proxy */
        DIALLING_OWN,    /* a server in the guest, which that request names */
        AWAITING_VERDICT,
        COPYING,
    } state;
    struct forward forward;
    int own;
};

/* The socket is new, so it has room. */
static void name_service(const struct pair *pair, uint32_t service,
                         const struct relay_target *target)
{
    struct iovec parts[] = {{&service, sizeof(service)}, {(void *)target, sizeof(*target)}};

    sendmsg(pair->forward.sides[FORWARD_SERVER].fd,
            &(struct msghdr){.msg_iov = parts, .msg_iovlen = target ? 2 : 1}, MSG_NOSIGNAL);
}

struct pair *pair_new(int client, int broker, uint32_t service, const struct relay_target *target)
{
    struct pair *pair = memory_new(1, sizeof(*pair));

    *pair = (struct pair){READING_REQUEST, FORWARD_BETWEEN(client, broker), -1};
    if (service != RELAY_PROXY) {
        pair->state = target ? AWAITING_VERDICT : COPYING;
        name_service(pair, service, target);
    }
    return pair;
}

void pair_plan(const struct pair *pair, struct pollfd waits[2])
{
    for (size_t i = 0; i < 2; i++)
        waits[i] = forward_wait(&pair->forward, i);
    if (pair->state == READING_REQUEST || pair->state == DIALLING_OWN) {
        const int client = pair->forward.sides[FORWARD_CLIENT].fd;
        waits[FORWARD_CLIENT] = (struct pollfd){pair->own < 0 ? client : -1, POLLIN, 0};
        waits[FORWARD_SERVER] = (struct pollfd){pair->own, POLLOUT, 0};
    }
}

void pair_plan_reset(const struct pair *pair)
{
    const struct linger reset = {.l_onoff = 1, .l_linger = 0};

    setsockopt(pair->forward.sides[FORWARD_CLIENT].fd, SOL_SOCKET, SO_LINGER, &reset,
               sizeof(reset));
}

static void use_proxy(struct pair *pair)
{
    fd_close(&pair->own);
    name_service(pair, RELAY_PROXY, NULL);
    pair->state = COPYING;
}

static void read_request(struct pair *pair, const struct steering *steering)
{
    struct forward_side *client = &pair->forward.sides[FORWARD_CLIENT];
    const ssize_t count = read(client->fd, fifo_reserve(&client->unsent, READ_SIZE), READ_SIZE);

    if (count < 0 && errno == EAGAIN)
        return;
    fifo_commit(&client->unsent, (size_t)MAX(count, 0));
    if (count > 0 && !own_service_can_tell(&client->unsent))
        return;
    pair->own = own_service_dial(&client->unsent, steering);
    pair->state = DIALLING_OWN;
    if (pair->own < 0)
        use_proxy(pair);
}

/* If nothing in the guest answers there, the request is the broker's to judge. */
static void finish_dial(struct pair *pair, short events)
{
    struct forward_side *server = &pair->forward.sides[FORWARD_SERVER];

    if (events & (POLLERR | POLLHUP)) {
        use_proxy(pair);
        return;
    }
    close(server->fd);
    server->fd = fd_take(&pair->own);
    own_service_adapt(&pair->forward.sides[FORWARD_CLIENT].unsent, &server->unsent);
    pair->state = COPYING;
}

/* The client's bytes flow meanwhile. If it is denied, or cannot be connected, it is reset. */
static bool await_verdict(struct pair *pair, const short events[2])
{
    char verdict = RELAY_DENIED;

    if (events[FORWARD_SERVER] & ~POLLOUT &&
        (read(pair->forward.sides[FORWARD_SERVER].fd, &verdict, 1) >= 0 || errno != EAGAIN)) {
        pair->state = COPYING;
        if (verdict != RELAY_ALLOWED) {
            pair_plan_reset(pair);
            return false;
        }
    }
    return forward_move(&pair->forward, (short[]){events[FORWARD_CLIENT],
                                                  (short)(events[FORWARD_SERVER] & POLLOUT)});
}

bool pair_advance(struct pair *pair, const struct pollfd waits[2], const struct steering *steering)
{
    const short events[] = {waits[0].revents, waits[1].revents};

    if (!events[0] && !events[1])
        return true;
    if (pair->state == READING_REQUEST) {
        read_request(pair, steering);
    } else if (pair->state == DIALLING_OWN) {
        finish_dial(pair, events[FORWARD_SERVER]);
    } else if (!(pair->state == COPYING ? forward_move(&pair->forward, events)
                                        : await_verdict(pair, events))) {
        forward_close(&pair->forward);
        free(pair);
        return false;
    }
    return true;
}
