/* Shared by the broker and the gateway: greet the supervisor, then serve each connection on its own
 * thread. */
#pragma once

#include <stdbool.h>

#include "vmm/base/message.h"
#include "vmm/egress/messages.h"

/* Keeps this process's memory out of core dumps and debuggers, and ignores SIGPIPE. */
MUST_CHECK int worker_prepare(struct error *err);

void worker_greet(bool failed, const char *text);

struct worker_connection {
    struct message_fds fds;
    struct connection_message message;
};

/* Serves connections until the supervisor closes its side of the socket. Each connection comes with
 * `fd_count` descriptors, which are closed when `serve` returns. Applies changes of
 * the grant too. */
void worker_serve(void (*serve)(struct worker_connection *connection), size_t fd_count);
/* Says where the calling thread's connection now leads, so that it is shut down when the grant no
 * longer allows that. Returns false if it already does not. */
MUST_CHECK bool worker_use_endpoint(const struct endpoint *endpoint);
/* Shuts down the sockets of the connections still being served, and waits for their threads. */
void worker_finish(void);
