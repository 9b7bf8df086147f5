/*
 * The host's side of the agent's process protocol (protocol.h), for one process in the guest.
 *
 * Runs, sessions, warm-ups and prefetch profiles all speak it through here. This file builds the
 * frames to send, checks those that come, and counts credit. The caller owns the connection, keeps
 * the deadlines, and decides where output goes. Only agent_process_await() waits.
 */
#pragma once

#include "vmm/protocol/link.h"

/* What to start. The FRAME_START comment in protocol.h has the meanings. */
struct agent_command {
    const char *const *argv; /* these two end with NULL */
    const char *const *env;
    const char *workdir;
    const char *user;                     /* NULL for root */
    const struct terminal_size *terminal; /* NULL for pipes */
    bool make_workdir;
    bool user_optional;
    bool login;
    bool merge_stderr;
    bool has_input; /* otherwise stdin is ended at once */
};

/* Starts as zeros, with an `id` that is not 0. `pid` and the exit status are untrusted. */
struct agent_process {
    uint32_t id;
    uint32_t pid;
    bool started; /* STARTED has arrived on this connection */
    bool stopping;

    size_t input_unread; /* sent, with no credit for it yet */
    bool input_ended;

    /* stdout and stderr */
    struct agent_output {
        size_t owed; /* received, with no credit given for it yet */
        size_t left; /* written before the exit, and still to come */
        bool ended;
    } outputs[2];

    bool exited;
    int exit_code;
    int signal;
    int64_t oom_kills;
};

/* What a frame meant. */
enum agent_event {
    AGENT_NO_EVENT,
    AGENT_STARTED,
    AGENT_NOT_STARTED, /* `err` has the agent's reason, such as ERROR_COMMAND_NOT_FOUND */
    AGENT_STDOUT,      /* the frame's data is output, and is not empty */
    AGENT_STDERR,
    AGENT_EXITED, /* output may still follow */
};

/* Checks a frame from the guest, and updates the process. Returns an enum agent_event. */
MUST_CHECK int agent_process_take(struct agent_process *process, const struct frame *frame,
                                  struct error *err);
/* For a caller with nothing else to do: waits for the next event, within the link's deadline, and
 * gives credit for all output. Frames for other processes are dropped. A process that did not start
 * is a failure. */
MUST_CHECK int agent_process_await(struct link *link, struct agent_process *process,
                                   struct frame *frame, struct error *err);
/* Whether it has exited and both of its outputs have ended, so that no more frames will come. */
bool agent_process_is_over(const struct agent_process *process);

/* The rest queue frames on `link`. */

MUST_CHECK int agent_process_start(struct link *link, struct agent_process *process,
                                   const struct agent_command *command, struct error *err);
/* Moves a process to a new connection, as after a save. The agent then repeats what it has said of
 * the start, the ends of the outputs and the exit. */
void agent_process_attach(struct link *link, struct agent_process *process);

/* The most input that may be sent now, in one frame. */
size_t agent_process_input_room(const struct agent_process *process);
/* A `size` of 0 ends stdin. */
void agent_process_send_input(struct link *link, struct agent_process *process, const void *data,
                              size_t size);

/* Lets the guest send more of an output: 0 for stdout, 1 for stderr. `waiting` is how many received
 * bytes are still buffered for a reader, and those earn no credit yet. Small amounts of credit are
 * held back until they add up. */
void agent_process_give_credit(struct link *link, struct agent_process *process, size_t output,
                               size_t waiting);
/* Says that the reader of an output has gone, so that the process gets SIGPIPE. */
void agent_process_close_output(struct link *link, const struct agent_process *process,
                                size_t output);

/* Signals the process's group. SIGKILL and SIGTERM reach all of its descendants. */
void agent_process_signal(struct link *link, const struct agent_process *process, int signal);
void agent_process_resize(struct link *link, const struct agent_process *process,
                          struct terminal_size size);
/* Kills the process and its descendants. The rest of its output then needs no credit. */
void agent_process_stop(struct link *link, struct agent_process *process);

/* {rows, columns}, or NULL for no terminal. */
json_object *terminal_size_json(const struct terminal_size *size);
