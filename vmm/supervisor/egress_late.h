/*
 * Egress for a session that began with no grant. It has no broker or gateway until it gets one, and
 * by then its supervisor can start no process. So its recorder starts them, from its own copy of
 * the plan, and hands them over.
 */
#pragma once

#include "vmm/egress/broker.h"

struct recorder;

/* What the recorder keeps for that. */
struct late_egress {
    json_object *plan; /* NULL if the sandbox has no need of it, or once it has been used */
    int environment;
};

/* In the supervisor. Takes `plan`. */
MUST_CHECK struct broker *late_egress_request(struct recorder *recorder, json_object *plan,
                                              struct error *err);
/* In the recorder. The descriptors go back over `socket`. */
MUST_CHECK int late_egress_serve(struct late_egress *late, int folder, int socket,
                                 struct error *err);
