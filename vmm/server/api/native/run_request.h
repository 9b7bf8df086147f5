/* A client's request for a run or a sandbox, read and checked. One thread at a time. */
#pragma once

#include "vmm/copy/inline_tree.h"
#include "vmm/server/api/native/output_files.h"
#include "vmm/server/front.h"

#define RUN_REQUEST_FILES_MAX 10000
#define RUN_REQUEST_ENTRIES_MAX 100000 /* of one folder */

/* These are stored with runs, so their values are fixed. */
enum request_kind {
    REQUEST_RUN = 1,  /* POST /v1/run */
    REQUEST_TOOL = 2, /* POST /v1/tools/NAME */
    REQUEST_EXEC = 4, /* POST /v1/sandboxes/ID/exec */
    REQUEST_SANDBOX =
        8, /* POST /v1/sandboxes: the request's `session` is filled in, but its note */
};

struct run_request {
    enum request_kind kind;
    const char *target; /* the tool's name, or the id of the sandbox to run in; otherwise NULL */
    const char *from;   /* for a new sandbox: the snapshot to start from, or NULL */
    struct tenant *tenant;
    struct sandbox_request request;
    struct output_files output_files;
    bool async;
    bool stream;
    const char *webhook; /* its URL */
    struct endpoint webhook_endpoint;
    struct sha256_digest fingerprint; /* set only if the request has an Idempotency-Key */

    /* Storage that `request` borrows. */
    const char *peer;
    json_object *fields;
    json_object *texts;
    struct buffer input;
    struct upload *uploads;
    size_t upload_count;
    size_t form_upload_count; /* the first this many are not among the `fields` */
    struct copy_path *copy_paths;
    size_t copy_path_count;
    const char *const *collect;
    const char *changes;
    struct output_budget budget;
    struct held_memory held; /* see exchange_take_held() */
};

MUST_CHECK struct run_request *run_request_read(struct http_call *call, enum request_kind kind,
                                                const char *target, struct error *err);
void run_request_free(struct run_request **run_request);
#define SCOPED_RUN_REQUEST SCOPED(run_request_free)

/* For storing a request: all of it but its `fields` and the contents of a form's uploads. */
json_object *run_request_describe(const struct run_request *run_request);
/* The reverse, from that and the text of the fields. Fill in each upload's content, and then call
 * run_request_complete(). */
MUST_CHECK struct run_request *run_request_restore(json_object *about, const struct buffer *fields,
                                                   struct error *err);
/* Checks the fields, and builds `request` from them under this key's policy. */
MUST_CHECK int run_request_complete(struct run_request *run_request, struct tenant *tenant,
                                    struct error *err);
/* A copy that lasts as long as the request. NULL gives NULL. */
const char *run_request_keep_text(struct run_request *run_request, const char *text);

/* The rest is for the files that read a run request. */

struct upload {
    const char *path;
    struct buffer content;
    mode_t mode;                  /* with S_IFDIR for a folder */
    struct inline_entry *entries; /* of a folder */
    size_t entry_count;
};

/* Adds an empty upload. Its address is valid until the next is added. */
MUST_CHECK struct upload *run_request_add_upload(struct run_request *run_request, const char *path,
                                                 struct error *err);
/* Turns a multipart body into `fields` and uploads. */
MUST_CHECK int run_request_read_form(struct run_request *run_request, struct exchange *x,
                                     struct error *err);
/* Applies `fields` to the request. */
MUST_CHECK int run_request_apply_fields(struct run_request *run_request, struct error *err);
