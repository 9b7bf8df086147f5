/* What the broker and the gateway both do: greet the supervisor, then serve each lane on a thread.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/message.h"
#include "vmm/egress/messages.h"

/* Keeps this process's memory out of core dumps and debuggers, and ignores SIGPIPE. */
MUST_CHECK int worker_prepare(struct error *err);

void worker_greet(bool failed, const char *text);

struct worker_connection {
    struct message_fds fds;
    struct connection_message notice;
};

/* Returns when the supervisor has no more to say. Each lane's `fd_count` descriptors are closed
 * when `serve` returns. */
void worker_serve(void (*serve)(struct worker_connection *connection), size_t fd_count);
/* Shuts down the descriptors of the lanes that are still served, and waits for their threads. */
void worker_finish(void);
