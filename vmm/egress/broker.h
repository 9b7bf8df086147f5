/* The supervisor's side of one sandbox's egress. There are two child processes, which die with the
 * thread that starts them. The broker (proxy/) is jailed, and parses the guest's HTTP and TLS. The
 * gateway is not jailed: it resolves names, dials, reads secrets and signs tokens for the broker.
 * It checks each of the broker's requests against its own copy of the plan. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/child.h"
#include "vmm/base/json.h"

struct broker_child {
    struct child process;
    int control;
};

struct broker {
    json_object *plan;
    struct broker_child proxy; /* its `control` is readable when it has an event, or has exited */
    struct broker_child gateway;
    struct buffer bundle; /* the certificates that the guest should trust */
    uint64_t events;
    uint64_t denied;
};

/* Takes ownership of `plan`. `environment` is a file of the gateway's variables: NAME=VALUE, each
 * with a NUL. `folder` is a session's, or -1. Returns once that has read the secrets. The wait ends
 * early if `cancel` (-1 for none) becomes readable. No other function here opens a file or starts a
 * process. */
MUST_CHECK struct broker *broker_start(json_object *plan, int environment, int folder, int cancel,
                                       struct error *err);

/* Takes a connection to the guest's relay, and hands it to the broker with a new channel to the
 * gateway. If either's socket is full, the connection is dropped. The relay then asks for another.
 * `sandbox_end` is as in struct connection_message. */
MUST_CHECK int broker_add_connection(struct broker *broker, int connection, int64_t sandbox_end,
                                     struct error *err);

/* Makes the gateway read GRANT_FILE, and passes that to the broker, which reports when it has
 * applied it. Returns the file's content. */
MUST_CHECK json_object *broker_change_grant(struct broker *broker, int64_t deadline,
                                            struct error *err);

/* One of the broker's events, checked, for the audit log. The caller releases `details`. */
struct broker_report {
    const char *event; /* NULL for the report that the grant has changed */
    json_object *details;
    bool is_denial;
};
/* Waits for the next. Returns 1, or 0 once the broker has exited. */
MUST_CHECK int broker_receive(struct broker *broker, struct broker_report *report,
                              struct error *err);
/* Fails once the sandbox has added as much to the audit log as it may. */
MUST_CHECK int broker_check_limits(const struct broker *broker, struct error *err);

/* The broker then ends every connection, reports them, and exits. */
void broker_ask_to_stop(const struct broker *broker);
/* Kills both processes, and waits for them. */
void broker_free(struct broker **broker);
#define SCOPED_BROKER SCOPED(broker_free)
