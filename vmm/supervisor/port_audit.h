/*
 * The audit records of port connections, whose number does not grow with the traffic:
 *
 *   port           the first connection to a port, and the first that is denied. Each of the two
 *                  kinds is written for at most PORT_RECORDS_MAX ports.
 *   port_traffic   counts everything, at most once a minute and at the end
 */
#pragma once

#include "vmm/base/json.h"

#define PORT_RECORDS_MAX 64

struct supervisor;

enum port_outcome {
    PORT_CONNECTED,
    PORT_DENIED,
    PORT_REFUSED, /* nothing in the guest took it */
    PORT_OUTCOME_COUNT,
};

struct port_audit {
    uint16_t recorded[PORT_REFUSED][PORT_RECORDS_MAX]; /* by outcome, up to the first 0 */

    /* Since the last summary. */
    int64_t due_at; /* of the next one; 0 if there is nothing to say */
    uint64_t counts[PORT_OUTCOME_COUNT];
    uint64_t bytes[2]; /* to the guest, and from it */
    json_object *ports;
    json_object *peers;
};

/* Counts a connection. If this fails, none of its bytes may be passed on. */
MUST_CHECK int port_audit_note(struct supervisor *s, uint16_t port, const char *peer,
                               enum port_outcome outcome, struct error *err);
void port_audit_add_bytes(struct port_audit *audit, uint64_t to_guest, uint64_t from_guest);
/* Writes the summary if it is due, or with `now`, if there is anything to say. */
MUST_CHECK int port_audit_advance(struct supervisor *s, bool now, struct error *err);
