/* The files that come back from a run, held in memory to be sent with its result. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/protocol/tree.h"
#include "vmm/sandbox/process.h"

#define OUTPUT_FILES_MAX 10000

struct output_files {
    struct tree_sink sink;
    uint64_t limit; /* of all the files' bytes */
    uint64_t size;
    struct output_budget *budget; /* or NULL */
    struct buffer current;
    json_object *contents; /* the members to add to each of the result's files, in their order */
};

void output_files_init(struct output_files *output_files, uint64_t limit);
void output_files_free(struct output_files *output_files);

/* Gives each of a result's files its "content_base64", and "executable" if it is. */
void output_files_attach(const struct output_files *output_files, json_object *result);
