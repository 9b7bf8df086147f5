#include "vmm/base/forward.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"

#define PIECE_SIZE (64 * KIB)

_Static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT && POLLHUP == EPOLLHUP &&
                   POLLERR == EPOLLERR,
               "epoll's events are poll's");

/* A hang-up is reported whatever is asked for. So a side that must wait to be read is left out once
 * it has hung up. One that has ended stays in, for the news that its peer has stopped reading too.
 */
struct pollfd forward_wait(const struct forward *forward, size_t index)
{
    const struct forward_side *side = &forward->sides[index];
    const bool is_held_up = fifo_size(&side->unsent) > 0;
    const short events = (short)((side->ended || is_held_up ? 0 : POLLIN) |
                                 (fifo_size(&forward->sides[1 - index].unsent) ? POLLOUT : 0));

    if (forward->opening)
        return (struct pollfd){index == FORWARD_SERVER ? side->fd : -1, forward->opening, 0};
    return (struct pollfd){events || !is_held_up || !side->hung_up ? side->fd : -1, events, 0};
}

/* Returns how many bytes are dealt with. If `to` no longer reads, that is all of them. */
static size_t offer(struct forward_side *from, const struct forward_side *to, const char *data,
                    size_t size)
{
    const ssize_t sent = send(to->fd, data, size, MSG_NOSIGNAL | MSG_DONTWAIT);

    if (sent >= 0 || errno == EAGAIN || errno == EINTR)
        return (size_t)MAX(sent, 0);
    from->ended = true;
    return size;
}

static void flush(struct forward_side *from, const struct forward_side *to)
{
    fifo_drop(&from->unsent, offer(from, to, fifo_front(&from->unsent), fifo_size(&from->unsent)));
    if (fifo_size(&from->unsent) == 0)
        fifo_free(&from->unsent);
}

static void copy(struct forward_side *from, const struct forward_side *to)
{
    char piece[PIECE_SIZE];
    const ssize_t size = recv(from->fd, piece, sizeof(piece), MSG_DONTWAIT);

    if (size > 0) {
        const size_t sent = offer(from, to, piece, (size_t)size);

        from->bytes += (uint64_t)size;
        fifo_append(&from->unsent, piece + sent, (size_t)size - sent);
    } else if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
        from->ended = true;
        shutdown(to->fd, SHUT_WR);
    }
}

bool forward_move(struct forward *forward, const short revents[2])
{
    if (revents[FORWARD_CLIENT] & POLLERR && fifo_size(&forward->sides[FORWARD_CLIENT].unsent) > 0)
        return false;
    for (size_t i = 0; i < 2; i++) {
        struct forward_side *side = &forward->sides[i];
        struct forward_side *other = &forward->sides[1 - i];

        side->hung_up |= (revents[i] & (POLLHUP | POLLERR)) != 0;
        if (side->ended && side->hung_up)
            return false;
        if (revents[i] & ~POLLIN && fifo_size(&other->unsent) > 0)
            flush(other, side);
        if (revents[i] & ~POLLOUT && !side->ended && fifo_size(&side->unsent) == 0)
            copy(side, other);
    }
    return !forward->sides[0].ended || !forward->sides[1].ended;
}

void forward_close(struct forward *forward)
{
    for (size_t i = 0; i < 2; i++) {
        fd_close(&forward->sides[i].fd);
        fifo_free(&forward->sides[i].unsent);
    }
}

void forwarder_add(struct forwarder *forwarder, struct forward *forward)
{
    forward->sides[0].forward = forward->sides[1].forward = forward;
    LIST_INSERT_HEAD(&forwarder->all, forward, link);
    forwarder->count++;
}

static int watch_side(const struct forwarder *forwarder, struct forward_side *side,
                      struct pollfd wait)
{
    struct epoll_event event = {.events = (uint32_t)wait.events, .data.ptr = side};
    const bool wanted = wait.fd >= 0;
    const int change = !wanted ? EPOLL_CTL_DEL : side->is_watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;

    if (wanted == side->is_watched && (!wanted || wait.events == side->watched_events))
        return 0;
    if (epoll_ctl(forwarder->epoll, change, side->fd, &event) < 0)
        return -1;
    side->is_watched = wanted;
    side->watched_events = wait.events;
    return 0;
}

int forwarder_watch(struct forwarder *forwarder, struct forward *forward)
{
    if (forwarder->epoll < 0 && (forwarder->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return -1;
    return watch_side(forwarder, &forward->sides[0], forward_wait(forward, 0)) < 0
               ? -1
               : watch_side(forwarder, &forward->sides[1], forward_wait(forward, 1));
}

/* One event at a time, so that none is left over for a forward that has been removed. */
struct forward *forwarder_next(struct forwarder *forwarder, short revents[2])
{
    struct epoll_event event;

    /* cppcheck-suppress nullPointer ; the signal mask may be left out */
    if (epoll_pwait(forwarder->epoll, &event, 1, 0, NULL) != 1)
        return NULL;
    const struct forward_side *side = event.data.ptr;
    revents[0] = revents[1] = 0;
    revents[side - side->forward->sides] = (short)event.events;
    return side->forward;
}

/* Closing alone would leave it watched, for as long as a forked child had a copy. */
void forwarder_close_side(struct forwarder *forwarder, struct forward_side *side)
{
    watch_side(forwarder, side, (struct pollfd){.fd = -1});
    fd_close(&side->fd);
}

void forwarder_remove(struct forwarder *forwarder, struct forward *forward)
{
    forwarder_close_side(forwarder, &forward->sides[0]);
    forwarder_close_side(forwarder, &forward->sides[1]);
    forward_close(forward);
    LIST_REMOVE(forward, link);
    forwarder->count--;
}

void forwarder_abandon(struct forwarder *forwarder)
{
    for (struct forward *each = LIST_FIRST(&forwarder->all); each; each = LIST_NEXT(each, link))
        forward_close(each);
    fd_close(&forwarder->epoll);
}
