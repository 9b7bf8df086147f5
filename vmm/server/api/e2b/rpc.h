/* The Connect protocol with its JSON codec, as far as E2B's data plane uses it. */
#pragma once

#include "vmm/server/front.h"
#include "vmm/server/sessions.h"

/* The largest message from a client. */
#define RPC_MESSAGE_MAX (16 * MIB)

struct rpc {
    struct exchange *x;
    struct session session;
    struct sandbox_client client;
    char *user;           /* NULL for the default user */
    json_object *request; /* the first message */
    int64_t timeout;      /* the client's; 0 for none */
    int64_t deadline;
    int64_t keepalive_interval;
    int64_t keepalive_at;
};

struct rpc_method {
    const char *name;
    /* A unary method returns its answer, and a stream an empty object; NULL is a failure. */
    json_object *(*serve)(struct rpc *rpc, struct error *err);
    bool streams; /* in either direction: the messages are in envelopes */
};

/* Serves the method that the route's parameter names. `methods` ends with a NULL name. */
MUST_CHECK int rpc_serve(struct http_call *call, const struct rpc_method *methods,
                         struct error *err);
/* Answers with an error in the protocol's form. */
void rpc_refuse(struct exchange *x, unsigned status, const struct error *err);

/* In a stream. rpc_receive() returns 1 with the next message in `request`, or 0 at the end. */
MUST_CHECK int rpc_receive(struct rpc *rpc, struct error *err);
/* Takes `message`. It frees `request`, since a stream may last as long as its sandbox. */
MUST_CHECK int rpc_send(struct rpc *rpc, json_object *message, struct error *err);

/*
 * rpc_wake() returns the time by which an idle stream must call rpc_idle(). That takes `keepalive`,
 * and sends it if one is due. It fails with ERROR_TIMED_OUT once the client's timeout has passed.
 */
int64_t rpc_wake(const struct rpc *rpc);
MUST_CHECK int rpc_idle(struct rpc *rpc, json_object *keepalive, struct error *err);
