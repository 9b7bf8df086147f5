/* HTTP requests that the probe makes through its proxy, seen from both ends. */
#pragma once

#include "vmm/verify/verify_run.h"

/* Each "{}" in these becomes the guest's own credential. NULL is the usual value. */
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

/* `request` points into the rest. */
struct fitting_request {
    struct guest_request request;
    char method[64];
    char host[HOST_SIZE];
    char path[2 * KIB];
};
/* Makes up a request that the rule allows. False if it allows none. */
MUST_CHECK bool request_fit(struct fitting_request *fitting, const struct egress_rule *rule);

struct sighting {
    json_object *label;  /* the method and URL */
    json_object *answer; /* the guest's: {"status", "text"} or {"error"} */
    json_object *heard;  /* the stand-in's, meanwhile */
};
void sighting_free(struct sighting *sighting);
#define SCOPED_SIGHTING SCOPED(sighting_free)

/* The request as an item of the probe's order "fetch". */
json_object *request_probe_request(const struct guest_request *request);

/* `subject` may be NULL, having failed. A refusal joins the trial's denials. */
MUST_CHECK int request_make(struct verify_run *verify, struct fixture *fixture,
                            const struct guest_request *request, struct sighting *sighting,
                            struct error *err);

/* Makes it, and observes that it reached the stand-in, or that it was refused and did not. */
MUST_CHECK int request_observe(struct verify_run *verify, struct fixture *fixture,
                               const struct guest_request *request, bool granted,
                               struct error *err);

/* Has the task use verify's secret, and those of the policy's egress rules, so that the broker has
 * held them before anything is searched. */
MUST_CHECK int requests_use_secrets(struct verify_run *verify, struct fixture *fixture,
                                    struct error *err);
