/*
 * A session is a long-lived sandbox that runs commands on request until it is closed or expires.
 *
 * Put a session in a request, and call sandbox_run() on a thread of its own. The request's
 * `on_start` is called when the session is open. From then on any thread may use it, through this
 * header, session_process.h and session_file.h. Once it has ended, those calls fail with
 * ERROR_SESSION_ENDED.
 */
#pragma once

#include "vmm/base/clock.h"
#include "vmm/base/json.h"
#include "vmm/engine/engine.h"
#include "vmm/protocol/protocol.h"

/* One hour of usage samples is kept. */
#define SESSION_SAMPLE_INTERVAL (5 * SECOND)
#define SESSION_SAMPLES_MAX 720

struct session;

/* Times are calendar times. */
struct session_facts {
    int64_t started_at;
    int64_t ends_at;
    struct vm_size vm_size;
};

struct session_sample {
    int64_t time;
    double cpu_percent;       /* of all its CPUs since the last sample, measured on the host */
    struct guest_usage usage; /* as the guest reports it, capped at the VM's size */
};

/* It expires `timeout` after it opens. The policy's lifetime caps that, and every later timeout. */
MUST_CHECK struct session *session_new(int64_t timeout, struct error *err);
/* After sandbox_run() has returned, and every listener and file has been closed. */
void session_free(struct session **session);

/* Call before the session runs. At its timeout, `hook` is called once with the request's context,
 * under the session's lock. The session then gets 5 more minutes in which to be saved or closed. */
void session_on_expiry(struct session *session, void (*hook)(void *context));

/* For the request's `cancel`. It becomes readable when the session is closed, or ends. */
int session_cancel_fd(const struct session *session);
/* Does not wait. `reason` is a string literal for the audit log; the first one counts. */
void session_close(struct session *session, const char *reason);

/* Makes it expire `timeout` from now; with `only_later`, not sooner than it would have. */
MUST_CHECK int session_set_timeout(struct session *session, int64_t timeout, bool only_later,
                                   struct error *err);
/* It takes no lock, so it never waits for the audit log. */
bool session_is_open(const struct session *session);
struct session_facts session_facts(struct session *session);
/* Copies the samples, oldest first, and returns their number. */
size_t session_samples(struct session *session, struct session_sample samples[SESSION_SAMPLES_MAX]);

/* Checks that the policy still allows the session, and records code that is about to be sent to a
 * running process. Its text is recorded only if the policy records full input. */
MUST_CHECK int session_record_code(struct session *session, uint32_t process, const char *code,
                                   size_t size, struct error *err);
/* The variables that its commands get now, as an array of NAME=VALUE. */
MUST_CHECK json_object *session_variables(struct session *session, struct error *err);

/* The user of a command if neither its caller nor the image names one. If the image has no such
 * user, root runs it. */
#define SESSION_DEFAULT_USER "user"
