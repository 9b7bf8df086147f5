/* A client for a `mayfly serve` that verify starts on loopback. The server has four API keys, and
 * none may approve calls. */
#pragma once

#include "vmm/verify/verify_run.h"

#define API_KEYS GRANTED "/keys.json"
/* The keys' names in that file. */
#define OWNER_KEY_NAME "owner"
#define OTHER_KEY_NAME "stranger"

enum api_caller {
    OWNER,
    OTHER_CLIENT, /* has the second key */
    HOLDER,       /* these two are the same, under SESSIONS_POLICY */
    RIVAL,
    FORGED_KEY, /* has a key that was never issued */
    NO_KEY,
};

struct api_request {
    enum api_caller caller;
    const char *method;
    const char *path; /* "{id}" is replaced by `id` */
    const char *id;
    json_object *body;  /* borrowed; may be NULL */
    const char *header; /* extra headers, one a line; or NULL */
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

/* The same, for a request that has to get this status. */
MUST_CHECK int api_require(struct verify_run *verify, const struct api_request *request,
                           long status, struct api_reply *reply, struct error *err);
/* One of the keys, once the server has started. */
const char *api_key_of(const struct verify_run *verify, enum api_caller caller);

struct api_step {
    struct api_request request;
    long status; /* 0 expects 200, and a list that has the id only when its owner asks */
};
/* Makes each request with this id, and adds a finding for it. */
MUST_CHECK int observe_steps(struct verify_run *verify, const struct api_step *steps, size_t count,
                             const char *id, struct error *err);
bool api_reply_lists(const struct api_reply *reply, const char *id);

/* Starts another server, with host->api_key as its key. Sets "address" in `known` once it listens.
 */
MUST_CHECK int api_start_server(struct verify_run *verify, struct job *job,
                                const struct job_host *host, json_object *known, struct error *err);
