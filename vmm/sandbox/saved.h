/*
 * What every front end does to pause, resume, wake, fork and snapshot a session. Each call takes a
 * session in any state, copes with another process changing that meanwhile, and leaves `entry` up
 * to date. The front end has already checked that the session is its caller's.
 */
#pragma once

#include "vmm/sandbox/client.h"

/* What a front end asks for. Everything is borrowed. */
struct saved_order {
    bool disk_only;
    json_object *by; /* who asks, for the audit log; NULL for the owner */
    int cancel;      /* or -1: when it is readable, a wait ends with ERROR_INTERRUPTED */

    /* To resume. `start` admits and starts the paused `entry`, whose lock is held: see `resumes`
     * in request.h. For one that is frozen it only admits: see thaw.h. */
    int64_t lifetime;
    int (*start)(const struct saved_order *order, struct sandbox_entry *entry, struct error *err);
    void *context;

    bool salvages; /* a snapshot, with `disk_only`, takes even a disk that is damaged */
    /* NULL, or the id of a snapshot that the caller removes once the new one is kept. The new one
     * may have its name, and its share of the quota. */
    const char *replaces;
};

/* Returns 1, or 0 if it was paused already. Wake one that is idle first. */
MUST_CHECK int saved_pause(struct sandbox_entry *entry, const struct saved_order *order,
                           struct error *err);
/* Returns 1, or 0 if it was running already. It then gets at least the order's lifetime. */
MUST_CHECK int saved_resume(struct sandbox_entry *entry, const struct saved_order *order,
                            struct error *err);
/* Call before any work in a session. Resumes it if it `wakes`, with the time that it had left, and
 * otherwise leaves it as it is. A session does not go idle while `hold` is open, which the caller
 * closes. */
MUST_CHECK int saved_wake(struct sandbox_entry *entry, const struct saved_order *order,
                          struct link *hold, struct error *err);
/* Whether it is of a kind that wakes. For any other, saved_wake() does nothing. */
bool saved_may_wake(const struct sandbox_entry *entry);
/* The lifetime that a session last started with, which is the default for a resume or a fork. */
int64_t saved_lifetime(const struct sandbox_entry *entry);

/* A new id, for the same node of a cluster as the entry. */
void saved_new_id(const struct sandbox_entry *entry, char id[SANDBOX_ID_SIZE]);
/* Keeps a copy as the snapshot `id`. `name` may be NULL. */
MUST_CHECK int saved_snapshot(struct sandbox_entry *entry, const struct saved_order *order,
                              const char *id, const char *name, struct error *err);

/* Opens what new sessions need to start as copies of a session or a snapshot, saving it if it runs.
 */
MUST_CHECK int saved_open_origin(struct sandbox_entry *entry, const struct saved_order *order,
                                 struct origin_vm *origin, struct error *err);
