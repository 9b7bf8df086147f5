/* What the broker and the gateway both do: greet the supervisor, then serve each lane on a thread.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/message.h"
#include "vmm/egress/messages.h"

/* Keeps this process's memory out of core dumps and debuggers, and ignores SIGPIPE. */
MUST_CHECK int worker_prepare(struct error *err);

void worker_greet(bool failed, const char *text);

struct worker_lane {
    struct message_fds fds;
    struct lane_notice notice;
};

/* Returns when the supervisor has no more to say. Each lane's `fd_count` descriptors are closed
 * when `serve` returns. */
void worker_serve(void (*serve)(struct worker_lane *lane), size_t fd_count);
/* Shuts down the descriptors of the lanes that are still served, and waits for their threads. */
void worker_finish(void);
