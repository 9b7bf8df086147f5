/* The agent's event loop. It never blocks on a command, and forks children for slow work. */
#pragma once

#include "guest-agent/ports/ports.h"
#include "guest-agent/process/job.h"

#define AGENT_CONNECTIONS_MAX 128
#define AGENT_JOBS_MAX 256

struct connection {
    struct link link;
    bool is_control; /* it has carried a frame, so it can no longer become a transfer */
    bool broken;
};

struct agent {
    /* main.c sets these in a guest. Elsewhere, as in tests, they stay -1 and NULL. */
    int listener;
    int changes; /* the root file system's upper folder */
    int terminals;
    struct groups groups;
    int (*greet)(const struct hello *hello, struct error *err);
    int (*begin_build)(struct error *err); /* see HELLO_BUILDS */
    void (*warm)(void);                    /* NULL if the page cache has been filled */

    bool greeted;
    pid_t relay; /* the child that serves egress, or 0 */
    int child_signals;
    bool has_zombies; /* the last round of reaping was cut short */
    struct connection *connections[AGENT_CONNECTIONS_MAX];
    size_t connection_count;
    struct job *jobs[AGENT_JOBS_MAX];
    size_t job_count;
    struct forwarder ports;
};

/* Takes over SIGCHLD and SIGPIPE: from here on, the agent reaps all children of this process. */
MUST_CHECK int agent_init(struct agent *agent, struct error *err);
/* Takes a connected socket, or closes it if there is no room. */
void agent_adopt(struct agent *agent, int socket);
/* Waits for something to happen, and deals with it. */
MUST_CHECK int agent_step(struct agent *agent, struct error *err);
