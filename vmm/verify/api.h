/* A client for a `mayfly serve` that verify starts on loopback. The server has two API keys, and
 * neither may approve calls. */
#pragma once

#include "vmm/verify/verify_run.h"

#define API_KEYS GRANTED "/keys.json"
/* The keys' names in that file. */
#define OWNER_KEY_NAME "owner"
#define OTHER_KEY_NAME "stranger"

enum api_caller {
    OWNER,
    OTHER_CLIENT, /* has the second key */
    FORGED_KEY,   /* has a key that was never issued */
    NO_KEY,
};

struct api_request {
    enum api_caller caller;
    const char *method;
    const char *path; /* "{id}" is replaced by `id` */
    const char *id;
    json_object *body;  /* borrowed; may be NULL */
    const char *header; /* an extra header, or NULL */
};

struct api_reply {
    long status;
    struct buffer text;
    json_object *body; /* NULL unless `text` is a JSON object */
};
void api_reply_free(struct api_reply *reply);
#define SCOPED_REPLY SCOPED(api_reply_free)

/* Makes one request, starting the server first if need be. Frees whatever `reply` held. */
MUST_CHECK int api_call(struct verify_run *verify, const struct api_request *request,
                        struct api_reply *reply, struct error *err);

/* Starts another server, with host->api_key as its key. Sets "address" in `known` once it listens.
 */
MUST_CHECK int api_start_server(struct verify_run *verify, struct job *job,
                                const struct job_host *host, json_object *known, struct error *err);
