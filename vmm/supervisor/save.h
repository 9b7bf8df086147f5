/*
 * Pauses and snapshots. A save goes through these phases, and the loop runs throughout:
 *
 *   DETACHING  The agent finishes sending on the control connection, so that the supervisor's state
 *              and the guest's agree.
 *   WRITING    The guest is frozen, and the monitor streams it to a snapshot writer.
 *
 * Then a pause ends the sandbox. Otherwise the guest runs on, with a new control connection.
 */
#pragma once

#include "vmm/protocol/link.h"

struct supervisor;
struct connection;

struct save {
    enum {
        SAVE_IDLE,
        SAVE_DETACHING,
        SAVE_WRITING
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
};
#define SAVE_NONE ((struct save){.stream = -1, .writer.fd = -1})

int save_start_pause(struct supervisor *s, struct connection *c, struct error *err);
int save_start_snapshot(struct supervisor *s, struct connection *c, struct error *err);
void save_release(struct supervisor *s, struct connection *c);

/* For a session that has expired. Starts a pause, if its spec asks for that and there is still
 * time. Returns whether it did. */
bool save_at_expiry(struct supervisor *s);

MUST_CHECK int save_take_detach(struct supervisor *s, struct error *err);
/* These fail only if the sandbox cannot go on. */
MUST_CHECK int save_advance(struct supervisor *s, struct error *err);
void save_watch(struct supervisor *s);

/* Takes over the commands that the VM already has: those of `saved`, or if that is NULL, a warmed
 * interpreter. */
MUST_CHECK int save_restore(struct supervisor *s, json_object *saved, struct error *err);
