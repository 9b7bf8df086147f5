/*
 * Saves a session's VM, for new sessions to start from. A snapshot is an unnamed file, so it is
 * deleted with its last reference, or when this process exits. It is immutable, and threads may
 * share it.
 */
#pragma once

#include "vmm/sandbox/request.h"
#include "vmm/supervisor/session.h"

struct session_snapshot;

struct session_saving {
    const char *purpose; /* a word for the audit log */
    const char *name;    /* the snapshot's name in the audit log; may be NULL */
    bool pauses;         /* the session ends, with the reason "paused", instead of going on */

    /* May be NULL. It is called under the session's lock, and if it fails so does the save. */
    int (*keep)(void *context, struct session_snapshot *snapshot, struct error *err);
    void *context;
};

/* Fails with ERROR_DENIED unless the policy grants snapshots, and with ERROR_NOT_SUPPORTED on an
 * engine that has none. */
MUST_CHECK int session_check_saving(const struct policy *policy, const struct engine *engine,
                                    struct error *err);
/* Running commands and their listeners continue. Open file calls and watches fail, and egress is
 * restarted. After a failure the session continues, unless its VM was lost. */
MUST_CHECK struct session_snapshot *
session_save(struct session *session, const struct session_saving *saving, struct error *err);

struct session_snapshot *session_snapshot_hold(struct session_snapshot *snapshot);
void session_snapshot_release(struct session_snapshot **snapshot);
#define SCOPED_SNAPSHOT SCOPED(session_snapshot_release)

/* The disk space that it takes. */
uint64_t session_snapshot_size(const struct session_snapshot *snapshot);

/* Makes a session that has not yet run start from the snapshot. Sets the request's engine, image
 * and VM size to the snapshot's. The request borrows them from the session. */
void session_start_from(struct session *session, struct session_snapshot *snapshot,
                        struct sandbox_request *request);

/* Records, under `id`, that a snapshot was discarded. Only the request's caller and audit settings
 * are read. */
MUST_CHECK int session_record_discard(const struct sandbox_request *request, const char *id,
                                      const char *reason, struct error *err);
