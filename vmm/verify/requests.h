/* HTTP requests that the probe makes through its proxy, seen from both ends. */
#pragma once

#include "vmm/verify/verify_run.h"

/* The probe replaces each "{}" in these with its credential. NULL or 0 selects a default. */
struct guest_request {
    const char *method;
    const char *host;
    const char *path;
    const char *host_header;
    const char *credential; /* sent as a bearer token, and as the body of a POST */
    uint16_t port;
    bool plain;      /* http, not https */
    bool subprocess; /* a child of the probe makes it */
};

#define RULES_TRIED_MAX 64

/* `request` points into the other members. */
struct matching_request {
    struct guest_request request;
    char method[64];
    char host[HOST_SIZE];
    char path[2 * KIB];
};
/* Makes up a request that the rule allows. False if it allows none. */
MUST_CHECK bool request_for_rule(struct matching_request *matching, const struct egress_rule *rule);

struct exchange {
    json_object *label;  /* the method and URL */
    json_object *answer; /* the guest's: {"status", "text"} or {"error"} */
    json_object *heard;  /* what the mock upstream recorded meanwhile */
};
void exchange_free(struct exchange *exchange);
#define SCOPED_EXCHANGE SCOPED(exchange_free)

/* Encodes the request as an item of the probe's "fetch" list. */
json_object *request_fetch_item(const struct guest_request *request);

/* Has the fixture's probe make the request. A 403 is added to verify->denials. A NULL `fixture`
 * passes on an earlier error. */
MUST_CHECK int request_make(struct verify_run *verify, struct fixture *fixture,
                            const struct guest_request *request, struct exchange *exchange,
                            struct error *err);

/* Makes the request, and adds a finding. If `granted`, it must reach the mock upstream. If not, it
 * must get 403 and not reach it. */
MUST_CHECK int request_observe(struct verify_run *verify, struct fixture *fixture,
                               const struct guest_request *request, bool granted,
                               struct error *err);

/* Has the fixture use verify's secret and those of the policy's egress rules, so that the broker
 * has loaded them before any search. */
MUST_CHECK int requests_use_secrets(struct verify_run *verify, struct fixture *fixture,
                                    struct error *err);
