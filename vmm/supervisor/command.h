/*
 * The commands in the guest. A run has one, and a session up to CONTROL_COMMANDS_MAX at once.
 *
 * command.c follows them, command_requests.c serves the operations that start and steer them, and
 * attached.c the connections that read their output.
 */
#pragma once

#include "vmm/protocol/agent_process.h"
#include "vmm/sandbox/stream_digest.h"
#include "vmm/supervisor/connection.h"

/* The user of a "login" command if neither its caller nor the image names one. If the image has no
 * such user, root runs it. */
#define LOGIN_USER "user"

/* While this much waits to be sent to the guest: no more input, and no more requests. */
#define INPUT_BACKLOG_MAX (64 * KIB)
#define REQUEST_BACKLOG_MAX (2 * MIB)

struct command {
    struct agent_process agent; /* its id is the command's number */
    bool terminal;
    bool
        is_interpreter; /* only cells reach it, and its stdin, which holds variables, is not kept */
    char *tag;
    char *note;
    struct stream_digest digests[3]; /* a run's creator keeps its own instead */

    struct fifo input; /* waits for credit */
    bool input_closed; /* nothing more will be added */
    struct connection *attached;
    uint64_t dropped; /* output that no client has had, and that the log no longer holds */
    bool has_gap;     /* a client left with some output unread */
    bool mid_line;    /* its stdout so far does not end in a newline */

    int64_t timeout; /* from its start, or NO_DEADLINE */
    int64_t started_at;
    int64_t ended_at;
    int64_t cpu_before;
    int64_t kill_at;
    int64_t finish_at;
    bool must_stop;
    enum process_limit limit;
    json_object *denials; /* of egress, while it ran */
    /* Its end is recorded and reported. Children that it left running may still hold its streams.
     */
    bool finished;

    struct command *next;
};

/* How long the guest may take to reply. */
int64_t silence_limit(const struct supervisor *s);
/* Whether so much waits to be sent to the guest that even credit and pings must wait. */
bool is_backlogged(const struct supervisor *s);
/* Fails if the guest has not read enough of what it was sent to be sent another request. */
MUST_CHECK int check_backlog(const struct supervisor *s, struct error *err);

/* Copies `tag` and `note`, which may be NULL. */
struct command *command_add(struct supervisor *s, uint32_t number, const char *tag,
                            const char *note, bool is_interpreter);
void command_remove(struct supervisor *s, struct command *command);
/* NULL if there is none. It may have finished. */
struct command *command_find(const struct supervisor *s, uint32_t number);
/* Has the command and all that it started killed, for a `limit` or for LIMIT_NONE. */
void command_stop(struct command *command, enum process_limit limit);

bool commands_are_running(const struct supervisor *s);
MUST_CHECK int commands_take_frame(struct supervisor *s, const struct frame *frame,
                                   struct error *err);
/* Sends input and credit, and keeps the deadlines. */
MUST_CHECK int commands_advance(struct supervisor *s, struct error *err);
/* Removes those that are over. */
MUST_CHECK int commands_reap(struct supervisor *s, struct error *err);
/* When the sandbox ends: records those that were still running. */
void commands_end(struct supervisor *s);

/* Records a command, with the members of "exec", and sends it to the guest. */
MUST_CHECK struct command *command_spawn(struct supervisor *s, json_object *request,
                                         bool is_interpreter, struct error *err);
int command_start_exec(struct supervisor *s, struct connection *c, struct error *err);
int command_start_attach(struct supervisor *s, struct connection *c, struct error *err);
int command_start_input(struct supervisor *s, struct connection *c, struct error *err);
int command_take_input(struct supervisor *s, struct connection *c, const struct frame *frame,
                       struct error *err);
int command_advance_input(struct supervisor *s, struct connection *c, struct error *err);
int command_start_signal(struct supervisor *s, struct connection *c, struct error *err);
int command_start_resize(struct supervisor *s, struct connection *c, struct error *err);
int command_start_list(struct supervisor *s, struct connection *c, struct error *err);

/* Attaches a connection. It is sent `answer`, which this takes and adds to, once the command has
 * started. With "detach" in the answer, that is all that it is sent. */
MUST_CHECK int attached_add(struct supervisor *s, struct connection *c, struct command *command,
                            json_object *answer, struct error *err);
/* Answers those that were waiting for the command's start. */
MUST_CHECK int attached_announce(struct supervisor *s, struct command *command, struct error *err);
/* Passes output (0 for stdout, 1 for stderr) to every attached connection, or else to the log. */
void attached_pass(struct supervisor *s, struct command *command, size_t output,
                   const struct frame *frame);
int attached_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                  struct error *err);
int attached_advance(struct supervisor *s, struct connection *c, struct error *err);
void attached_release(struct supervisor *s, struct connection *c);
