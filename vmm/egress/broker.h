/* The supervisor's side of one sandbox's egress. There are two child processes, which die with the
 * thread that starts them. The broker (proxy/) is jailed, and parses the guest's HTTP and TLS. The
 * gateway is not jailed: it resolves names, dials, reads secrets and signs tokens for the broker.
 * It checks each of the broker's requests against its own copy of the plan. */
#pragma once

#include <pthread.h>

#include "vmm/base/buffer.h"
#include "vmm/base/child.h"
#include "vmm/base/json.h"

/* These are called on the thread that broker_serve() starts. If one fails, egress ends. */
struct broker_hooks {
    /* Returns a socket to the guest's relay. */
    int (*open_connection)(void *context, struct error *err);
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
    _Atomic bool stopping;
    uint64_t events;
    uint64_t denied;

    /* To be read after broker_stop(). */
    json_object *denials;
    struct error failure; /* has a code if egress ended before the sandbox did */
};

/* Takes ownership of `plan`. Returns once the gateway has read the secrets. The wait ends early if
 * the descriptor `cancel` (-1 for none) becomes readable. */
MUST_CHECK struct broker *broker_start(json_object *plan, int cancel, struct error *err);

/* Starts a thread that opens a few spare connections to the guest's relay, then one more for each
 * byte that arrives on `connection_requests` (borrowed). `timeout` is how long the sandbox may last
 * from now, or NO_DEADLINE. */
MUST_CHECK int broker_serve(struct broker *broker, const struct broker_hooks *hooks,
                            int connection_requests, int64_t timeout, struct error *err);

/* Ends every connection, and waits until all events have been recorded. */
void broker_stop(struct broker *broker);
void broker_free(struct broker **broker);
#define SCOPED_BROKER SCOPED(broker_free)
