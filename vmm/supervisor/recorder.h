/*
 * The recorder: a child that does all of a supervisor's work on files, since a confined supervisor
 * can open none. It appends to the audit log, reads the task's history, and keeps the sandbox's
 * folder. It never reads from the guest, and it alone holds the audit key.
 *
 * It does not trust the supervisor, which a guest may have taken over. It takes the paths, the
 * owner and the limits from its own copy of the spec, and writes only this sandbox's events. Its
 * requests are those of the control protocol:
 *
 *   record  {event, details}
 *   admit   fails, and records the denial, if the task's history now forbids the session more work
 *   state   {started, expires, vm}: the session is running
 *   egress  starts the broker of a session that began with no grant: see egress_late.h
 *   finish  {paused}: leaves the folder as a paused sandbox, or removes it
 *
 * A run has a recorder only if it has egress or publishes ports. Its other events are its creator's
 * to write.
 */
#pragma once

#include "vmm/base/child.h"
#include "vmm/sandbox/control.h"
#include "vmm/supervisor/egress_late.h"

struct supervisor;

struct recorder {
    struct child process;
    struct link link;
    int saves; /* each message on it starts a snapshot writer: see snapshot_writer.h */
    struct late_egress late_egress; /* borrowed, and read only by recorder_start() */
};
#define RECORDER_NONE ((struct recorder){.process = CHILD_NONE, .link.fd = -1, .saves = -1})

/* `folder` is the sandbox's, or -1. */
MUST_CHECK int recorder_start(struct recorder *recorder, json_object *spec, int folder,
                              struct error *err);
void recorder_stop(struct recorder *recorder);

/* These take their JSON, which may be NULL, and wait for the answer. */
MUST_CHECK int recorder_call(struct recorder *recorder, const char *op, json_object *request,
                             struct error *err);
MUST_CHECK int recorder_record(struct recorder *recorder, const char *event, json_object *details,
                               struct error *err);
/* The same, for an event that a client's `request` caused. Its "by", if it has one, is added. */
MUST_CHECK int recorder_record_for(struct recorder *recorder, json_object *request,
                                   const char *event, json_object *details, struct error *err);
/* Call before the guest is given more work. */
MUST_CHECK int recorder_admit(struct supervisor *s, struct error *err);
void recorder_finish(struct recorder *recorder, bool paused);

/* recorder_serve.c: the child's side. Returns when the supervisor has gone. */
void recorder_serve(json_object *spec, int folder, int socket, int saves, struct late_egress late);
