/*
 * Connections to the guest's TCP ports, from published ports and from the "port" operation. The
 * supervisor copies their bytes itself, so it can count them, and the monitor never holds a socket
 * of the host's network. A connection goes through these stages:
 *
 *   waiting   for its turn, since the agent and the guest's servers take only so many at once
 *   dialling  the agent has been sent FRAME_PORT
 *   open      the agent has reached the server, and the audit log has been told
 */
#pragma once

#include "vmm/base/forward.h"
#include "vmm/supervisor/port_audit.h"
#include "vmm/supervisor/port_listeners.h"

/* With egress and transfers, this stays within the VM's 2,048 vsock connections. */
#define PORT_CONNECTIONS_MAX 1500

struct connection;

struct ports {
    struct port_listeners listeners;
    struct forwarder forwarder; /* all the connections */
    size_t connections_max;
    TAILQ_HEAD(port_queue, port_connection) waiting, dialling; /* oldest first */
    struct port_queue abandoned; /* open, but the server has left bytes that the guest won't take */
    size_t dialling_count;
    struct port_audit audit;

    int64_t accept_at;        /* no client is accepted before this */
    int64_t history_check_at; /* until then, `history_verdict` stands */
    struct error history_verdict;
    short listeners_ready;
    short forwarder_ready;
};

/* The first comes before any other. The second is called before the supervisor is confined. */
void ports_init(struct ports *ports);
MUST_CHECK int ports_listen(struct supervisor *s, struct error *err);

int ports_start_connect(struct supervisor *s, struct connection *c, struct error *err);

/* Fails only if the audit log has. */
MUST_CHECK int ports_advance(struct supervisor *s, struct error *err);
void ports_watch(struct supervisor *s);

/* Whether a connection is open, or could come to a published port. */
bool ports_are_busy(const struct supervisor *s);
/* For the sandbox's end: stops listening, resets every connection, and brings the audit log up to
 * date. A run's last bytes are delivered first. */
void ports_stop(struct supervisor *s);
