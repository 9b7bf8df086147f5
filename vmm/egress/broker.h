/*
 * One task's egress, as the supervisor holds it. There are two children, which die with the thread
 * that starts them. The broker is jailed, and parses the guest's HTTP and TLS. The gateway is not:
 * it resolves, dials, reads secrets and signs, after checking each errand against the plan itself.
 */
#pragma once

#include <pthread.h>

#include "vmm/base/buffer.h"
#include "vmm/base/child.h"
#include "vmm/base/json.h"

/* These are called on a thread of the broker's own. If one fails, egress ends. */
struct broker_hooks {
    int (*open_connection)(void *context,
                           struct error *err); /* returns a socket to the guest's relay */
    int (*record)(void *context, const char *event, json_object *details, struct error *err);
    void *context;
};

struct broker_child {
    struct child process;
    int control;
};

struct broker {
    json_object *plan;
    struct broker_child proxy;
    struct broker_child gateway;
    struct buffer bundle; /* the certificates that the guest should trust */

    struct broker_hooks hooks;
    int connection_requests;
    int64_t sandbox_end;
    pthread_t thread;
    bool serving;
    uint64_t events;
    uint64_t denied;

    /* To be read after broker_stop(). */
    json_object *denials;
    struct error failure; /* has a code if egress ended before the task did */
};

/* Takes the plan. Returns once the secrets have been read; `cancel` (or -1) ends that wait. */
MUST_CHECK struct broker *broker_start(json_object *plan, int cancel, struct error *err);

/* Opens a lane for each byte that arrives on `demand`, which is borrowed, and a few ahead.
 * `timeout` is how long the task may last from now, or NO_DEADLINE. */
MUST_CHECK int broker_serve(struct broker *broker, const struct broker_hooks *hooks,
                            int connection_requests, int64_t timeout, struct error *err);

/* Ends every connection, and waits until all that happened is on record. */
void broker_stop(struct broker *broker);
void broker_free(struct broker **broker);
#define SCOPED_BROKER SCOPED(broker_free)
