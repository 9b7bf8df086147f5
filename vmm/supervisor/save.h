/*
 * Pauses and snapshots. A save goes through these phases, and the loop runs throughout:
 *
 *   DETACHING  The agent finishes sending on the control connection, so that the supervisor's state
 *              and the guest's agree. It also freezes the file system, so that the saved disk can
 *              be used without the memory.
 *   WRITING    The guest is frozen, and the monitor streams it to a snapshot writer.
 *
 * Then a pause ends the sandbox. Otherwise the guest runs on, with a new control connection.
 *
 *   FROZEN     Where memory cannot be saved, a pause keeps the VM, stopped, until "resume". The
 *              folder has its disk, so however the supervisor ends, short of a "kill", it leaves an
 *              ordinary paused sandbox.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/engine/engine.h"
#include "vmm/protocol/link.h"

struct supervisor;
struct connection;

struct save {
    enum {
        SAVE_IDLE,
        SAVE_DETACHING,
        SAVE_WRITING,
        SAVE_FROZEN
    } phase;
    /* A save has ended in this round of the loop. The next must wait for the deadlines to be
     * checked, or a client could put them off for ever. */
    bool just_ended;
    bool pauses;
    json_object *request;
    struct connection *client; /* NULL if there is none, or it has gone */
    int64_t deadline;
    int stream; /* the guest stays frozen until this is closed */
    struct link writer;
    short writer_ready;
    int64_t frozen_at;
    short vm_ended[VM_PROCESSES_MAX]; /* while it is frozen */
    bool went_idle;                   /* that is why it is frozen */
    int image;                        /* these two are for the writer to pin */
    const struct layer_files *layers;
    struct buffer state; /* of the snapshot that the VM started from, until it has been parsed */
    json_object *saved;  /* and from then until it has been restored; may be NULL */
    int64_t agent_level; /* AGENT_LEVEL of the release that booted the guest */
};
#define SAVE_NONE ((struct save){.stream = -1, .writer.fd = -1, .image = -1})

int save_start_pause(struct supervisor *s, struct connection *c, struct error *err);
int save_start_snapshot(struct supervisor *s, struct connection *c, struct error *err);
int save_start_resume(struct supervisor *s, struct connection *c, struct error *err);
void save_release(struct supervisor *s, struct connection *c);

/* For a session that has expired. Starts a pause, if its spec asks for that and there is still
 * time. Returns whether it did. */
bool save_at_expiry(struct supervisor *s);
/* Starts the pause of a session that is idle. With `in_place` it is frozen, on any engine. */
void save_when_idle(struct supervisor *s, bool in_place);

bool save_is_frozen(const struct supervisor *s);
/* Whether it is frozen only for being idle, and has not reached its expiry. */
bool save_is_idle(const struct supervisor *s);
/* The error for an operation that a frozen sandbox cannot serve. Returns -1. */
int save_fail_frozen(struct error *err);
/* Lets a frozen sandbox run, and expire `timeout` from now. `request` may be NULL. */
MUST_CHECK int save_thaw(struct supervisor *s, json_object *request, int64_t timeout,
                         struct error *err);

MUST_CHECK int save_take_detach(struct supervisor *s, struct error *err);
/* These fail only if the sandbox cannot go on. */
MUST_CHECK int save_advance(struct supervisor *s, struct error *err);
void save_watch(struct supervisor *s);

/* save_state.c */

/* What a supervisor that starts from the snapshot needs to carry on. */
json_object *save_state(const struct supervisor *s);
/* Keeps that from a snapshot, unparsed, since the supervisor is not confined yet. A boot from the
 * disk alone does without it if it is damaged. */
MUST_CHECK int save_read_state(struct save *save, const struct vm_snapshot *snapshot,
                               struct error *err);
/* Parses it into `saved`, without the processes if the guest boots afresh. Fails with
 * ERROR_INCOMPATIBLE_SNAPSHOT if the guest runs the agent of a later release. */
MUST_CHECK int save_parse_state(struct supervisor *s, struct error *err);
/* Moves the commands to the control connection, which is new to them. */
void save_attach_commands(struct supervisor *s);
/* Takes over the commands that the VM already has: those of `saved`, or a warmed interpreter. */
MUST_CHECK int save_restore(struct supervisor *s, json_object *saved, struct error *err);
