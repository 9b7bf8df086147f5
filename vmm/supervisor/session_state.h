/* What the parts of a session share. Private to this folder. */
#pragma once

#include <stdatomic.h>

#include "vmm/base/thread.h"
#include "vmm/sandbox/sandbox.h"
#include "vmm/supervisor/session_snapshot.h"

/* How long a guest may take to reply. It may be short of memory, or emulated. */
#define SESSION_ANSWER_TIMEOUT (60 * SECOND)

struct session {
    int wake; /* eventfds: the session's thread has work; the session is over */
    int over;
    atomic_bool open;
    const char *_Atomic reason; /* why it is over; NULL until then */

    /* These two are set before the session runs. */
    struct session_snapshot *origin;
    void (*on_expiry)(void *context);

    /* Guards everything below, and the sandbox's audit context, VM and control connection. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct sandbox *sandbox;   /* NULL unless it is open */
    struct session_save *save; /* a pending save, which its caller waits for */
    int64_t timeout;
    int64_t expires_at;
    int64_t latest_end;
    struct session_facts facts;

    struct session_process *processes;
    size_t process_count;
    size_t listener_count;
    uint32_t last_number;

    struct session_file *files;
    size_t file_counts[2]; /* other calls, and watches */

    int64_t sample_at;
    int64_t asked_at; /* 0 unless a sample is awaited */
    int64_t sampled_at;
    int64_t cpu_at_sample;
    size_t sample_count; /* total ever taken; `samples` is a ring buffer */
    struct session_sample samples[SESSION_SAMPLES_MAX];
};

/* sandbox_run() calls this in place of a command. Sets the result's status unless it fails. */
MUST_CHECK int session_serve(struct sandbox *sandbox, struct error *err);

/* The rest need the lock. */

#define fail_ended(err) fail(err, ERROR_SESSION_ENDED, "the session has ended")
MUST_CHECK int session_check_open(const struct session *session, struct error *err);
/* Also checks that the policy still allows the session. Call it before giving the guest more
 * work. */
MUST_CHECK int session_admit(struct session *session, struct error *err);
/* Releases the lock until `changed` is signalled. Returns false once the deadline has passed. */
bool session_wait(struct session *session, int64_t deadline);
/* Sets the user of a request to the agent: `user`, else the session's, else
 * SESSION_DEFAULT_USER. */
void session_set_user(const struct session *session, json_object *request, const char *user);

MUST_CHECK int session_take_frame(struct session *session, const struct frame *frame,
                                  struct error *err);
/* Brings the result's usage up to date. */
void session_measure(struct session *session);

/* session_snapshot.c: adopts the processes that a restored or warmed VM already has; performs the
 * pending `save`. */
MUST_CHECK int session_inherit(struct session *session, struct error *err);
MUST_CHECK int session_serve_save(struct session *session, struct error *err);

/* session_stream.c */
MUST_CHECK int session_processes_take(struct session *session, const struct frame *frame,
                                      struct error *err);
/* Handles timeouts, exits and credit. Lowers *wake to the next deadline. */
MUST_CHECK int session_processes_advance(struct session *session, int64_t *wake, struct error *err);

/* Before a save, reap removes the processes that are over. After it, attach moves the others to the
 * new control connection. */
MUST_CHECK int session_processes_reap(struct session *session, struct error *err);
MUST_CHECK int session_processes_attach(struct session *session, struct error *err);

/* When the session ends, these record the processes and transfers that were still under way.
 * Listeners get the error `why`. */
MUST_CHECK int session_processes_end(struct session *session, const struct error *why,
                                     struct error *err);
MUST_CHECK int session_files_end(struct session *session, struct error *err);
