/* A process that the host started, with its streams. It outlives the connection that started it. */
#pragma once

#include <poll.h>

#include "guest-agent/process/groups.h"
#include "vmm/protocol/link.h"

struct job_output {
    int fd;
    bool ended; /* and the host has been told */
    size_t credit;
    int64_t paused_until; /* no read until then, so that small writes share a frame */
};

struct job {
    uint32_t id;
    struct link *link; /* NULL while no connection is attached: output then waits in its pipe */
    struct group group;
    pid_t pid;
    int terminal; /* the master side, or -1 */

    int report; /* launch()'s error pipe; open until the exec */
    bool announced;
    bool reaped;
    int wait_status;
    bool exit_sent;
    bool stopping;
    bool failed;

    int input;
    struct fifo backlog; /* input that the process has not yet taken */
    size_t consumed;     /* input for which the host is owed credit */
    bool input_ended;
    bool mid_line;            /* the last line of input has no newline */
    int64_t end_of_file_at;   /* when a terminal may next need its end-of-file key */
    int64_t end_of_file_wait; /* the time between the last two of those */
    struct job_output outputs[2];
};

/* How many descriptors a job waits on. */
#define JOB_WAITS 4

/* `terminals` is the devpts folder. */
MUST_CHECK struct job *job_start(const struct frame *request, struct groups *groups, int terminals,
                                 struct error *err);
/* Frees a job. Its processes run on. */
void job_free(struct job *job);

/* `unread` is how much of each output the host still holds. */
void job_attach(struct job *job, struct link *link, const uint32_t unread[2]);

/* Fills in what to wait for, and returns the time at which to stop waiting. */
int64_t job_plan(const struct job *job, int64_t now, struct pollfd waits[JOB_WAITS]);

/* If these fail, the fault is in the job's connection, not its process. */
MUST_CHECK int job_handle(struct job *job, const struct frame *frame, struct error *err);
void job_advance(struct job *job, int64_t now, const struct pollfd waits[JOB_WAITS]);

/* Whether the exit and the end of both outputs, or a failure to start, have been reported. */
bool job_is_over(const struct job *job);
