/*
 * A real supervisor and its recorder, as tasks of scheduler.h, with no VM and no seccomp filter.
 * The test plays the creator, the clients, the monitor, the agent and the snapshot writer.
 */
#pragma once

#include "tests/unit/simulation/scheduler.h"
#include "vmm/sandbox/client.h"
#include "vmm/sandbox/launch.h"
#include "vmm/supervisor/command.h"

#define FIXTURE_ID "0123abcd"
#define FIXTURE_MEMORY (64 * MIB)
#define FIXTURE_DISK (8 * MIB)
#define FIXTURE_PID 42

extern struct fixture {
    struct supervisor supervisor;
    bool ended;           /* the supervisor has returned */
    struct error refusal; /* why it did not open, if it did not */
    struct supervisor_handle handle;
    struct sandbox_entry entry; /* a session's folder */
    struct sandbox_client client;
    struct link agent; /* the control connection */
    int monitor;
    int saves; /* gets the messages that would start snapshot writers */
} fixture;

/* Makes an empty state folder, sets MAYFLY_HOME and returns it. It is removed at exit. */
const char *fixture_reset_home(void);
/* A spec whose audit log is in that folder. A session lives for a day, and may be saved. */
json_object *fixture_spec(bool is_session);
/* The records in that log. Aborts unless the chain verifies. */
json_object *fixture_read_log(void);

/* Starts a sandbox whose guest has answered HELLO. Takes `spec` and `saved`, which may be NULL. A
 * session is also detached, after its guest has claimed to use all the memory that there is.
 * Returns false if the supervisor refused. Either way, call fixture_close(). */
bool fixture_open(json_object *spec, json_object *saved);
/* Kills the sandbox if it still runs, and frees what the supervisor leaves to its exit. */
void fixture_close(void);

/* The next connection that the supervisor has made to the guest. Its `fd` is -1 if there is none.
 */
struct link fixture_accept(void);
/* Makes that connection the agent's, as at the start and after a save, and answers its HELLO. */
void fixture_reconnect(void);
/* The same for a connection to a snapshot writer. */
struct link fixture_accept_writer(void);
/* Opens a client's connection. `request` is JSON that is written with ' for ". */
struct link fixture_dial(const char *op, const char *request);
json_object *fixture_json(const char *text);

/* Sends as much of the link's queue as the supervisor will take, and lets it act on that. */
void fixture_flush(struct link *link);
void fixture_say(struct link *link, uint32_t type, uint32_t id, const void *data, size_t size);
/* The next frame that the supervisor sends without any time passing. Its type is 0 for none. */
struct frame fixture_next(struct link *link);
/* The same, but skips frames of other types. */
struct frame fixture_find(struct link *link, uint32_t type);
/* Plays the agent for the next FRAME_START, and returns the process's number. */
uint32_t fixture_confirm_start(void);
