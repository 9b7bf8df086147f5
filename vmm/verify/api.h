/* A `mayfly serve` of verify's own, on loopback, with two keys that may approve nothing. */
#pragma once

#include "vmm/verify/verify_run.h"

#define API_KEYS GRANTED "/keys.json"
#define STRANGER_KEY "stranger" /* its name there */

enum api_caller {
    OWNER,
    STRANGER, /* has the other key */
    FORGER,   /* has one that was never issued */
    NOBODY_AT_ALL,
};

struct api_request {
    enum api_caller caller;
    const char *method;
    const char *path; /* each "{id}" becomes `id` */
    const char *id;
    json_object *body;  /* borrowed; may be NULL */
    const char *header; /* one more, or NULL */
};

struct api_reply {
    long status;
    struct buffer text;
    json_object *body; /* NULL unless that is a JSON object */
};
void api_reply_free(struct api_reply *reply);
#define SCOPED_REPLY SCOPED(api_reply_free)

/* Starts the server, if need be. Whatever `reply` held is freed. */
MUST_CHECK int api_call(struct verify_run *verify, const struct api_request *request,
                        struct api_reply *reply, struct error *err);
