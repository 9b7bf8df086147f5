/* What the parts of a supervisor share. Private to this folder. */
#pragma once

#include "vmm/engine/guest.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/spec.h"
#include "vmm/supervisor/egress.h"
#include "vmm/supervisor/health.h"
#include "vmm/supervisor/idle.h"
#include "vmm/supervisor/interpreter.h"
#include "vmm/supervisor/metering.h"
#include "vmm/supervisor/output_log.h"
#include "vmm/supervisor/ports.h"
#include "vmm/supervisor/recorder.h"
#include "vmm/supervisor/save.h"
#include "vmm/supervisor/volumes.h"
#include "vmm/supervisor/warm_up.h"

#define SUPERVISOR_CONNECTIONS_MAX 1024

struct supervisor {
    json_object *opening; /* the "open" request */
    json_object *spec;    /* borrowed from it */
    bool is_session;
    bool detached;
    bool is_served; /* a server's spawner started it: see vetting.h */
    bool working;   /* the guest may be given commands */

    struct link lifeline;
    int launcher; /* these are -1 if it has none */
    int listener;
    int lock;
    int signals;

    struct vm *vm;
    struct vm_size vm_size;
    struct guest guest;
    struct warm_up warm_up;
    bool prewarmed;
    struct recorder recorder;
    struct egress egress;
    struct ports ports;
    struct health health;
    struct metering metering;
    struct volumes volumes;
    struct save save;
    struct idle idle;

    struct connection *connections; /* oldest first */
    size_t connection_count;
    struct command *commands;
    size_t command_count;
    uint32_t last_number;
    json_object *own_env; /* the caller's variables, which a snapshot passes on */
    json_object *env;     /* those, over the image's and egress's */
    struct output_log log;
    struct interpreter interpreter;

    int64_t start_time; /* `started_at`, by the calendar */
    /* clock_now() times. */
    int64_t started_at;
    int64_t expires_at;
    int64_t lifetime_end;
    int64_t accept_at; /* no connection is accepted before this */

    /* Why it is ending: a word for the audit log, or NULL while it is not. */
    const char *reason;
    json_object *kill;    /* the request that ended it, if one did */
    struct error failure; /* has a code if that was a failure */
    enum process_limit limit;

    /* The next poll(). */
    struct pollfd *waits;
    short **results;
    size_t wait_count;
    int64_t wake_at;
};

/* A supervisor's whole life. `s` starts as zeros, and what it holds afterwards is left to the
 * process's exit. Returns the exit status. */
int supervisor_serve(struct supervisor *s, int lifeline, int launcher);

/* Makes the loop end. The first reason counts. */
void supervisor_end(struct supervisor *s, const char *reason);
void supervisor_fail(struct supervisor *s, const struct error *err);

/* For the next poll(), which leaves its result in *revents. A descriptor of -1 is ignored. */
void supervisor_watch(struct supervisor *s, int fd, short events, short *revents);
void supervisor_wake_at(struct supervisor *s, int64_t time);

/* Serves the sandbox until it has a reason to end. */
void supervisor_loop(struct supervisor *s);

/* Starts the guest's relay, the clocks and any commands that the VM already has. A session calls
 * this when it is detached, and a run before its command. */
MUST_CHECK int supervisor_begin_work(struct supervisor *s, struct error *err);
/* Makes a session expire `timeout` from now, within its lifetime, and tells its folder. */
MUST_CHECK int supervisor_expire_in(struct supervisor *s, int64_t timeout, struct error *err);

/* time + span, or NO_DEADLINE if that is too far. */
static inline int64_t time_after(int64_t time, int64_t span)
{
    return span > NO_DEADLINE - time ? NO_DEADLINE : time + span;
}
