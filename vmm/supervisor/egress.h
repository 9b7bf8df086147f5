/* The supervisor's part in egress: it joins the guest's relay to the broker, and records the
 * broker's events. Every function does nothing for a sandbox that has no egress. */
#pragma once

#include "vmm/egress/broker.h"
#include "vmm/protocol/link.h"

struct supervisor;

struct egress {
    struct broker *broker;  /* NULL if there is none, or once it has stopped */
    json_object *variables; /* for each of the guest's commands */
    struct link relay;      /* each byte on it asks for a connection */
    int64_t sandbox_end;    /* a calendar time: identity tokens do not outlast it */
    short broker_ready;
    short gateway_ready;
    short relay_ready;

    json_object *denials;
    struct error failure; /* has a code if egress ended before the sandbox did */
};

/* Starts the broker and the gateway, before the supervisor is confined. `plan` is borrowed, and
 * `environment` is for the gateway. */
MUST_CHECK int egress_start(struct supervisor *s, json_object *plan, int environment,
                            struct error *err);
/* Starts the relay in the guest, and waits until it listens. */
MUST_CHECK int egress_connect(struct supervisor *s, struct error *err);

/* If egress fails, its connections end, the guest's new ones are refused, and the sandbox runs on.
 */
void egress_advance(struct supervisor *s);
void egress_watch(struct supervisor *s);

/* Ends every connection, and waits until all are in the audit log. */
void egress_stop(struct supervisor *s);
