/*
 * Copies bytes both ways between two non-blocking stream sockets.
 *
 * The end of one side's input becomes a half-close of the other. A side is read only while the
 * other has taken all that came before, so a slow reader slows its writer. Memory is held only for
 * the one piece that a side could not take.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "vmm/base/fifo.h"

enum {
    FORWARD_CLIENT,
    FORWARD_SERVER,
};

struct forward_side {
    int fd;
    bool ended;         /* nothing more is read from it */
    bool hung_up;       /* its peer has closed, but may have left bytes to be read */
    struct fifo unsent; /* read from it, and not yet taken by the other side */
    uint64_t bytes;     /* read from it; the owner may reset this */

    struct forward *forward; /* these are the forwarder's */
    bool is_watched;
    short watched_events;
};

struct forward {
    struct forward_side sides[2];
    /* While this is not 0, nothing is copied, and the server's side waits for these poll events. */
    short opening;
    LIST_ENTRY(forward) link;
};
#define FORWARD_BETWEEN(client, server)                                                            \
    ((struct forward){.sides = {{.fd = (client)}, {.fd = (server)}}})

/* What to poll one side for. Its descriptor is -1 if there is nothing. */
struct pollfd forward_wait(const struct forward *forward, size_t side);
/* Acts on the two sides' poll results. Returns false once both directions have ended, or the
 * client's connection has broken. */
bool forward_move(struct forward *forward, const short revents[2]);
/* Closes both sockets. */
void forward_close(struct forward *forward);

/* Any number of forwards behind one descriptor, so that idle ones cost no time. */
struct forwarder {
    int epoll; /* readable when forwarder_next() has one; -1 until the first is watched */
    LIST_HEAD(forward_list, forward) all;
    size_t count;
};
#define FORWARDER_NONE ((struct forwarder){.epoll = -1})

/* `forward` is borrowed until it is removed. */
void forwarder_add(struct forwarder *forwarder, struct forward *forward);
/* Call after each change to a forward. Fails with -1 and errno. */
MUST_CHECK int forwarder_watch(struct forwarder *forwarder, struct forward *forward);
/* Returns a forward that is ready, with its poll results, or NULL. It does not wait. */
struct forward *forwarder_next(struct forwarder *forwarder, short revents[2]);
/* Stops watching one side, and closes its socket. */
void forwarder_close_side(struct forwarder *forwarder, struct forward_side *side);
/* Closes the forward too. */
void forwarder_remove(struct forwarder *forwarder, struct forward *forward);
/* For a forked child: closes its copies of all the descriptors, and leaves the parent's alone. */
void forwarder_abandon(struct forwarder *forwarder);
