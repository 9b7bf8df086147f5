/*
 * The processes of a session. A process outlives its listeners. Output is dropped while it has
 * none, and a listener that does not read stalls only that process.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/supervisor/session.h"

#define SESSION_PROCESSES_MAX 256
#define SESSION_LISTENERS_MAX 256
/* Limits for all of a session's processes together: on their notes and tags, and on the stream text
 * kept for the audit log. */
#define SESSION_NOTES_MAX (8 * MIB)
#define SESSION_TEXT_MAX (32 * MIB)

struct session_command {
    const char *const *argv; /* both end with NULL; `env` overrides the session's */
    const char *const *env;
    const char *workdir; /* the default is the user's home, also the base of a relative path */
    const char *user;    /* by default the image's, or else "user" if it has one, or else root */
    const struct terminal_size *terminal;
    bool has_input;     /* otherwise stdin is empty */
    bool private_input; /* stdin holds variables' values, so only its hash is recorded */
    int64_t timeout;    /* after which it is killed; 0 for none */

    const char *tag;  /* another way to select it; may be NULL */
    const char *note; /* JSON for session_process_list(), which omits processes with no note */
};

/* Selects a running process by the first member that is set. If none matches, the call fails with
 * ERROR_NOT_FOUND. A process with private input can be selected only by number, so that no client
 * can send it input that the audit log would not show. */
struct session_target {
    uint32_t number; /* assigned by the host, and never reused */
    uint32_t pid;
    const char *tag;
};

/* All but `number`, `terminal` and `timed_out` comes from the guest, and is not trusted. */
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
    NEWS_ENDED, /* and all of its output has been read */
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

/* Waits for output or the exit, and returns an enum session_news. Output is appended to `output`.
 * Fails with ERROR_INTERRUPTED when `cancel` (or -1) becomes readable. */
MUST_CHECK int session_listener_next(struct session_listener *listener, struct buffer *output,
                                     int cancel, int64_t deadline, struct error *err);
/* The exit status is valid only after NEWS_ENDED. */
struct session_report session_listener_report(struct session_listener *listener);

/* Blocks while the process is not reading, and fails with ERROR_TIMED_OUT after 60 s without
 * progress. Fails with ERROR_CONFLICT if stdin is closed. */
MUST_CHECK int session_send_input(struct session *session, struct session_target target,
                                  const void *data, size_t size, struct error *err);
MUST_CHECK int session_close_input(struct session *session, struct session_target target,
                                   struct error *err);
/* Signals the process's group. */
MUST_CHECK int session_signal(struct session *session, struct session_target target, int signal,
                              struct error *err);
MUST_CHECK int session_resize(struct session *session, struct session_target target,
                              struct terminal_size size, struct error *err);

/* The running processes, as an array of {pid, tag, config}. `config` is the note as raw JSON, so it
 * can be serialised but not inspected. */
MUST_CHECK json_object *session_process_list(struct session *session, struct error *err);
