/* One run of the jailed converter, from the supervisor's side. The converter is not trusted. */
#pragma once

#include "vmm/image/fetcher.h"
#include "vmm/image/files.h"
#include "vmm/image/import.h"
#include "vmm/image/protocol.h"

/* A layer that a pull needs from the registry. */
struct wanted_blob {
    const char *digest;
    struct sha256_digest
        source; /* for a stored layer that is made from this blob and those before it */
};

struct conversion {
    enum converter_job job;
    const char *name;     /* for the request and the progress bar */
    json_object *request; /* the job's own members, or NULL. It gains the others. */
    const struct image_options *options;
    int input;  /* the folder, the archive or a step's input; or -1 */
    int cancel; /* or -1. Once it is readable, the run fails with ERROR_INTERRUPTED. */

    /* The layers to start from. A job that makes an image leaves that image's files here. The
     * converter writes to `output`, which is made if it is -1. */
    struct image_files *files;
    const struct image_files *source; /* what a step copies from, or NULL */

    /* For a pull. CONVERT_BLOBS may open only these blobs, in order. */
    struct fetcher *fetcher;
    const struct wanted_blob *blobs;
    size_t blob_count;
};

/* Returns the converter's answer, whose members are still to be checked. By then the converter has
 * ended. */
MUST_CHECK json_object *conversion_run(const struct conversion *job, struct error *err);

/* Starts the record of an image from the answer of the job that made it. */
MUST_CHECK json_object *conversion_record(json_object *answer, const char *origin);
/* Lays options->settings over the record's, and stores it under `name` for options->owner. */
MUST_CHECK int conversion_store(const char *name, const struct image_files *files,
                                json_object *record, const struct image_options *options,
                                struct error *err);
/* Copies what a manifest gave from an answer to a record. */
MUST_CHECK int conversion_take_manifest(json_object *record, json_object *answer,
                                        struct error *err);
/* Passes on what an answer says was left out. */
void conversion_report_losses(json_object *answer, const struct image_options *options);
