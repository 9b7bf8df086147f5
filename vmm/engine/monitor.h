/* The supervisor's end of a monitor process. */
#pragma once

#include <stdbool.h>

#include "vmm/base/child.h"
#include "vmm/engine/engine.h"
#include "vmm/monitor/control.h"

struct monitor {
    struct child process;
    int control;
    int scratch;  /* its scratch disk, if it has one, opened only to be measured */
    bool exposed; /* it has reported MONITOR_JAILED, so a guest may have run since */
};
#define MONITOR_NONE ((struct monitor){.process = CHILD_NONE, .control = -1, .scratch = -1})

struct monitor_launch {
    struct monitor_config config;
    int fds[MONITOR_FD_COUNT];        /* by enum monitor_fd; borrowed; -1 where unused */
    const struct layer_files *layers; /* those that MONITOR_FD_ROOT lists; borrowed */
};

/* A launch with no descriptors and no command line yet. */
struct monitor_launch monitor_launch_for(enum monitor_mode mode, const struct vm_size *vm_size);

/* Starts a jailed monitor, and does not wait for it. */
MUST_CHECK int monitor_start(struct monitor *monitor, const struct monitor_launch *launch,
                             struct error *err);
void monitor_destroy(struct monitor *monitor);
#define SCOPED_MONITOR SCOPED(monitor_destroy)

/* Sends a request with a borrowed descriptor. Fails with -1 and errno. A dead monitor is not an
 * error here: the caller finds that out at its next wait. */
MUST_CHECK int monitor_request(struct monitor *monitor, struct monitor_request request, int fd);
/* See vm_connect() and vm_connect_socket(). */
MUST_CHECK int monitor_connect(struct monitor *monitor, uint32_t port, struct error *err);
MUST_CHECK int monitor_connect_socket(struct monitor *monitor, uint32_t port, int socket,
                                      struct error *err);

struct monitor_ending {
    enum monitor_outcome outcome;
    int cause;                       /* an errno, for MONITOR_DISK_FAILED */
    bool tainted;                    /* a guest may have chosen the text */
    char text[MONITOR_TEXT_MAX + 1]; /* printable ASCII and newlines, but not to be trusted */
};

/* Waits for the monitor's report or its death. Returns false at the clock_now() deadline. */
bool monitor_await(struct monitor *monitor, int64_t deadline, struct monitor_ending *ending);
/* See vm_explain_stop(). */
void monitor_explain(const struct monitor_ending *ending, bool booting, struct error *err);
