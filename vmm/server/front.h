/* A front is one API on the server's port: its routes, and its lifecycle hooks. */
#pragma once

#include "vmm/sandbox/run.h"
#include "vmm/server/capacity.h"
#include "vmm/server/exchange.h"
#include "vmm/server/tenant.h"

#define ROUTE_PARAMETERS_MAX 4

struct http_call {
    struct exchange *x;
    struct tenant *tenant; /* on an open route, NULL until front_identify() */
    bool urgent;           /* as in struct route; a handler may set it before front_identify() */
    const char *parameters[ROUTE_PARAMETERS_MAX]; /* what the route's braces matched */
};

/* For `body_max`: the server's --max-body. */
#define BODY_MAX_OF_SERVER UINT64_MAX

struct route {
    const char *method; /* NULL for any. GET serves HEAD too. */
    const char *path;   /* such as "/sandboxes/{id}/timeout"; "{name...}" matches all the rest */
    /* Answers, or returns -1 so that the front's `refuse` answers. A failure after a stream has
     * begun aborts the stream. */
    int (*handle)(struct http_call *call, struct error *err);
    uint64_t body_max;
    bool open; /* it needs no API key: its handler checks whatever it does need */
    /* It is a health check or it ends something, so no share refuses it. So is the APIs' every
     * DELETE. */
    bool urgent;
};

struct front {
    const struct route *routes; /* the first that matches is taken; ends with a NULL path */
    /* Writes an error in this API's form. `status` is from front_status(). */
    void (*refuse)(struct exchange *x, unsigned status, const struct error *err);

    /* These may be NULL. The main thread calls them, so they must not wait for a guest. */
    void (*tick)(void);   /* each second: expire old items, and end revoked keys' work */
    size_t (*busy)(void); /* how much work a drain should wait for, beyond requests in flight */
    void (*stop)(void);   /* after the drain: end everything. `busy` is then awaited briefly. */

    /* May be NULL. If it returns true, the request goes to this front's first route, whatever its
     * path, and to no other front. */
    bool (*claims)(const struct exchange *x);
};

/* Ends with NULL. */
extern const struct front *const fronts[];

/* The HTTP status for an error's code: 500 for one that is not in front.c's table. */
unsigned front_status(const struct error *err);
/* Sets the headers that go with a status, such as Retry-After. They are set before `refuse` is
 * called. */
void front_set_status_headers(struct exchange *x, unsigned status);
/* Answers with an error, in the first front's form. */
void front_refuse(struct exchange *x, const struct error *err);
/* For an open route, once its handler knows whose request it is: sets call->tenant, and charges the
 * request to that key. Fails as exchange_charge() does. */
MUST_CHECK int front_identify(struct http_call *call, struct tenant *tenant, struct error *err);
/*
 * Replaces call->tenant with the key as it is now, or fails with ERROR_UNAUTHORIZED. Call it after
 * reading a body: a client can delay the body until after its key is revoked or its policy
 * narrowed.
 */
MUST_CHECK int front_renew_key(struct http_call *call, struct error *err);
/* exchange_read_json(), and then front_renew_key(). Look up nothing before calling this. */
MUST_CHECK json_object *front_read_json(struct http_call *call, struct error *err);
/* Sets *key to the Idempotency-Key header, or to NULL. Fails if it is empty or too long. */
MUST_CHECK int front_idempotency_key(const struct http_call *call, const char **key,
                                     struct error *err);
/* The caller, as the audit log names it: {key, key_id, peer}. */
json_object *front_describe_caller(const struct http_call *call);

/* Routes, authenticates, handles and logs one request. */
void front_dispatch(struct exchange *x);
/* Call before serving, and then each second: brings the keys' shares up to date. */
void front_tick(void);

/* What SIGTERM does to the sessions. All but the last leave stored runs for the next server. */
enum on_stop {
    ON_STOP_KEEP,
    ON_STOP_PAUSE,
    ON_STOP_KILL,
};

/* What the server was started with. */
struct service {
    const char *engine;
    const char *node;           /* may be NULL */
    const char *sandbox_domain; /* may be NULL */
    const char *audit_file;
    const char *audit_key_file;
    struct pool *pool;
    uint64_t body_max;
    int64_t retention; /* of results and idempotency records */
    uint64_t stored_max;
    enum on_stop on_stop;
    bool allow_weak_jail;
    bool has_tls;
};
extern struct service service;

/* A request with the tenant's policy and name, and the server's engine and audit log. It
 * borrows from the tenant. */
struct sandbox_request front_request(const struct tenant *tenant);
/* The memory that the policy would give the request's VM, for capacity_enter(). */
uint64_t front_request_memory(const struct sandbox_request *request);
/* At SANDBOX_ADMITTED: waits for the reservation's memory, and then sets the sandbox's `supervisor`
 * if the pool has one ready, or else waits for a turn to start one: see capacity_end_turn(). If a
 * wait fails, the sandbox is refused. */
void front_provide_vm(struct sandbox *sandbox, struct reservation *reservation, int cancel,
                      struct supervisor_handle *supervisor);
