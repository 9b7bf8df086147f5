/*
 * Pauses a session that has not been used for the spec's "idle". It is in use while a client is
 * connected, a connection to one of its ports is open, a command runs, or its guest works.
 *
 * Front ends wake it: see saved_wake(). Only a published port does so from here.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct supervisor;

struct idle {
    int64_t since;    /* 0 while it is in use */
    int64_t cpu_time; /* these two are as they were then */
    uint64_t traffic;
    bool serves_ports; /* it has had a connection to one */
};

/* Call in every round, once connections have been served. */
void idle_advance(struct supervisor *s);
