/* What a client asks of POST /v1/run or /v1/tools/NAME, read and checked. One thread at a time. */
#pragma once

#include "vmm/server/api/native/output_files.h"
#include "vmm/server/front.h"

#define ORDER_FILES_MAX 10000

struct order {
    struct tenant *tenant;
    struct sandbox_request request;
    struct parcel parcel;
    bool async;
    bool stream;
    const char *webhook; /* its URL */
    struct endpoint webhook_endpoint;
    struct sha256_digest fingerprint; /* set only if the request has an Idempotency-Key */

    /* What the request borrows. */
    json_object *fields;
    json_object *texts;
    struct buffer input;
    struct upload *uploads;
    size_t upload_count;
    struct place *places;
    size_t place_count;
    const char *const *collect;
    const char *changes;
    uint64_t held; /* see exchange_take_held() */
};

/* `tool` is NULL for a command. */
MUST_CHECK struct order *order_read(struct http_call *call, const char *tool, struct error *err);
void order_free(struct order **order);
#define SCOPED_ORDER SCOPED(order_free)

/* The rest is for the files that read an order. */

struct upload {
    const char *path;
    struct buffer content;
    mode_t mode;
};

/* An empty one, whose address holds until the next is added. */
MUST_CHECK struct upload *order_add_upload(struct order *order, const char *path,
                                           struct error *err);
/* Turns a multipart body into `fields` and uploads. */
MUST_CHECK int order_read_form(struct order *order, struct exchange *x, struct error *err);
/* Applies `fields` to the request. */
MUST_CHECK int order_apply_fields(struct order *order, struct error *err);
