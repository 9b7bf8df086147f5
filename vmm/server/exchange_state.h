/*
 * The state that an exchange's two threads share: the connection thread (server.c) and the handler
 * thread. A socket pair joins them, and gives back-pressure in both directions. The connection
 * thread sends the body. The handler sends a byte for each step below, and then the answer if it is
 * a stream.
 */
#pragma once

#include <stdatomic.h>
#include <zlib.h>

#include "vmm/server/exchange.h"

#define PEER_SIZE 64
#define EXCHANGE_UPGRADED 101

enum exchange_step {
    STEP_READING = 'r',  /* only with `defers_body` */
    STEP_ANSWERED = 'a', /* from then on the answer's members do not change */
};

struct exchange {
    atomic_uint holders;
    int connection_end;
    int handler_end;
    int gone;

    /* Set before the handler starts. */
    char *method;
    char *path;
    char peer[PEER_SIZE];
    json_object *headers; /* by names in lower case */
    json_object *queries;
    char *target;
    struct buffer fields;   /* a list, as in vmm/egress/proxy/http.h */
    uint64_t declared_size; /* or EXCHANGE_SIZE_UNKNOWN */
    bool defers_body;       /* the body is not taken from the client until it is wanted */
    bool is_malformed;      /* a NUL has cut the path, the query or a header short */

    /* Written by the connection thread. */
    atomic_bool body_whole;
    uint64_t dropped;
    struct {
        void *_Atomic handle; /* the library's; set last, once the connection has been upgraded */
        int socket;
        int transport;                 /* the same, unless there is TLS */
        struct connection *connection; /* it lasts until `handle` is closed */
        struct fifo early;
    } upgrade;

    /* Written by the handler thread. */
    uint64_t limit;
    uint64_t taken;
    uint64_t held;
    struct inflater *inflater;
    bool reading;
    bool is_paced;
    bool passes_body;

    atomic_uint status;
    json_object *answer_headers;
    struct buffer passed_fields;
    bool omits_api_headers;
    struct buffer content;
    uint64_t stream_size;
    struct account *_Atomic account;
    bool streams;
    atomic_bool aborted;
    atomic_bool is_charged; /* its connection is, to `account` */
};

/* Call once, before the rest, with the largest body that a route takes. */
void exchange_configure(uint64_t body_max);
/* Returns one reference, or NULL if the host is short of memory or descriptors. */
struct exchange *exchange_new(const char *method, const char *path);
void exchange_release(struct exchange *x);
/* Call when the handler has returned. */
void exchange_finish(struct exchange *x);
/* How many exchanges exist. */
size_t exchange_count(void);
