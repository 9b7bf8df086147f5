/* A client's connection, which serves one operation of the control protocol. */
#pragma once

#include "vmm/supervisor/state.h"

/* What an operation's functions return, besides -1 for a failure, which the client is sent. */
enum {
    OPERATION_LATER, /* not now: call again in a later round, with the same request or frame */
    OPERATION_DONE,
};

enum operation_needs {
    NEEDS_NOTHING,
    NEEDS_SESSION, /* one that is open */
    /* A guest that is not being saved. It must be an open session's, or the caller its creator. */
    NEEDS_GUEST,
};

struct connection;

/* Only `start` is required. An operation that has answered for good calls connection_finish(). */
struct operation {
    const char *name;
    enum operation_needs needs;
    int (*start)(struct supervisor *s, struct connection *c, struct error *err);
    /* Each later frame from the client. Without this, one is an error. */
    int (*take)(struct supervisor *s, struct connection *c, const struct frame *frame,
                struct error *err);
    /* In every round, once it has started. */
    int (*advance)(struct supervisor *s, struct connection *c, struct error *err);
    /* Once, when it has finished or failed, or its client has gone, even if it never started. */
    void (*release)(struct supervisor *s, struct connection *c);
};

struct connection {
    struct link link;
    short revents;
    bool from_creator;
    int64_t opened_at;

    const struct operation *operation; /* NULL until its request has come */
    json_object *request;              /* released once it has started */
    bool started;
    bool stalled;  /* it has a frame that the operation cannot take yet */
    bool finished; /* it is closed once its queue has been sent */
    bool awaits_end;
    bool lost_data; /* its client has gone, and left something unread */

    /* Attached to a command. */
    struct command *command;
    struct connection *next_attached;
    json_object *answer; /* held until the command has started */
    size_t owed[2];
    bool owns_command;

    uint32_t process;         /* "input" */
    uint64_t cursor;          /* "logs" */
    bool follows;             /* "logs" */
    struct context *context;  /* "cell" */
    struct file_relay *relay; /* "file" */

    struct connection *next;
};

/* Queues the last frame, which takes `value` (or NULL), and releases the operation. Returns
 * OPERATION_DONE. */
int connection_finish(struct supervisor *s, struct connection *c, uint32_t type,
                      json_object *value);
void connection_fail(struct supervisor *s, struct connection *c, const struct error *failure);

/* Take a new connection from the launcher, and from the control socket. */
void connections_receive(struct supervisor *s);
void connections_accept(struct supervisor *s);
/* Takes a connected socket. */
struct connection *connections_add(struct supervisor *s, int socket, bool from_creator);

void connections_advance(struct supervisor *s);
void connections_watch(struct supervisor *s);

/* The error for clients whose sandbox is ending. */
struct error connections_end_error(const struct supervisor *s);
/* When the sandbox ends: releases every operation, and later answers every client. */
void connections_end(struct supervisor *s);
void connections_report_end(struct supervisor *s, json_object *report);

/* operations.c */
const struct operation *operation_find(const char *name);
