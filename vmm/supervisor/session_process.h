/*
 * The processes of a session. Each outlives whoever listens to it: output that nobody listens to is
 * dropped, and a listener that does not read holds up only that process.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/supervisor/session.h"

#define SESSION_PROCESSES_MAX 256
#define SESSION_LISTENERS_MAX 256
/* Of all its processes together: their notes and tags, and the text kept for the audit log. */
#define SESSION_NOTES_MAX (8 * MIB)
#define SESSION_TEXT_MAX (32 * MIB)

struct session_command {
    const char *const *argv; /* these two end with NULL; `env` goes over the session's */
    const char *const *env;
    const char *workdir; /* by default the user's home, where a relative one starts */
    const char *user;    /* by default the image's, or else "user" if it has one, or else root */
    const struct terminal_size *terminal;
    bool has_input;     /* otherwise stdin is empty */
    bool private_input; /* it holds values of variables, so only its hash is ever recorded */
    int64_t timeout;    /* after which it is killed; 0 for none */

    const char *tag;  /* another way to select it; may be NULL */
    const char *note; /* JSON, for session_process_list(), which leaves out one with none */
};

/* The first member that is set selects a running process. If there is none: "not_found". One with
 * private input is selected only by number, so that no client can give it input off the record. */
struct session_target {
    uint32_t number; /* the host's, which is never used twice */
    uint32_t pid;
    const char *tag;
};

/* All but `number`, `terminal` and `timed_out` is the guest's claim. */
struct session_report {
    uint32_t number;
    uint32_t pid;
    bool terminal;

    bool timed_out;
    int exit_code;
    int signal;
    bool out_of_memory;
};

enum session_news {
    NEWS_NONE, /* the deadline has passed */
    NEWS_STDOUT,
    NEWS_STDERR,
    NEWS_ENDED, /* and all that it wrote has been taken */
};

struct session_listener;

/* Records the command, and waits until it runs. It may fail with the agent's code, such as
 * ERROR_COMMAND_NOT_FOUND, or with ERROR_OVERLOADED. */
MUST_CHECK struct session_listener *
session_spawn(struct session *session, const struct session_command *command, struct error *err);
/* Listens to the output from now on. */
MUST_CHECK struct session_listener *session_listen(struct session *session,
                                                   struct session_target target, struct error *err);
void session_listener_close(struct session_listener **listener);
#define SCOPED_LISTENER SCOPED(session_listener_close)

/* Waits for news, and returns its kind. Output is appended to `output`. Fails with
 * ERROR_INTERRUPTED when `cancel` (or -1) becomes readable. */
MUST_CHECK int session_listener_next(struct session_listener *listener, struct buffer *output,
                                     int cancel, int64_t deadline, struct error *err);
/* How it ended is known after NEWS_ENDED. */
struct session_report session_listener_report(struct session_listener *listener);

/* Waits while the process is not reading, but not for ever. A closed stdin is "conflict". */
MUST_CHECK int session_send_input(struct session *session, struct session_target target,
                                  const void *data, size_t size, struct error *err);
MUST_CHECK int session_close_input(struct session *session, struct session_target target,
                                   struct error *err);
/* To its process group. */
MUST_CHECK int session_signal(struct session *session, struct session_target target, int signal,
                              struct error *err);
MUST_CHECK int session_resize(struct session *session, struct session_target target,
                              struct terminal_size size, struct error *err);

/* The running processes, as an array of {pid, tag, config} that can only be written out. `config`
 * is the note. */
MUST_CHECK json_object *session_process_list(struct session *session, struct error *err);
