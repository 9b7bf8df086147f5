/*
 * The clients' connections, and the deadlines that keep slow ones from holding the server.
 *
 * A connection is charged to a key (share.h) while it carries a request of that key's. Any other
 * may be closed to make room for a new one. Keys cannot hold all the connections between them, so a
 * new one is always accepted.
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

struct connection;

/* Call once, before the rest. `max` is how many may be charged to keys, or 0 for as many as the
 * limit on descriptors allows. Returns how many sockets may be open, with those that are being
 * closed. */
unsigned connections_configure(unsigned max);

/* `timeout` is how long a client may keep the server waiting. */
struct connection *connection_open(int socket, int64_t timeout);
/* Call before the socket is closed. */
void connection_close(struct connection *connection);

/* Marks the connection idle, and starts the timeout for the head of its next request. */
void connection_set_idle(struct connection *connection);
/* A request has begun. The connection is not evicted once the flag is set. The flag is borrowed
 * until connection_set_idle(). */
void connection_watch(struct connection *connection, const atomic_bool *is_charged);
/* Stops the client's timeout while the server is the one working. */
void connection_pause(struct connection *connection);
/* Restarts the client's timeout with the time that was left. It is extended in proportion to
 * `size`, the bytes that the client has just sent or must now read. */
void connection_resume(struct connection *connection, uint64_t size);
/* The same, with a fresh and longer allowance, for the next piece of a stream. */
void connection_resume_stream(struct connection *connection);

/* The connection has been upgraded, and has no deadline until connection_set_idle(). It can still
 * be evicted if it is not charged. */
void connection_set_upgraded(struct connection *connection);

/* Shuts down the connections whose deadline has passed. */
void connections_sweep(void);
size_t connections_count(void);
