/* A session's processes and their listeners, under its lock. Private to this folder. */
#pragma once

#include "vmm/supervisor/session_process.h"
#include "vmm/supervisor/session_state.h"

/* No more requests are queued while this much is still waiting to be sent to the guest. */
#define SESSION_BACKLOG_MAX (2 * MIB)

struct session_process {
    struct agent_process agent; /* its id is the process's number */
    bool terminal;
    bool timed_out;
    char *tag;
    char *note;

    bool private_input;
    struct stream_digest digests[3];

    int64_t kill_at;
    int64_t finish_at;
    /* Its exit is recorded. Children that it left running may still hold its streams. */
    bool finished;

    struct session_listener *listeners;
    struct session_process *next;
};

struct session_listener {
    struct session *session;
    struct session_process *process; /* NULL once there is no more to come */
    int wake;                        /* an eventfd */
    struct fifo outputs[2];          /* credit keeps each within STREAM_WINDOW */
    size_t turn;                     /* the stream to take from first */
    struct session_report report;
    struct error failure; /* has a code if the process did not start, or the session ended */
    struct session_listener *next;
};

struct session_report session_process_report(const struct session_process *process);
/* Copies the state that survives a reconnection to the agent. The caller frees the copy's tag and
 * note, even on failure. */
MUST_CHECK int session_process_copy(struct session_process *copy,
                                    const struct session_process *model, struct error *err);
/* Adds a copy of `model` to the session's list. */
MUST_CHECK struct session_process *session_process_add(struct session *session,
                                                       const struct session_process *model,
                                                       struct error *err);
/* Adds data to one of a process's stream digests, keeping text only within SESSION_TEXT_MAX. */
void session_hash_stream(const struct session *session, struct stream_digest *digest,
                         const void *data, size_t size);
/* Removes the process from the session's list, and frees it. It must have no listeners. */
void session_process_remove(struct session *session, struct session_process *process);
