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

enum worker_role {
    WORKER_GATEWAY, /* gets one descriptor for each connection, and reads its grant itself */
    WORKER_BROKER,  /* gets two, and is sent its grant */
};

/* Serves connections, and changes of the grant, until the supervisor closes its side of the socket.
 * A connection's descriptors are closed when `serve` returns. */
void worker_serve(void (*serve)(struct worker_connection *connection), enum worker_role role);
/* For the gateway, before each request: applies GRANT_FILE if that has been replaced. So a grant is
 * in force there even if the supervisor never says that it has changed. */
void worker_follow_grant(void);
/* Says where the calling thread's connection now leads, so that it is shut down when the grant no
 * longer allows that. Returns false if it already does not. */
MUST_CHECK bool worker_use_endpoint(const struct endpoint *endpoint);
/* Shuts down the sockets of the connections still being served, and waits for their threads. */
void worker_finish(void);
