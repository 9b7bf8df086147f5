/* The files that come back from a task, held in memory to be sent with its result. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/protocol/tree.h"

#define PARCEL_FILES_MAX 10000

struct parcel {
    struct tree_sink sink;
    uint64_t limit; /* of all the files' bytes */
    uint64_t size;
    struct buffer current;
    json_object *contents; /* in base64, in the order of the result's files */
};

void parcel_init(struct parcel *parcel, uint64_t limit);
void parcel_free(struct parcel *parcel);

/* Gives each of a result's files its "content_base64". */
void parcel_attach(const struct parcel *parcel, json_object *result);
