/* The supervisor's part in egress: it joins the guest's relay to the broker, and records the
 * broker's events. Every function does nothing for a sandbox that has no egress. */
#pragma once

#include "vmm/egress/broker.h"
#include "vmm/protocol/link.h"

struct connection;
struct supervisor;

struct egress {
    struct broker *broker;  /* NULL if there is none, or once it has stopped */
    json_object *late_plan; /* of a session that has had no grant yet: see egress_late.h */
    json_object *variables; /* for each of the guest's commands */
    struct link relay;
    bool relay_has_started;
    bool relay_is_stale;        /* it has yet to be sent the current grant's routes */
    unsigned relay_owes;        /* answers to FRAME_EGRESS */
    struct error relay_refusal; /* has a code if the last answer was FAILED */
    bool is_changing;           /* the broker has yet to apply a new grant */
    int64_t sandbox_end;        /* a calendar time: identity tokens do not outlast it */
    short broker_ready;
    short gateway_ready;
    short relay_ready;

    json_object *denials;
    struct error failure; /* has a code if egress ended before the sandbox did */
};

/* Whether the plan's broker waits for a first grant, to be started by the recorder. */
bool egress_starts_late(json_object *plan);
/* Starts the broker and the gateway, before the supervisor is confined. `plan` is borrowed.
 * `environment` and `folder` (or -1) are for the gateway. */
MUST_CHECK int egress_start(struct supervisor *s, json_object *plan, int environment, int folder,
                            struct error *err);
/* Starts the relay in the guest, and waits until it listens. Sets s->env. `saved` is the
 * state of the snapshot that the VM started from. */
MUST_CHECK int egress_connect(struct supervisor *s, json_object *saved, struct error *err);

/* The operation "allow". */
int egress_start_allow(struct supervisor *s, struct connection *c, struct error *err);
int egress_advance_allow(struct supervisor *s, struct connection *c, struct error *err);

/* If egress fails, its connections end, the guest's new ones are refused, and the sandbox runs on.
 */
void egress_advance(struct supervisor *s);
void egress_watch(struct supervisor *s);

/* Ends every connection, and waits until all are in the audit log. */
void egress_stop(struct supervisor *s);
