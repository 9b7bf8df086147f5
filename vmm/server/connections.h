/* The clients' connections, and the deadlines that keep slow ones from holding the server. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define CONNECTIONS_MAX 1024

struct connection;

/* `patience` is how long a client may keep the server waiting. NULL without memory. */
struct connection *connection_open(int socket, int64_t timeout);
/* Before the socket is closed. */
void connection_close(struct connection *connection);

/* The client owes the head of its next request. */
void connection_rest(struct connection *connection);
/* It can be displaced like a resting one once the flag is set, which is borrowed until it rests. */
void connection_watch(struct connection *connection, const atomic_bool *is_unauthenticated);
/* The server has the turn, so the client's clock stops. */
void connection_pause(struct connection *connection);
/* The client has it again. It goes on with the time that it had left, and earns more in proportion
 * to `size`, the bytes that it has just sent or must now take. */
void connection_resume(struct connection *connection, uint64_t size);
/* The same, with a fresh and longer allowance, for the next piece of a stream. */
void connection_resume_stream(struct connection *connection);

/* Cuts off those that are out of time. */
void connections_sweep(void);
size_t connections_count(void);
